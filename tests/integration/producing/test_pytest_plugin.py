"""The pytest fixture `webhooks`."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal

import pytest
from standardwebhooks import Webhook
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from hookctl import Hookctl, verify
from support.manual import find_code_blocks


def list_event_types(webhooks):
    return [event.type for event in webhooks.events()]


def test_fixture_lists_events_in_order_with_decoded_data(webhooks):
    assert webhooks.events() == []
    hooks = Hookctl()
    hooks.emit("b", {"total": Decimal("1.10"), "n": [10**30]}, account="acme", resource="o7", key="k", at="2020-01-02")
    hooks.emit("a")

    first, second = webhooks.events()
    assert (first.type, first.data) == ("b", {"total": "1.10", "n": [10**30]})
    assert (first.account, first.resource, first.key, first.timestamp.year) == ("acme", "o7", "k", 2020)
    assert webhooks.events("a") == webhooks.events(account="default") == [second]


def test_fixture_includes_uncommitted_and_excludes_rolled_back_events(webhooks):
    hooks = Hookctl()
    with suppress(ZeroDivisionError), hooks.atomic():
        hooks.emit("undone")
        assert list_event_types(webhooks) == ["undone"]
        raise ZeroDivisionError
    assert list_event_types(webhooks) == []


def test_client_uses_injected_clock(webhooks):
    Hookctl(clock=lambda: 1e9).emit("a")
    assert webhooks.events()[0].timestamp.timestamp() == 1e9


@pytest.fixture
def existing_client(db, monkeypatch):
    """Yield a client of an encrypted store, opened before the `webhooks` fixture starts."""
    monkeypatch.setenv("HOOKCTL_KEY", Hookctl.generate_key())
    with Hookctl(db) as hooks:
        hooks.endpoints.create("https://example.com/real")
        yield hooks, hooks.endpoints
        assert hooks.events.list() == []
        assert [endpoint.url for endpoint in hooks.endpoints.list()] == ["https://example.com/real"]


def test_fixture_isolates_all_clients_from_configured_store(db, existing_client, request):
    webhooks = request.getfixturevalue("webhooks")
    hooks, endpoints = existing_client
    assert endpoints.list() == []
    endpoints.create("https://example.com/test")
    hooks.check()
    hooks.emit("made.before")
    hooks.with_short_lock_timeout().emit("a.view")
    Hookctl().emit("from.environment")
    Hookctl(db, key=Hookctl.generate_key()).emit("named")
    script = "import sys, hookctl; hookctl.Hookctl(sys.argv[1]).emit('subprocess')"
    subprocess.run([sys.executable, "-c", script, db], check=True)

    assert list_event_types(webhooks) == ["made.before", "a.view", "from.environment", "named", "subprocess"]


@pytest.fixture
def order():
    return Hookctl().emit("order.created")


def test_fixture_is_set_up_before_earlier_arguments(order, webhooks):
    assert list_event_types(webhooks) == ["order.created"]


class TestOverriddenWebhooksFixture:
    @pytest.fixture
    def webhooks(self):
        return Hookctl().events.list()

    def test_fixture_order_is_unchanged(self, order, webhooks):
        assert [event.id for event in webhooks] == [order.id]


def test_aemit_uses_temporary_store_on_preexisting_event_loop(request):
    with Hookctl() as hooks, asyncio.Runner() as runner:
        runner.run(hooks.aemit("before"))
        webhooks = request.getfixturevalue("webhooks")
        runner.run(hooks.aemit("during"))
        assert list_event_types(webhooks) == ["during"]


@pytest.mark.parametrize("is_async", [False, True])
def test_fixture_delivers_each_event_once_with_signature(webhooks, is_async):
    async def handle_webhook(request):
        return JSONResponse(Webhook(webhooks.secret).verify(await request.body(), dict(request.headers)))

    def deliver_events():
        app = Starlette(routes=[Route("/hooks", handle_webhook, methods=["POST"])])
        responses = asyncio.run(webhooks.adeliver(app, "/hooks")) if is_async else webhooks.deliver(app, "/hooks")
        return [(response.json()["id"], response.json()["sequence"], response.json()["data"]) for response in responses]

    first = Hookctl().emit("a", {"n": 1})
    second = Hookctl().emit("b")
    assert deliver_events() == [(first.id, 1, {"n": 1}), (second.id, 2, {})]
    third = Hookctl().emit("c")
    assert deliver_events() == [(third.id, 3, {})]


def test_plugin_imports_only_minimal_modules():
    script = "import sys, pytest; before = set(sys.modules); import hookctl.testing; print(*set(sys.modules) - before)"
    imported_modules = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert set(imported_modules.split()) == {
        "hookctl",
        "hookctl.core",
        "hookctl.core.errors",
        "hookctl.core.version",
        "hookctl.testing",
    }


@pytest.mark.parametrize("name", ["test_checkout", "test_receiver"])
def test_manual_example_tests_pass(webhooks, name):
    def make_app(secret):
        async def handle_webhook(request):
            verify(await request.body(), request.headers, secret)
            return Response(status_code=204)

        return Starlette(routes=[Route("/webhooks", handle_webhook, methods=["POST"])])

    namespace = {
        "Hookctl": Hookctl,
        "make_app": make_app,
        "checkout": lambda **data: Hookctl().emit("order.created", data),
    }
    exec(find_code_blocks("docs/producing.md", "python", under="## Testing with pytest")[0], namespace)
    namespace[name](webhooks)
