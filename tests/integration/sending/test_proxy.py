"""Sending through a proxy."""

import pytest

from hookctl import Hookctl
from support.proxy import Proxy
from support.sending import emit_deliveries, get_error_output

pytestmark = pytest.mark.sqlite_only


@pytest.fixture
def proxy():
    with Proxy() as server:
        yield server


def test_proxy_connects_to_validated_address(cli, hooks, receiver, proxy):
    hooks.endpoints.create(f"http://localhost:{receiver.port}/hooks", concurrency=1)
    emit_deliveries(hooks, 3)

    cli("deliver", "--proxy", proxy.url.replace("//", "//me:pw@"), env={"no_proxy": "*"})

    assert (proxy.destinations, proxy.credentials) == ([f"127.0.0.1:{receiver.port}"], ["Basic bWU6cHc="])
    received_headers = [
        (request.headers["host"], request.headers["proxy-authorization"]) for request in receiver.requests
    ]
    assert received_headers == [(f"localhost:{receiver.port}", None)] * 3


def test_rejected_address_is_not_sent_to_proxy(db, receiver, proxy):
    with Hookctl(db) as hooks:
        hooks.endpoints.create(f"http://localhost:{receiver.port}/hooks")
        [delivery_id] = emit_deliveries(hooks, 1)

        assert hooks.deliver(proxy=proxy.url).failed == 1

        assert "not a public address" in hooks.deliveries.show(delivery_id).last_error
    assert proxy.destinations == []


def test_proxy_403_is_not_recorded_as_endpoint_status(hooks, receiver, proxy):
    hooks.endpoints.create(receiver.url)
    emit_deliveries(hooks, 1)
    proxy.is_refusing = True

    hooks.deliver(proxy=proxy.url.replace("//", "//me:hunter2@"))

    [delivery] = hooks.deliveries.list()
    assert (delivery.status, delivery.last_status_code) == ("pending", None)
    assert "proxy" in delivery.last_error and "403" in delivery.last_error and "hunter2" not in delivery.last_error


def test_endpoint_test_uses_proxy(cli, receiver, proxy):
    cli("endpoints", "create", receiver.url, "--name", "billing")

    cli("endpoints", "test", "billing", env={"HOOKCTL_PROXY": proxy.url})

    assert len(proxy.destinations) == len(receiver.requests) == 1


@pytest.mark.parametrize("proxy_url", ["127.0.0.1:3128", "http://", "http://me:hunter2@127.0.0.1:99999"])
def test_malformed_proxy_url_is_rejected_before_any_attempt(cli, hooks, receiver, proxy_url):
    hooks.endpoints.create(receiver.url)
    emit_deliveries(hooks, 1)

    output = get_error_output(cli("deliver", "--proxy", proxy_url, code=1))

    assert "proxy" in output and "hunter2" not in output
    assert hooks.deliveries.list()[0].attempt_count == 0
