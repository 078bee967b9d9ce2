"""HTTP/2, and the fallback to HTTP/1.1 after protocol errors."""

import asyncio
import time

import pytest
from h2.errors import ErrorCodes

from hookctl.core.formats import signatures
from hookctl.core.network import urls
from hookctl.net.curl.pools import CurlPoolManager
from hookctl.net.http_client import HttpClient
from hookctl.net.transport import Route
from support.http2 import AUTHORITY, UNNORMALIZED_PATHS, Http2Receiver, respond_ok
from support.receiver import Response
from support.sending import deliver_event, emit_deliveries

pytestmark = pytest.mark.sqlite_only


def respond_with_headers(*headers):
    return lambda session, stream: session.send_headers(stream, headers, end_stream=True)


def respond_with_http1(session, stream):
    session.clear_outbound_data_buffer()
    return b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"


PROTOCOL_ERRORS = {
    "connection header": respond_with_headers((":status", "200"), ("connection", "keep-alive")),
    "header that is not text": respond_with_headers((b":status", b"200"), (b"connection", b"\xff\xfe")),
    "capital letters": respond_with_headers((":status", "200"), ("X-Served-By", "a")),
    "no status": respond_with_headers(("server", "a")),
    "not HTTP/2 at all": respond_with_http1,
    "protocol error": lambda session, stream: session.reset_stream(stream, ErrorCodes.PROTOCOL_ERROR),
    "internal error": lambda session, stream: session.reset_stream(stream, ErrorCodes.INTERNAL_ERROR),
}
DISCONNECTS = {
    "closed": lambda session, stream: b"",
    "GOAWAY": lambda session, stream: session.close_connection() or b"",
    "GOAWAY with an error": lambda session, stream: (
        session.close_connection(ErrorCodes.INTERNAL_ERROR, last_stream_id=0) or b""
    ),
    "cancelled": lambda session, stream: session.reset_stream(stream, ErrorCodes.CANCEL),
}


@pytest.fixture
def ca_file(tmp_path):
    AUTHORITY.cert_pem.write_to_path(path := str(tmp_path / "ca.pem"))
    return path


@pytest.fixture
def server():
    with Http2Receiver(PROTOCOL_ERRORS["connection header"]) as receiver:
        yield receiver


def test_path_and_query_are_sent_unnormalized_over_http2(hooks, server, ca_file):
    server.http2_handler = respond_ok
    paths = [*UNNORMALIZED_PATHS, "//a//b"]
    for path in paths:
        hooks.endpoints.create(server.origin + path, ca_file=ca_file)
    hooks.emit("invoice.paid")

    assert hooks.deliver().delivered == len(paths)
    assert {request[":path"] for request in server.http2_requests} == set(paths)


@pytest.mark.parametrize("fault", PROTOCOL_ERRORS)
def test_protocol_error_falls_back_to_http1_in_same_run(hooks, server, ca_file, fault):
    server.http2_handler = PROTOCOL_ERRORS[fault]
    hooks.endpoints.create(server.url, ca_file=ca_file, concurrency=1)
    first_id, *other_ids = emit_deliveries(hooks, 4)

    hooks.deliver()

    assert ([request["webhook-id"] for request in server.http2_requests], server.ids) == ([first_id], other_ids)
    assert hooks.deliveries.show(first_id).last_error.startswith("HTTP/2 error")


def test_http1_fallback_persists_until_url_changes(timed_hooks, clock, server, ca_file):
    endpoint = timed_hooks.endpoints.create(server.url, ca_file=ca_file)
    deliver_event(timed_hooks)
    clock.advance_time(5)

    assert timed_hooks.deliver().delivered == 1
    assert timed_hooks.endpoints.test(endpoint.id).ok
    assert (len(server.http2_requests), len(server.requests)) == (1, 2)

    server.http2_handler = respond_ok
    timed_hooks.endpoints.update(endpoint.id, url=f"{server.origin}/fixed")

    assert deliver_event(timed_hooks).status == "delivered"
    assert server.http2_requests[-1][":path"] == "/fixed"


def test_endpoint_test_and_challenge_fall_back_to_http1_immediately(hooks, server, ca_file):
    endpoint = hooks.endpoints.create(server.url, ca_file=ca_file, challenge=True)
    key = signatures.parse_signing_key(endpoint.secret, endpoint.id)

    assert hooks.endpoints.test(endpoint.id).ok
    server.set_responses(
        lambda request: Response(
            200,
            {
                "webhook-challenge-response": key.answer_challenge(
                    request.headers["webhook-challenge"].encode()
                ).decode()
            },
        )
    )
    assert hooks.endpoints.verify(endpoint.id).status == "enabled"


def test_probe_falls_back_to_http1(spawn, server, ca_file):
    secret = signatures.generate_secret("hmac")

    probe = spawn("probe", server.url, "--secret", secret, "--json", env={"SSL_CERT_FILE": ca_file}).wait_for_exit(1)

    assert len(server.http2_requests) == 1 < len(server.requests)
    assert "HTTP/2" not in probe.out


@pytest.mark.parametrize("fault", DISCONNECTS)
def test_disconnect_reports_cause_and_does_not_disable_http2(timed_hooks, clock, server, ca_file, fault):
    server.http2_handler = DISCONNECTS[fault]
    timed_hooks.endpoints.create(server.url, ca_file=ca_file)
    delivery = deliver_event(timed_hooks)
    server.http2_handler = respond_ok
    clock.advance_time(5)

    assert delivery.last_error.removeprefix("connection error:").strip()
    assert (timed_hooks.deliver().delivered, server.requests) == (1, [])


def test_every_multiplexed_request_reports_cause_when_session_fails(server, ca_file):
    """Cover multiplexed requests, for only one of which libcurl sets an error message."""
    server.http2_handler = lambda session, stream: (respond_ok if stream == 1 else respond_with_http1)(session, stream)

    async def send_multiplexed_requests():
        route = Route(url=urls.parse_url(server.url), timeout=15, allowed_networks=None, ca_file=ca_file)
        client = HttpClient(route, time.time, pools := CurlPoolManager())
        await client.send_with_fallback([], b"{}")
        exchanges = await asyncio.gather(*[client.send_with_fallback([], b"{}") for _ in range(3)])
        pools.close()
        return [outcome.error for outcome, _ in exchanges if outcome.error]

    assert [error for error in asyncio.run(send_multiplexed_requests()) if error.endswith(": ")] == []
