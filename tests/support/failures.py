"""Loopback servers that cause each kind of failure, with the classification that each failure must get."""

import json
import socket
import ssl
import struct
from contextlib import ExitStack
from datetime import UTC, datetime
from socketserver import BaseRequestHandler
from typing import NamedTuple

import trustme

from support import http2
from support.proxy import Proxy
from support.receiver import Receiver, Response


class Classification(NamedTuple):
    kind: str
    status_code: int | None = None
    refused_address: str | None = None


class FailureCases(ExitStack):
    """`cases` is the input of `failure_store.record_failures`, and `expected` has each case's `Classification`."""

    def __init__(self, directory):
        super().__init__()
        self.cases = {}
        self.expected = {}
        self._directory = directory
        self._authority = trustme.CA()
        self._ca_file = self._write_pem("ca.pem", self._authority.cert_pem)
        self._receiver = self.enter_context(Receiver())
        self._receiver.set_responses(self._build_response)
        self._responses = {}
        self._tls_url = self._start_tls_receiver()
        self._private_url = f"http://private.test:{self._receiver.port}/"
        unused_socket = self.enter_context(socket.socket())  # bound and not listening, so it refuses connections
        unused_socket.bind(("127.0.0.1", 0))
        self._closed_url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"

    def add_format_1_cases(self):
        self._add_http_cases()
        self._add_tls_cases()
        self._add_proxy_cases()
        self._add_transport_cases()
        self._add_challenge_cases()

    def add_format_2_cases(self):
        self._add_host_name_cases()
        self._add_oauth2_cases()
        template = {f"copy{index}": "{data.text}" for index in range(30)}
        self._add("large-body", "body_too_large", self._receiver.url, {"data_size": 200_000}, body=template)
        receiver = self.enter_context(http2.Http2Receiver(lambda session, stream: session.reset_stream(stream, 1)))
        self._add("http2", "http2_protocol", receiver.url, ca_file=self._write_pem("h2.pem", http2.AUTHORITY.cert_pem))

    def add_format_3_cases(self):
        """Add the failures whose messages in earlier formats do not identify their kind."""
        untrusted_proxy = {"proxy": self._tls_url.removesuffix("/hooks")}
        self._add("proxy-untrusted", "proxy_unavailable", self._receiver.url, untrusted_proxy)

    def _add_host_name_cases(self):
        """Format 1 resolves names inside libcurl, where `resolve_offline` does not apply."""
        self._add("dns", "dns", "http://missing.invalid/")
        refused = ("address_refused", None, "127.0.0.1")
        self._add("refused", refused, self._private_url, allow_network=[])
        proxy = {"proxy": self.enter_context(Proxy()).url}
        self._add("proxied-refused", refused, self._private_url, proxy, allow_network=[])
        # Messages quote the host, which must not affect the kind.
        host = "alert.certificate.reset.eof.trust.issuer.hostname.test"
        urls = {
            "tls_hostname": self._tls_url,
            "connect_failed": self._closed_url,
            "tls": self._start_raw_server(b"").replace("http:", "https:"),
        }
        for kind, url in urls.items():
            self._add(f"host-{kind}", kind, url.replace("127.0.0.1", host), ca_file=self._ca_file)

    def _add_http_cases(self):
        self._add("status", ("http_status", 503), self._add_route(503))
        self._add("unnamed-status", ("http_status", 599), self._add_route(599))
        self._add("redirect", ("redirect", 302), self._add_route(Response(302, {"location": "/timeout"})))
        self._add("no-location", ("redirect", 304), self._add_route(304))
        self._add("timeout", "timeout", self._add_route(self._receiver.block_until_closed), timeout=0.1)
        self._add("closed-port", "connect_failed", self._closed_url)
        self._add("no-response", "connection_closed", self._add_route(b""))
        self._add("partial-headers", "connection_closed", self._add_route(b"HTTP/1.1 200 OK\r\nx-a: b"))
        self._add("reset", "connection_closed", self._add_route(_reset_connection))
        self._add("not-http", "not_http", self._add_route(b"220 mail.test ESMTP\r\n"))

    def _add_tls_cases(self):
        trusting = {"ca_file": self._ca_file}
        other_authority = trustme.CA()
        other_ca_file = self._write_pem("other-ca.pem", other_authority.cert_pem)
        self._add("untrusted", "tls_untrusted", self._tls_url, ca_file=other_ca_file)
        self._add("wrong-address", "tls_hostname", self._start_tls_receiver("other.test"), **trusting)
        expired_url = self._start_tls_receiver(not_after=datetime(2020, 1, 1, tzinfo=UTC))
        self._add("expired", "tls_expired", expired_url, **trusting)
        future_url = self._start_tls_receiver(not_before=datetime(2900, 1, 1, tzinfo=UTC))
        self._add("not-yet-valid", "tls_expired", future_url, **trusting)
        plain_url = self._start_raw_server(b"HTTP/1.1 400 Bad Request\r\n\r\n").replace("http:", "https:")
        self._add("not-tls", "tls_unsupported", plain_url, **trusting)
        self._add("closed-handshake", "tls", self._start_raw_server(b"").replace("http:", "https:"), **trusting)
        certificate_required_alert = bytes([21, 3, 3, 0, 2, 2, 116])
        alert_url = self._start_raw_server(certificate_required_alert).replace("http:", "https:")
        self._add("no-client-certificate", "tls_client_certificate", alert_url, **trusting)
        foreign = self._write_pem("foreign.pem", other_authority.issue_cert("a.test").private_key_and_cert_chain_pem)
        mutual_url = self._start_tls_receiver(verify_client=True)
        self._add("foreign-client-certificate", "tls_client_certificate", mutual_url, client_cert=foreign, **trusting)
        for setting in ("ca_file", "client_cert"):
            path = self._write_pem(f"{setting}.pem", self._authority.issue_cert("a").private_key_and_cert_chain_pem)
            options = {"corrupt_file": path}
            self._add(f"corrupt-{setting}", "tls_local_file", self._tls_url, options, **trusting | {setting: path})

    def _add_proxy_cases(self):
        url = self._receiver.url
        proxy = {"proxy": self.enter_context(Proxy()).url}
        self._add("proxy-closed-port", "proxy_unavailable", url, {"proxy": self._closed_url})
        for status, kind in {407: "proxy_unavailable", 403: "connect_failed", 502: "connect_failed"}.items():
            proxy_url = self._start_raw_server(b"HTTP/1.1 %d No\r\ncontent-length: 0\r\n\r\n" % status)
            self._add(f"proxy-{status}", kind, url, {"proxy": proxy_url})
        self._add("proxied-no-response", "connection_closed", self._add_route(b""), proxy)
        self._add("proxied-untrusted", "tls_untrusted", self._tls_url, proxy)

    def _add_transport_cases(self):
        kinds = {
            "ConnectError": "connect_failed",
            "ReadTimeout": "timeout",
            "ReadError": "connection",
            "DecodingError": "other",
        }
        for error_name, kind in kinds.items():
            self._add(f"httpx-{error_name.lower()}", kind, self._receiver.url, {"transport_error": error_name})

    def _add_challenge_cases(self):
        wrong_answer = Response(200, {"webhook-challenge-response": "wrong"})
        self._add("challenge-unanswered", "challenge_unanswered", self._add_route(200), challenge=True)
        self._add("challenge-mismatch", "challenge_mismatch", self._add_route(wrong_answer), challenge=True)
        self._add("challenge-status", ("http_status", 404), self._add_route(404), challenge=True)
        self._add("challenge-closed-port", "connect_failed", self._closed_url, challenge=True)

    def _add_oauth2_cases(self):
        def add_case(name, expected, token_url, options=None):
            oauth2 = {"token_url": token_url, "client_id": "client", "client_secret": "open-sesame"}
            self._add(f"oauth2-{name}", expected, self._private_url, options, oauth2=oauth2)

        def route_json(status, **fields):
            return self._add_route(Response(status, body=json.dumps(fields).encode()))

        add_case("client", "oauth2_client_rejected", route_json(401, error="invalid_client"))
        add_case("forbidden", "oauth2_client_rejected", route_json(403))
        add_case("grant", "oauth2_client_rejected", route_json(422, error="unsupported_grant_type"))
        add_case("scope", "oauth2_scope_rejected", route_json(400, error="invalid_scope"))
        add_case("audience", "oauth2_scope_rejected", route_json(400, error="invalid_target"))
        add_case("server-error", "oauth2_invalid_response", route_json(500))
        add_case("no-token", "oauth2_invalid_response", route_json(200))
        add_case("token-type", "oauth2_invalid_response", route_json(200, access_token="a", token_type="mac"))
        add_case("closed-port", "oauth2_unreachable", self._closed_url)
        add_case("untrusted", "oauth2_unreachable", self._tls_url)
        add_case("proxy", "proxy_unavailable", self._receiver.url, {"proxy": self._closed_url})
        application = {"role": "application", "networks": ["private"]}
        add_case("application-untrusted", "oauth2_url_untrusted", self._tls_url, application)
        for role, kind in {"operator": "oauth2_unreachable", "application": "oauth2_url_untrusted"}.items():
            add_case(f"{role}-refused", (kind, None, "127.0.0.1"), self._private_url, {"role": role})

    def _add(self, name, expected, url, options=None, **settings):
        self.cases[name] = {"settings": {"url": url, **settings}, **(options or {})}
        self.expected[name] = Classification(expected) if isinstance(expected, str) else Classification(*expected)

    def _add_route(self, response):
        """Return a new URL that responds with `response`."""
        path = f"/{len(self._responses)}"
        self._responses[path] = response
        return self._receiver.origin + path

    def _build_response(self, request):
        response = self._responses[request.path]
        return response(request) if callable(response) else response

    def _write_pem(self, name, blob):
        blob.write_to_path(self._directory / name)
        return str(self._directory / name)

    def _start_tls_receiver(self, host="127.0.0.1", *, verify_client=False, **validity):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(host, **validity).configure_cert(context)
        if verify_client:
            self._authority.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
            context.maximum_version = ssl.TLSVersion.TLSv1_2  # in TLS 1.3, the alert races with a TCP reset
        return self.enter_context(Receiver(tls=context)).url

    def _start_raw_server(self, response):
        """Return the origin of a server that sends `response` to any request, and closes the connection."""

        class Handler(BaseRequestHandler):
            def handle(self):
                self.request.recv(65536)
                self.request.sendall(response)

        server = self.enter_context(Proxy())
        server.RequestHandlerClass = Handler
        return server.url


def _reset_connection(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socket.close(request.connection.detach())
    return b""


def assert_classifications(hooks, expected):
    """Check the endpoint, the delivery and the attempt of each case. A challenge has only the endpoint."""
    actual = {}
    messages = {}
    for endpoint in hooks.endpoints.list():
        classification = Classification(endpoint.last_error_kind, endpoint.last_error_status)
        if not endpoint.challenge:
            [delivery] = hooks.deliveries.list(endpoint=endpoint.id)
            attempt = hooks.deliveries.show(delivery.id).attempts[-1]
            assert (delivery.last_error_kind, delivery.last_status_code) == classification[:2], delivery
            assert (attempt.error_kind, attempt.status_code) == classification[:2], attempt
            classification = classification._replace(refused_address=attempt.refused_address)
        actual[endpoint.name] = classification
        messages[endpoint.name] = endpoint.last_error
    assert actual == expected, "\n".join(
        f"{name}: {actual[name]}: {messages[name]}" for name in actual if actual[name] != expected[name]
    )
