"""A single attempt: the request's content and the classification of each response."""

import socket
import ssl
import time
from contextlib import suppress

import httpx
import pytest
from standardwebhooks import Webhook

from support.http2 import AUTHORITY, UNNORMALIZED_PATHS, Http2Receiver
from support.network import find_free_port
from support.proxy import Proxy
from support.receiver import Receiver, Response
from support.sending import deliver_event, emit_deliveries

pytestmark = pytest.mark.sqlite_only


def deliver_with_responses(hooks, receiver, responses, **options):
    """Deliver one event per item of `responses` in one run, and return the deliveries in that order."""
    hooks.endpoints.create(receiver.url, **options)
    delivery_ids = emit_deliveries(hooks, len(responses))
    responses_by_id = dict(zip(delivery_ids, responses, strict=True))
    receiver.set_responses(
        lambda request: response(request) if callable(response := responses_by_id[request.id]) else response
    )
    hooks.deliver()
    return [hooks.deliveries.show(delivery_id) for delivery_id in delivery_ids]


def build_slow_response(prefix):
    """Return a handler that sends `prefix`, then one byte every 50 ms until the client disconnects."""

    def handle_request(request):
        with suppress(OSError):
            request.connection.sendall(prefix)
            for _ in range(1200):
                time.sleep(0.05)
                request.connection.sendall(b"x")
        return b""

    return handle_request


def test_attempt_is_signed_json_post_with_delivery_id(hooks, receiver):
    secret = hooks.endpoints.create(receiver.url, headers={"X-Team": "billing", "X-Empty": ""}).secret

    delivery = deliver_event(hooks, data={"padding": "x" * 2_000_000})

    [request] = receiver.requests
    assert request.id == delivery.id
    assert Webhook(secret).verify(request.body, dict(request.headers))["id"] == delivery.event
    assert request.headers.get_all("content-type") == ["application/json"]
    assert (request.headers["x-team"], request.headers["x-empty"]) == ("billing", "")
    assert not {"expect", "accept-encoding", "transfer-encoding"} & {name.lower() for name in request.headers}


def test_2xx_is_delivered_once_regardless_of_response_body(hooks, receiver):
    invalid_gzip = Response(200, {"content-encoding": "gzip"}, b"plain")
    truncated = b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\nshort"
    early_hints = b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\nHTTP/1.1 200 OK\r\nconnection: close\r\n\r\n"
    responses = [200, 201, 202, 204, 299, invalid_gzip, truncated, early_hints, Response(200, body=b"x" * 5_000_000)]

    deliveries = deliver_with_responses(hooks, receiver, responses)
    hooks.deliver()

    assert {
        (delivery.status, delivery.attempt_count, delivery.last_error, delivery.next_attempt_at)
        for delivery in deliveries
    } == {("delivered", 1, None, None)}
    assert sorted(receiver.ids) == [delivery.id for delivery in deliveries]


def test_5xx_and_429_are_retried(hooks, receiver):
    codes = [500, 501, 502, 503, 504, 599, 429]

    deliveries = deliver_with_responses(hooks, receiver, codes)

    assert [(delivery.status, delivery.last_status_code) for delivery in deliveries] == [
        ("pending", code) for code in codes
    ]


def test_other_4xx_is_permanent_failure(hooks, receiver):
    codes = [400, 401, 403, 404, 408, 409, 413, 422, 499]

    deliveries = deliver_with_responses(hooks, receiver, codes)

    assert [(delivery.status, delivery.last_status_code, delivery.next_attempt_at) for delivery in deliveries] == [
        ("failed", code, None) for code in codes
    ]
    assert hooks.endpoints.list()[0].status == "enabled"


def test_redirect_is_not_followed_and_error_names_target(hooks, receiver):
    codes = [301, 302, 307, 308]
    target = f"{receiver.origin}/moved"

    deliveries = deliver_with_responses(
        hooks, receiver, [Response(code, {"location": f"{target}?token=hunter2"}) for code in codes]
    )

    assert [(delivery.status, delivery.last_error) for delivery in deliveries] == [
        ("failed", f"{code} to {target}?token=***") for code in codes
    ]
    assert [request.path for request in receiver.requests] == ["/hooks"] * 4


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (b"", "closed with no reply"),
        (b"\x00\xffgarbage\r\n\r\n", "not HTTP"),
        (b"HTTP/1.1 two hundred\r\n\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\ncontent-le", "before the reply's headers ended"),
        (b"HTTP/1.1 100 Continue\r\n\r\n", "closed"),
    ],
)
def test_malformed_response_is_recorded_and_retried_with_same_id(timed_hooks, clock, receiver, response, cause):
    timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(response, 200)

    delivery = deliver_event(timed_hooks)
    clock.advance_time(5)

    assert (delivery.status, delivery.last_status_code) == ("pending", None)
    assert cause in delivery.last_error
    assert timed_hooks.deliver().delivered == 1
    assert receiver.ids == [delivery.id] * 2


def test_refused_connection_is_retried(hooks):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        hooks.endpoints.create(f"http://127.0.0.1:{bound_socket.getsockname()[1]}/", timeout="2s")
        delivery = deliver_event(hooks)

    assert (delivery.status, delivery.last_status_code) == ("pending", None)
    assert delivery.last_error.startswith(("connection error", "timeout"))


def test_timeout_is_total_deadline_for_response_headers(hooks, receiver):
    slow_headers = build_slow_response(b"HTTP/1.1 200 OK\r\nx-slow: ")
    slow_body = build_slow_response(b"HTTP/1.1 200 OK\r\ncontent-length: 99999\r\n\r\n")

    slow_headers_delivery, no_response_delivery, slow_body_delivery = deliver_with_responses(
        hooks, receiver, [slow_headers, receiver.block_until_closed, slow_body], timeout="2s"
    )

    for delivery in slow_headers_delivery, no_response_delivery:
        assert (delivery.status, delivery.last_error) == ("pending", "timeout: no reply within 2s")
        assert 1900 < delivery.attempts[0].duration_ms < 30_000  # the slow response lasts 60 s
    assert (slow_body_delivery.status, slow_body_delivery.last_status_code) == ("delivered", 200)


def test_response_body_is_truncated_to_4_kib(hooks, receiver):
    [delivery] = deliver_with_responses(hooks, receiver, [Response(500, body=b"a" * 4096 + b"b" * 100_000)])

    assert delivery.attempts[0].response == "a" * 4096


def test_cookies_proxy_variables_and_netrc_have_no_effect(hooks, receiver, monkeypatch, tmp_path):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    hooks.endpoints.create(receiver.url, concurrency=1)
    hooks.endpoints.create(f"{receiver.origin}/other", concurrency=1)
    receiver.set_responses(Response(200, {"set-cookie": "session=1; Path=/"}))
    emit_deliveries(hooks, 2)
    with Receiver() as proxy:
        for name in "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY":
            monkeypatch.setenv(name, proxy.origin)
        for name, value in ("no_proxy", ""), ("NO_PROXY", ""), ("HOME", tmp_path), ("NETRC", tmp_path / ".netrc"):
            monkeypatch.setenv(name, str(value))
        hooks.deliver()

    assert proxy.requests == []
    assert [(request.headers["cookie"], request.headers["authorization"]) for request in receiver.requests] == [
        (None, None)
    ] * 4


def test_url_credentials_are_sent_as_basic_authentication(hooks, receiver):
    hooks.endpoints.create(f"http://me%40x:p%23w@127.0.0.1:{receiver.port}/h")

    deliver_event(hooks)

    [request] = receiver.requests
    assert request.headers["authorization"] == "Basic bWVAeDpwI3c="  # me@x:p#w
    assert (request.path, request.headers["host"]) == ("/h", f"127.0.0.1:{receiver.port}")


@pytest.mark.parametrize("mode", ["direct", "proxy", "httpx", "httpx and proxy"])
def test_path_and_query_are_sent_unnormalized(hooks, receiver, mode):
    paths = {path: path for path in UNNORMALIZED_PATHS} | {"": "/", "/ż#top": "/%C5%BC", "?a=1": "/?a=1"}
    with Proxy() as proxy, Http2Receiver() as tls_receiver:
        server = tls_receiver if mode == "httpx and proxy" else receiver  # httpx uses CONNECT only for TLS
        context = ssl.create_default_context(cadata=AUTHORITY.cert_pem.bytes().decode())
        proxy_url = proxy.url if "proxy" in mode else None
        for path in paths:
            endpoint = hooks.endpoints.create(server.origin + path)
            if "httpx" in mode:
                transport = httpx.AsyncHTTPTransport(
                    context, proxy=proxy_url, limits=httpx.Limits(max_keepalive_connections=0)
                )
                hooks.endpoints.test(endpoint.id, transport=transport)
            else:
                hooks.endpoints.test(endpoint.id, proxy=proxy_url)

    assert [request.path for request in server.requests] == list(paths.values())


def test_custom_transport_error_without_message_reports_its_cause(hooks, receiver):
    def raise_read_error(request):
        raise httpx.ReadError("") from ConnectionResetError()

    endpoint = hooks.endpoints.create(receiver.url)

    result = hooks.endpoints.test(endpoint.id, transport=httpx.MockTransport(raise_read_error))

    assert result.error == "ReadError: ConnectionResetError"


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_localhost_connects_over_ipv4_or_ipv6(hooks, address):
    if address == "::1" and not has_ipv6():
        pytest.skip("there is no IPv6 loopback")
    with Receiver(address, find_free_port()) as receiver:
        hooks.endpoints.create(f"http://localhost:{receiver.port}/hooks")

        assert deliver_event(hooks).status == "delivered"

    assert receiver.requests[0].headers["host"] == f"localhost:{receiver.port}"
