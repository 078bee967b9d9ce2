"""SSRF protection. Tests connect only to loopback; other addresses are only validated."""

import pytest

from hookctl import Hookctl, InvalidInput
from support.commands import Cli
from support.sending import deliver_event, get_error_output

pytestmark = pytest.mark.sqlite_only


def test_literal_address_is_validated_on_create_and_update(cli):
    assert "--allow-network private" in get_error_output(cli("endpoints", "create", "http://10.0.0.1/", code=1))
    cli("endpoints", "create", "http://10.0.0.1/", "--name", "lan", "--allow-network", "10.0.0.0/24")

    get_error_output(cli("endpoints", "update", "lan", "--url", "http://10.0.1.1/", code=1))
    get_error_output(cli("endpoints", "update", "lan", "--allow-network", "none", code=1))


def test_python_api_does_not_implicitly_allow_loopback(db, receiver):
    with Hookctl(db) as hooks:
        with pytest.raises(InvalidInput, match="not a public address"):
            hooks.endpoints.create(receiver.url)
        endpoint = hooks.endpoints.create(f"http://localhost:{receiver.port}/hooks")

        delivery = deliver_event(hooks)

        assert (delivery.status, delivery.attempt_count) == ("failed", 1) and "not a public" in delivery.last_error
        assert "--allow-network private" in Cli()("deliveries", "show", delivery.id).stdout
        assert "--allow-network private" in Cli()("endpoints", "test", endpoint.id, code=1).stdout
        assert receiver.requests == []
        hooks.endpoints.update(endpoint.id, allow_network="private")
        assert deliver_event(hooks).status == "delivered"


def test_implicit_loopback_permission_is_dropped_when_host_changes(hooks, receiver):
    endpoint = hooks.endpoints.create(receiver.url)

    # libcurl resolves every name under .localhost to loopback without a DNS lookup.
    hooks.endpoints.update(endpoint.id, url=f"http://customer.localhost:{receiver.port}/hooks")

    assert deliver_event(hooks).last_error.startswith("refused address")
    assert receiver.requests == []


def test_pooled_connection_is_not_reused_by_endpoint_without_network_permission(db, receiver):
    with Hookctl(db) as hooks:
        url = f"http://localhost:{receiver.port}/hooks"
        hooks.endpoints.create(url, allow_network="private", account="operator")
        hooks.endpoints.create(url, account="customer")
        receiver.set_responses(lambda request: hooks.emit("invoice.paid", account="customer", key="once") and 200)
        hooks.emit("invoice.paid", account="operator")

        summary = hooks.deliver(drain=True)

    assert (summary.delivered, summary.failed, len(receiver.requests)) == (1, 1, 1)
