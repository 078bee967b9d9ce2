"""Setting locks, tokens and account restrictions for each role. producing/test_api_roles.py covers the HTTP routes."""

from functools import reduce

import pytest

from hookctl import RESET, InvalidInput, NotFound
from hookctl.core.endpoints.settings import SETTINGS
from hookctl.core.roles import APPLICATION, CUSTOMER, VIEWER, Actor
from support.roles import (
    MEMBERS_BY_MIN_ROLE,
    SETTINGS_BY_MIN_ROLE,
    catch_forbidden,
    create_role_client,
    get_allowed_names,
)
from support.settings import SAMPLES, URL


def create_token_client(hooks, token):
    return hooks.within(Actor.from_token(hooks.tokens.look_up([token.token])[0]))


@pytest.fixture
def application(hooks):
    return create_role_client(hooks, APPLICATION)


@pytest.fixture
def customer(hooks):
    return create_role_client(hooks, CUSTOMER)


@pytest.mark.sqlite_only
class TestLocks:
    @pytest.mark.parametrize("name", sorted(get_allowed_names(CUSTOMER, SETTINGS_BY_MIN_ROLE)))
    def test_lock_restricts_only_customer_until_removed(self, application, customer, name):
        endpoint = application.endpoints.create(URL, account="acme", locked=[name])
        change = {name: SAMPLES[name]}
        before = customer.endpoints.show(endpoint.id)

        assert catch_forbidden(customer.endpoints.update, endpoint.id, **change) == ("locked", name)
        assert catch_forbidden(customer.endpoints.update, endpoint.id, locked=[], **change) == ("forbidden", "locked")
        assert customer.endpoints.show(endpoint.id) == before

        application.endpoints.update(endpoint.id, locked=RESET)
        assert getattr(customer.endpoints.update(endpoint.id, **change), name) != getattr(before, name)
        application.endpoints.update(endpoint.id, locked=[name])
        assert catch_forbidden(customer.endpoints.update, endpoint.id, **{name: RESET}) == ("locked", name)
        application.endpoints.update(endpoint.id, **{name: URL if name == "url" else RESET})
        assert getattr(customer.endpoints.show(endpoint.id), name) == getattr(before, name)

    def test_customer_cannot_rotate_or_expire_locked_secret(self, application, customer):
        endpoint = application.endpoints.create(URL, account="acme", locked=["secret"])
        application.endpoints.rotate_secret(endpoint.id)

        assert catch_forbidden(customer.endpoints.rotate_secret, endpoint.id) == ("locked", "secret")
        assert catch_forbidden(customer.endpoints.expire_secrets, endpoint.id) == ("locked", "secret")
        assert len(customer.endpoints.show(endpoint.id).old_secrets_expire_at) == 1

    def test_customer_cannot_clear_locked_headers_by_changing_origin(self, application, customer):
        endpoint = application.endpoints.create(URL, account="acme", headers={"X-A": "b"}, locked=["headers"])

        assert catch_forbidden(customer.endpoints.update, endpoint.id, url="https://example.org") == ("locked", "url")
        assert customer.endpoints.update(endpoint.id, url=f"{URL}/v2").headers == {"X-A": "***"}

    def test_rate_limit_set_by_application_is_locked(self, application, customer):
        endpoint = customer.endpoints.create(URL, rate_limit=5)

        assert application.endpoints.update(endpoint.id, timeout=3).locked == ()
        assert application.endpoints.update(endpoint.id, rate_limit=2).locked == ("rate_limit",)
        assert application.endpoints.update(endpoint.id, locked=["url"]).locked == ("rate_limit", "url")
        assert catch_forbidden(customer.endpoints.update, endpoint.id, rate_limit=0) == ("locked", "rate_limit")
        assert application.endpoints.update(endpoint.id, rate_limit=0).locked == ("url",)
        assert customer.endpoints.update(endpoint.id, rate_limit=9).locked == ("url",)

    def test_only_customer_settings_can_be_locked(self, hooks):
        with pytest.raises(InvalidInput, match="'timeout' is not a setting that a customer can change"):
            hooks.endpoints.create(URL, locked=["timeout"])

    def test_customer_can_resubmit_masked_settings_unchanged(self, hooks, customer):
        settings = {"headers": {"X-A": "b"}, "timeout": 3, "rate_limit": 5, "allow_network": "private"}
        endpoint = hooks.endpoints.create(URL, account="acme", locked=["url", "headers"], **settings)
        before = hooks.export(reveal=True)
        visible_endpoint = customer.endpoints.show(endpoint.id)

        customer.endpoints.update(endpoint.id, **{name: getattr(visible_endpoint, name) for name in SETTINGS})

        assert hooks.export(reveal=True) == before


@pytest.mark.sqlite_only
@pytest.mark.parametrize("role", [CUSTOMER, VIEWER])
def test_restricted_role_cannot_read_allowed_networks_or_credentials(hooks, application, role):
    endpoint = hooks.endpoints.create(URL, account="acme", allow_network="10.1.0.0/16")
    hooks.endpoints.create(URL, account="other")
    restricted_client = create_role_client(hooks, role)

    assert application.endpoints.show(endpoint.id).allow_network == ("10.1.0.0/16",)
    for endpoints in (
        restricted_client.endpoints.list(),
        restricted_client.endpoints.stream(),
        [restricted_client.endpoints.show(endpoint.id)],
    ):
        assert [(record.id, record.allow_network) for record in endpoints] == [(endpoint.id, ())]
    assert "10.1." not in restricted_client.export() and "other" not in restricted_client.export()
    assert (
        catch_forbidden(restricted_client.export, reveal=True)
        == catch_forbidden(application.export, reveal=True)
        == ("forbidden", "reveal")
    )


class TestTokens:
    def test_token_is_invalid_after_expiry(self, timed_hooks, clock):
        expiring, permanent = (timed_hooks.tokens.create(account="acme", expires=lifetime) for lifetime in ("1h", None))

        clock.advance_time(3599)
        assert all(timed_hooks.tokens.look_up([expiring.token, permanent.token]))
        clock.advance_time(2)
        assert timed_hooks.tokens.look_up([expiring.token]) == [None]
        assert [token.id for token in timed_hooks.tokens.list()] == [permanent.id]

    @pytest.mark.parametrize("scope", [["--account", "acme"], ["--all-accounts"]], ids=str)
    def test_cli_creates_read_only_token_with_expiry(self, hooks, cli, scope):
        endpoint = hooks.endpoints.create(URL, account="acme")
        created_token = cli.run_json("tokens", "create", *scope, "--read-only", "--expires", "2h")
        [token] = hooks.tokens.look_up([created_token["token"]])
        viewer = hooks.within(Actor.from_token(token))

        assert round((token.expires_at - token.created_at).total_seconds()) == 7200
        assert viewer.endpoints.show(endpoint.id).url == endpoint.url
        assert (
            catch_forbidden(viewer.endpoints.delete, endpoint.id)
            == catch_forbidden(viewer.emit, "a")
            == ("forbidden", None)
        )
        assert "expire at once" in cli("tokens", "create", *scope, "--expires", "0s", code=2).stderr

    def test_revocation_cascades_to_child_tokens(self, hooks):
        revoked_parent, valid_parent = (hooks.tokens.create(all_accounts=True) for _ in range(2))
        revoked_client = create_token_client(hooks, revoked_parent)
        revoked_child, valid_child = (
            client.tokens.create(account="acme")
            for client in (revoked_client, create_token_client(hooks, valid_parent))
        )

        hooks.tokens.revoke(revoked_parent.id)

        assert hooks.tokens.look_up([revoked_parent.token, revoked_child.token]) == [None, None]
        assert {token.id for token in hooks.tokens.list()} == {valid_parent.id, valid_child.id}
        assert catch_forbidden(revoked_client.tokens.create, account="acme") == ("forbidden", None)

    def test_application_manages_only_customer_tokens(self, hooks, application):
        application_token = hooks.tokens.create(all_accounts=True)
        alert_token = hooks.tokens.create(account="hookctl")
        customer_token = hooks.tokens.create(account="acme")

        assert catch_forbidden(application.tokens.create, all_accounts=True) == ("forbidden", "all_accounts")
        assert catch_forbidden(application.tokens.create, account="hookctl") == ("forbidden", "account")
        assert [token.id for token in application.tokens.list()] == [customer_token.id]
        for token in (application_token, alert_token):
            with pytest.raises(NotFound):
                application.tokens.revoke(token.id)
        application.tokens.revoke(customer_token.id)
        assert {token.id for token in hooks.tokens.list()} == {application_token.id, alert_token.id}


def test_application_has_read_only_access_to_alert_account(hooks, application, receiver):
    alert_endpoint = hooks.endpoints.create(receiver.url, account="hookctl", retry_schedule="1h")
    hooks.endpoints.create(receiver.url, account="acme")
    hooks.endpoints.disable(alert_endpoint.id)
    receiver.set_responses(410)
    hooks.emit("a.b", account="acme")
    hooks.deliver()
    before = hooks.endpoints.show(alert_endpoint.id), hooks.deliveries.list(account="hookctl")
    alert = application.deliveries.list(account="hookctl")[0]
    expected_error = ("forbidden", "account")

    assert catch_forbidden(application.endpoints.create, URL, account="hookctl") == expected_error
    assert catch_forbidden(application.events.send, alert.event, endpoint=alert_endpoint.id) == expected_error
    for name in sorted(
        get_allowed_names(CUSTOMER, MEMBERS_BY_MIN_ROLE)
        - get_allowed_names(VIEWER, MEMBERS_BY_MIN_ROLE)
        - {"endpoints.create"}
    ):
        if name.startswith("endpoints."):
            assert (
                catch_forbidden(reduce(getattr, name.split("."), application), alert_endpoint.id) == expected_error
            ), name
    for method in (application.deliveries.replay, application.deliveries.retry, application.deliveries.cancel):
        assert catch_forbidden(method, alert.id) == expected_error
        for selection in ({"account": "hookctl"}, {"endpoint": alert_endpoint.id}, {"event": alert.event}):
            assert catch_forbidden(method, **selection) == expected_error
    assert [delivery.account for delivery in application.deliveries.replay(all=True)] == ["acme"]
    assert [delivery.account for delivery in application.deliveries.cancel(all=True)] == ["acme"]
    assert (hooks.endpoints.show(alert_endpoint.id), hooks.deliveries.list(account="hookctl")) == before
