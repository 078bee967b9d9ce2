"""The expected permissions of each role, and helpers that check them."""

import pytest

from hookctl import Forbidden
from hookctl.core.roles import APPLICATION, CUSTOMER, OPERATOR, VIEWER, Actor, Role

# The client's members, by the least privileged role that may use them. Each role includes the roles below it.
MEMBERS_BY_MIN_ROLE = {
    OPERATOR: """
        store initialize_store check close within emit_file deliver listen probe apply status prune backup restore
        lift_sequences migrate encrypt outbox_schema outbox_forget endpoints.names tokens.look_up
        lock_timeout with_short_lock_timeout inbox inbox.list inbox.stream inbox.show inbox.replay inbox.replay_edited
        types.add types.remove types.strict types.import_
        portal.sign_in portal.session portal.sign_out
    """,
    APPLICATION: """
        emit aemit emit_many emit_each deliveries.backlog tokens tokens.create tokens.list tokens.revoke
        accounts.erase events.erase portal portal.link portal.revoke
    """,
    CUSTOMER: """
        atomic endpoints.create endpoints.update endpoints.enable endpoints.disable endpoints.delete
        endpoints.get_revision endpoints.rotate_secret endpoints.expire_secrets endpoints.test endpoints.verify
        deliveries.replay deliveries.retry deliveries.cancel deliveries.in_batches
        endpoints.recover events.send events.send_in_batches
    """,
    VIEWER: """
        generate_key export endpoints endpoints.list endpoints.stream endpoints.show endpoints.activity
        events events.list events.stream events.show events.preview
        deliveries deliveries.list deliveries.stream deliveries.count deliveries.show deliveries.request
        types types.list types.names types.show types.example types.export
        accounts accounts.list accounts.stream accounts.show
    """,
}
# The endpoint settings, by the least privileged role that may set them.
SETTINGS_BY_MIN_ROLE = {
    OPERATOR: "allow_network ca_file client_cert client_key",
    APPLICATION: "challenge timeout retry_schedule disable_after concurrency locked scheme",
    CUSTOMER: "name url headers oauth2 events filter body rate_limit",
}


def get_allowed_names(role, table):
    return {name for min_role in [*Role][[*Role].index(role) :] for name in table.get(min_role, "").split()}


def create_role_client(hooks, role):
    return hooks.within(Actor(role, "acme" if role in (CUSTOMER, VIEWER) else None))


def catch_forbidden(method, *args, **options):
    with pytest.raises(Forbidden) as raised:
        method(*args, **options)
    return raised.value.code, raised.value.field
