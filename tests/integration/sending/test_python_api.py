"""The `Hookctl` client, embedded in an application."""

import asyncio
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from hookctl import Hookctl, HookctlError, InvalidInput, NotFound, VerificationError, verify
from support.sending import emit_deliveries

URL = "http://127.0.0.1:9/hooks"  # used only with in-process transports


@dataclass
class Reading:
    value: object


def test_client_defaults_to_cli_store(db, cli):
    with Hookctl() as hooks:
        event = hooks.emit("invoice.paid", {"total": 4200}, account="acme", resource="inv_7", key="inv_7:paid")

    assert (event.sequence, event.duplicate) == (1, False)
    assert cli.run_json("events", "show", event.id)["data"] == {"total": 4200}


@pytest.mark.sqlite_only
def test_decimals_uuids_and_datetimes_are_serialized_as_strings(hooks):
    noon = datetime(2027, 1, 2, 12, tzinfo=UTC)
    data = [Decimal("19.90"), UUID(int=1), noon, noon.astimezone(timezone(timedelta(hours=1))), 2**70]

    stored_data = hooks.events.show(hooks.emit("a", data).id).data

    uuid_text = "00000000-0000-0000-0000-000000000001"
    timestamps = '"2027-01-02T12:00:00Z","2027-01-02T13:00:00+01:00"'
    assert bytes(stored_data).decode() == f'["19.90","{uuid_text}",{timestamps},{2**70}]'


@pytest.mark.sqlite_only
def test_non_serializable_value_is_rejected(hooks):
    cyclic_list = []
    cyclic_list.append(cyclic_list)

    for value in (
        float("nan"),
        float("-inf"),
        Reading(float("nan")),
        object(),
        "\ud83d",
        datetime(2027, 1, 2),
        cyclic_list,
    ):
        with pytest.raises(InvalidInput):
            hooks.emit("a", {"x": value})
    assert hooks.events.list() == []


@pytest.mark.sqlite_only
def test_emit_many_is_atomic_and_error_names_invalid_event(hooks):
    valid_event = {"type": "a", "key": "k"}

    for invalid_event in {"type": "a", "dta": 1}, {"data": 1}, {"type": 7}, valid_event | {"data": 1}, "a":
        with pytest.raises(HookctlError, match="event 2"):
            hooks.emit_many([valid_event, invalid_event])
    assert hooks.events.list() == []


def test_errors_derive_from_hookctl_error(hooks):
    hooks.endpoints.create(URL)
    invalid_calls = [
        lambda: hooks.endpoints.create(URL, timeot="5s"),
        lambda: hooks.endpoints.create(URL, timeout=[5]),
        lambda: hooks.endpoints.create(URL, retry_schedule=object()),
        lambda: hooks.endpoints.show("a\x00b"),
        lambda: hooks.deliveries.list(stauts="failed"),
        lambda: hooks.deliveries.list(status="dead"),
        lambda: hooks.events.list(since=1700000000),
        lambda: hooks.emit("a", resource=7.5),
        lambda: hooks.emit("a\x00b"),
    ]

    for call in invalid_calls:
        with pytest.raises(HookctlError):
            call()
    with pytest.raises(NotFound, match="msg_123"):
        hooks.deliveries.replay("msg_123")


@pytest.mark.sqlite_only
def test_secret_is_omitted_from_str_and_repr(hooks):
    created = hooks.endpoints.create(URL)

    assert created.secret not in f"{created} {created!r}"


def test_client_is_thread_safe(hooks):
    def emit_events(_):
        return [hooks.emit("a", key=str(index)) for index in range(15)]

    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(emit_events, range(6)))

    assert sum(not event.duplicate for result in results for event in result) == 15
    assert [[event.sequence for event in result] for result in results] == [list(range(1, 16))] * 6


@pytest.mark.skipif(not hasattr(os, "fork"), reason="fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_client_is_usable_in_parent_and_child_after_fork(hooks):
    def emit_and_close():
        for _ in range(15):
            hooks.emit("a")
        hooks.close()

    hooks.emit("a")
    children = [multiprocessing.get_context("fork").Process(target=emit_and_close, daemon=True) for _ in range(3)]
    for child in children:
        child.start()
    emit_and_close()
    for child in children:
        child.join(60)

    assert [child.exitcode for child in children] == [0] * 3
    assert sorted(event.sequence for event in hooks.events.list(limit=0)) == list(range(1, 62))


@pytest.mark.sqlite_only
def test_asgi_transport_delivers_to_in_process_receiver(timed_hooks, clock):
    secret = timed_hooks.endpoints.create(f"{URL}?token=1").secret
    received = []

    async def handle_webhook(request):
        body = await request.body()
        received.append((verify(body, request.headers, secret)["data"], request.query_params["token"]))
        with pytest.raises(VerificationError, match="signature"):
            verify(body + b" ", request.headers, secret)
        if len(received) == 1:
            raise KeyError("customer")
        return Response("thanks")

    transport = httpx.ASGITransport(Starlette(routes=[Route("/hooks", handle_webhook, methods=["POST"])]))
    [delivery_id] = emit_deliveries(timed_hooks, 1, data={"total": 4200})
    timed_hooks.deliver(transport=transport)
    clock.advance_time(5)
    timed_hooks.deliver(transport=transport)

    attempts = timed_hooks.deliveries.show(delivery_id).attempts
    assert [(attempt.error, attempt.response) for attempt in attempts] == [
        ("KeyError: 'customer'", ""),
        (None, "thanks"),
    ]
    assert received == [({"total": 4200}, "1")] * 2


@pytest.mark.sqlite_only
def test_custom_transport_applies_timeout_classification_and_truncation(hooks):
    async def handle_request(request):
        match request.url.path:
            case "/slow":
                await asyncio.sleep(60)
            case "/unknown":
                raise httpx.ConnectError("no such name")
        return httpx.Response(int(request.url.path[1:]), content=b"x" * 5000)

    for path in "slow", "unknown", "404", "201":
        hooks.endpoints.create(f"http://127.0.0.1:9/{path}", timeout="50ms" if path == "slow" else None)
    delivery_ids = hooks.emit("a").deliveries

    hooks.deliver(transport=httpx.MockTransport(handle_request))

    assert [
        (delivery.status, delivery.last_error, len(delivery.attempts[0].response))
        for delivery in map(hooks.deliveries.show, delivery_ids)
    ] == [
        ("pending", "timeout: no reply within 50ms", 0),
        ("pending", "ConnectError: no such name", 0),
        ("failed", "404 Not Found", 4096),
        ("delivered", None, 4096),
    ]


@pytest.mark.sqlite_only
def test_synchronous_transport_is_rejected_before_any_attempt(hooks):
    hooks.endpoints.create(URL)
    emit_deliveries(hooks, 1)

    with pytest.raises(InvalidInput, match="asynchronous"):
        hooks.deliver(transport=httpx.WSGITransport(lambda environ, start: []))

    assert hooks.deliveries.list()[0].attempt_count == 0


@pytest.mark.sqlite_only
def test_deliver_in_event_loop_raises_error_suggesting_to_thread(hooks):
    hooks.endpoints.create(URL)
    transport = httpx.MockTransport(lambda request: httpx.Response(204))

    async def deliver_from_coroutine():
        hooks.emit("a")
        with pytest.raises(HookctlError, match="to_thread"):
            hooks.deliver(transport=transport)
        return await asyncio.to_thread(hooks.deliver, transport=transport)

    assert asyncio.run(deliver_from_coroutine()).delivered == 1
