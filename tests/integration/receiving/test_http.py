"""The listener with unusual, malformed, oversized and stalled HTTP requests."""

import socket
from contextlib import suppress

import pytest

from hookctl.core.limits import ServerLimits
from support.listener import post_request, sign_headers

MAX_BODY_BYTES = 32 * 1024 * 1024


def build_request_head(headers, request_line="POST /hooks HTTP/1.1"):
    lines = [request_line, "host: x", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def read_status_code(connection):
    return int(connection.recv(4096).split()[1])


@pytest.mark.parametrize("is_chunked", [False, True])
def test_raw_body_is_verified_and_forwarded_unchanged(db, listen, receiver, is_chunked):
    listener = listen(forward=receiver.url)
    bodies = [b'{ "a" : 1.0 }', b"\x00\xff\xfe not UTF-8", b"", bytes(range(256)) * 2000]

    for body in bodies:
        assert listener.post([body[:3], body[3:]] if is_chunked else body, sign_headers(body)).status == 200

    assert sorted(request.body for request in receiver.wait_for(4)) == sorted(bodies)
    assert receiver.requests[0].headers["content-type"] == "application/octet-stream"


def test_body_size_limit_is_exact_and_413_arrives_after_full_upload(listen):
    listener = listen(respond=[500])

    assert listener.send(bytes(MAX_BODY_BYTES)) == (500, "simulated")
    assert listener.send(bytes(MAX_BODY_BYTES + 1)) == (413, "rejected")


def test_content_length_may_have_leading_zeros(listen):
    assert listen().post(b"{}", sign_headers(b"{}") | {"content-length": "0" * 5000 + "2"}).status == 200


@pytest.mark.parametrize("extra_headers", [{}, {"expect": "100-continue"}])
def test_oversized_content_length_is_rejected_before_upload(listen, extra_headers):
    listener = listen()

    with listener.connect() as client:
        client.sendall(build_request_head(sign_headers(b"") | {"content-length": MAX_BODY_BYTES + 1} | extra_headers))
        assert read_status_code(client) == 413

    assert "32 MiB" in listener.request_results[0].reason
    assert listener.send() == (200, "accepted")


def test_chunked_body_is_rejected_when_it_exceeds_size_limit(listen):
    listener = listen()

    with listener.connect() as client:
        client.sendall(build_request_head(sign_headers(b"") | {"transfer-encoding": "chunked"}))
        client.sendall(b"%x\r\n" % (MAX_BODY_BYTES * 100) + bytes(MAX_BODY_BYTES + 1))
        assert read_status_code(client) == 413

    assert listener.request_results[0].message.body == b""
    assert listener.send() == (200, "accepted")


def test_expect_header_gets_100_continue(listen):
    with listen().connect() as client:
        client.sendall(build_request_head(sign_headers(b"{}") | {"content-length": 2, "expect": "100-continue"}))
        assert read_status_code(client) == 100
        client.sendall(b"{}")
        assert read_status_code(client) == 200


@pytest.mark.parametrize(
    "request_prefix",
    [b"POST /hooks HTTP/1.1\r\n", build_request_head({"transfer-encoding": "chunked"}) + b"2\r\n{}\r\n0\r\n"],
    ids=["headers", "trailers"],
)
def test_oversized_headers_close_connection(listen, request_prefix):
    listener = listen()

    with listener.connect() as client, pytest.raises(ConnectionError):
        client.sendall(request_prefix)
        for _ in range(1000):
            client.sendall(b"x-more: %b\r\n" % (b"x" * 1000) * 50)

    assert listener.send() == (200, "accepted")


def test_oversized_headers_in_one_write_get_431(listen):
    with listen(server_limits=ServerLimits(max_header_bytes=1000)).connect() as client:
        client.sendall(build_request_head(sign_headers(b"") | {"x-long": "x" * 1000}))
        assert read_status_code(client) == 431


def test_request_before_malformed_input_gets_its_own_response(listen):
    with listen().connect() as client, client.makefile("rb") as stream:
        client.sendall(build_request_head(sign_headers(b"")) + b"not HTTP\r\n\r\n")
        response = stream.read()

    assert response.startswith(b"HTTP/1.1 200") and b"connection: close" in response and response.count(b"HTTP/") == 1


def test_client_that_half_closes_gets_its_response(listen):
    with listen(delay=0.02).connect() as client, client.makefile("rb") as stream:
        client.sendall(build_request_head(sign_headers(b"")))
        client.shutdown(socket.SHUT_WR)
        assert stream.read().startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_early_response_closes_connection_only_after_upload(listen, version):
    body = bytes(MAX_BODY_BYTES + 1)
    headers = {"content-length": len(body), "connection": "close"}

    with listen().connect() as client, client.makefile("rb") as stream:
        client.sendall(build_request_head(headers, f"POST /hooks HTTP/{version}") + body)
        assert stream.read().startswith(b"HTTP/1.1 413")


def test_response_instead_of_100_continue_closes_connection(listen):
    """The client omits the body, so its next request would be discarded as that body."""
    with listen().connect() as client, client.makefile("rb") as stream:
        client.sendall(build_request_head({"content-length": MAX_BODY_BYTES + 1, "expect": "100-continue"}))
        response = stream.read()

    assert response.startswith(b"HTTP/1.1 413") and b"connection: close" in response


def test_http_1_0_request_gets_no_100_continue(listen):
    headers = sign_headers(b"{}") | {"content-length": 2, "expect": "100-continue"}

    with listen(server_limits=ServerLimits(stall_timeout_seconds=0.1)).connect() as client:
        client.sendall(build_request_head(headers, "POST /hooks HTTP/1.0"))
        assert read_status_code(client) == 408


@pytest.mark.parametrize(("target", "path"), [("http://x/hooks", "/hooks"), ("http://x", "/")])
def test_absolute_form_target_is_accepted(listen, target, path):
    listener = listen()

    with listener.connect() as client:
        client.sendall(build_request_head(sign_headers(b""), f"POST {target} HTTP/1.1"))
        assert read_status_code(client) == 200

    assert listener.request_results[0].path == path


def test_idle_connection_is_closed_without_a_response(listen):
    limits = ServerLimits(keep_alive_timeout_seconds=0.1, stall_timeout_seconds=100)

    with listen(server_limits=limits).connect() as client:
        client.sendall(build_request_head(sign_headers(b"")))
        assert read_status_code(client) == 200
        assert client.recv(4096) == b""


def test_malformed_http_gets_400(listen):
    listener = listen()
    for malformed_request in (
        b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
        build_request_head({"content-length": "-1"}),
        build_request_head({"content-length": 2, "transfer-encoding": "chunked"}),
        build_request_head({"transfer-encoding": "chunked"}) + b"zz\r\n",
        build_request_head({"bad name": "x"}),
        build_request_head(sign_headers(b"") | {"Host": "second"}),
        build_request_head({"webhook-id": "a\0b"}),
        build_request_head({}, "POST /żółć HTTP/1.1"),
        build_request_head({}, "CONNECT / HTTP/1.1"),
        build_request_head({"connection": "upgrade", "upgrade": "h2c", "x-folded": "a\r\n b"}),
    ):
        with listener.connect() as client:
            client.sendall(malformed_request)
            assert read_status_code(client) == 400

    assert listener.send() == (200, "accepted")


@pytest.mark.parametrize("method", ["GET", "HEAD", "PUT"])
def test_methods_other_than_post_get_405(listen, method):
    listener = listen()

    response = listener.post(b"{}", sign_headers(b"{}"), method=method)

    assert (response.status, response.headers["allow"], listener.verdicts) == (405, "POST", ["rejected"])


def test_body_of_http2_upgrade_request_is_read_completely(listen):
    upgrade_headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}
    listener = listen()

    with listener.connect() as client:
        for body in (b'{"n":1}', b'{"n":2}'):
            client.sendall(
                build_request_head(sign_headers(body) | upgrade_headers | {"content-length": len(body)}) + body
            )
            assert read_status_code(client) == 200
        client.sendall(
            build_request_head(sign_headers(b"{}") | upgrade_headers | {"content-length": 2, "expect": "100-continue"})
        )
        assert read_status_code(client) == 100
        client.sendall(b"{}")
        assert read_status_code(client) == 200

    assert listener.verdicts == ["accepted"] * 3


@pytest.mark.parametrize("segment_size", [1, 7, 300, 10_000])
def test_upgrade_is_ignored_and_body_is_unchanged_for_any_segment_size(listen, segment_size):
    listener = listen()
    body = b"a\r\nupgrade: h2c\r\n\r\nb"
    upgrade_headers = {
        "connection": "upgrade",
        "upgrade": "h2c",
        "x-empty": "",
        "Upgrade": "h3",
        "content-length": len(body),
    }
    request_bytes = b"".join(build_request_head(sign_headers(body) | upgrade_headers) + body for _ in range(3))

    with listener.connect() as client, client.makefile("rb") as response_lines:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for offset in range(0, len(request_bytes), segment_size):
            client.sendall(request_bytes[offset : offset + segment_size])
        statuses = (line.split()[1] for line in response_lines if line.startswith(b"HTTP/"))
        assert [next(statuses) for _ in range(3)] == [b"200"] * 3

    assert [receipt.message.body for receipt in listener.request_results] == [body] * 3


def test_repeated_header_values_are_joined(listen, receiver):
    with listen(forward=receiver.url).connect() as client:
        client.sendall(build_request_head(sign_headers(b"") | {"x-tag": "a", "X-Tag": "b"}))
        assert read_status_code(client) == 200

    assert receiver.wait_for(1)[0].headers["x-tag"] == "a, b"


def test_stalled_clients_do_not_block_other_clients(listen):
    listener = listen(server_limits=ServerLimits(stall_timeout_seconds=100))

    with listener.connect() as header_client, listener.connect() as body_client:
        header_client.sendall(b"PO")
        body_client.sendall(build_request_head(sign_headers(b"{}") | {"content-length": 2}) + b"{")
        assert listener.send() == (200, "accepted")
        body_client.sendall(b"}")
        assert read_status_code(body_client) == 200


@pytest.mark.parametrize("request_bytes", [b"", b"POST /hooks HT", build_request_head({"content-length": 9}) + b"{"])
def test_stalled_client_gets_408(listen, request_bytes):
    with listen(server_limits=ServerLimits(stall_timeout_seconds=0.2)).connect() as client:
        client.sendall(request_bytes)
        assert read_status_code(client) == 408


@pytest.mark.parametrize(
    "request_prefix", [b"POST /hooks HTTP/1.1\r\nx-slow: ", build_request_head({"content-length": 10_000})]
)
def test_client_below_minimum_transfer_rate_is_disconnected(listen, request_prefix):
    listener = listen(server_limits=ServerLimits(stall_timeout_seconds=0.3))

    with listener.connect() as client, suppress(ConnectionError):
        client.sendall(request_prefix)
        client.settimeout(0.05)
        for _ in range(900):
            with suppress(TimeoutError):
                client.sendall(b"x")
                assert read_status_code(client) == 408
                return
        pytest.fail("the listener did not close the connection")


def test_truncated_body_is_not_accepted(listen):
    listener = listen()
    with listener.connect() as client:
        client.sendall(build_request_head(sign_headers(b"{}") | {"content-length": 3}) + b"{}")

    assert listener.send() == (200, "accepted")
    assert listener.stop() == {"accepted": 1}


def test_listener_binds_every_localhost_address(listen):
    listener = listen(host="localhost")

    for *_, address in socket.getaddrinfo("localhost", None, type=socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG):
        assert post_request(listener.port, b"{}", sign_headers(b"{}"), host=address[0]).status == 200
