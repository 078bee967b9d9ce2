"""Redaction of endpoint credentials from responses and errors that echo the request."""

import html
import json
from pathlib import Path
from urllib.parse import quote, unquote

import httpx
import pytest

from support.receiver import Response
from support.sending import deliver_event

pytestmark = pytest.mark.sqlite_only

TOKEN = "k3JxQ9vTz81LmNpW4yHbC7dE"


@pytest.mark.parametrize("status", [200, 404])
def test_echoed_request_is_stored_with_credentials_redacted(db, hooks, receiver, status):
    url = f"http://me:open-sesame@127.0.0.1:{receiver.port}/services/{TOKEN}?key=query-value&v=2"
    headers = {"X-Key": "Bearer header-value", "Cookie": "a=cookie-value; b=1", "X-Team": "ops", "Accept": "text/plain"}
    hooks.endpoints.create(url, headers=headers)

    def echo_request(request):
        token = request.headers["x-key"].split()[1]
        basic = request.headers["authorization"]
        body = f"Cannot POST {request.path} {token} {basic} open-sesame cookie-value ops text/plain"
        return Response(status, body=body.encode())

    receiver.set_responses(echo_request)

    [attempt] = deliver_event(hooks).attempts

    assert attempt.response == "Cannot POST /services/***?key=***&v=2 *** *** *** *** ops text/plain"
    assert not any(b"POST /services/k3" in file.read_bytes() for file in Path(db).parent.glob("hooks.db*"))


@pytest.mark.parametrize(
    "encode",
    [
        str,
        unquote,
        lambda value: quote(value, safe=""),
        lambda value: quote(unquote(value)),
        lambda value: html.escape(unquote(value)),
        lambda value: json.dumps(unquote(value))[1:-1].replace("/", "\\/"),
    ],
)
def test_credential_is_redacted_in_every_encoding(hooks, receiver, encode):
    endpoint = hooks.endpoints.create(f"{receiver.url}?key=a%2fb%26c%c3%a9-long")
    receiver.set_responses(
        lambda request: Response(400, body=f"bad key {encode(request.path.partition('=')[2])}!".encode())
    )

    assert hooks.endpoints.test(endpoint.id).response == "bad key ***!"


def test_credential_split_by_4_kib_truncation_is_redacted(hooks, receiver):
    hooks.endpoints.create(f"{receiver.origin}/{TOKEN}")
    receiver.set_responses(Response(404, body=b"." * (4096 - 20) + TOKEN.encode()))

    assert deliver_event(hooks).attempts[0].response.lstrip(".") == "***"


def test_credentials_are_redacted_from_errors(hooks, receiver):
    def raise_connect_error(request):
        raise httpx.ConnectError(f"{'.' * 470} {request.headers['x-key']}")

    endpoint = hooks.endpoints.create(receiver.url, headers={"X-Key": "the-header-value-in-full"})
    receiver.set_responses(Response(302, {"location": "/login/the-header-value-in-full"}))

    assert deliver_event(hooks).last_error == "302 to /login/***"
    assert hooks.endpoints.test(endpoint.id, transport=httpx.MockTransport(raise_connect_error)).error.endswith(". ***")


def test_header_updated_while_worker_runs_is_redacted(hooks, receiver):
    endpoint = hooks.endpoints.create(receiver.url, headers={"X-Key": "the-old-value"}, retry_schedule="300ms")

    def update_header_then_echo(request):
        hooks.endpoints.update(endpoint.id, headers={"X-Key": "the-new-value"})
        return Response(500, body=request.headers["x-key"].encode())

    receiver.set_responses(
        update_header_then_echo, lambda request: Response(200, body=request.headers["x-key"].encode())
    )
    [delivery_id] = hooks.emit("invoice.paid").deliveries

    hooks.deliver(drain=True)

    assert [attempt.response for attempt in hooks.deliveries.show(delivery_id).attempts] == ["***", "***"]
