"""A receiver that speaks HTTP/2 to a sender that offers it, and HTTP/1.1 to one that does not."""

import ssl
from contextlib import suppress

import trustme
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived, StreamEnded
from h2.exceptions import ProtocolError

from support.receiver import Receiver, _Handler

AUTHORITY = trustme.CA()
UNNORMALIZED_PATHS = [
    "/a?",
    "/a%2fb%c3%a9",
    "/a/../b%2Fc/.?x=%2f+&y[]={1}",
    "/%7e/%2e%2e//{a}|%zz",
    '/?a="b"&&c=%c3%A9?',
]


def respond_ok(session, stream):
    session.send_headers(stream, [(":status", "200")], end_stream=True)


class Http2Receiver(Receiver):
    """`requests` and `set_responses` are for HTTP/1.1, and `http2_requests` and `http2_handler` for HTTP/2.

    The HTTP/2 handler acts on the session and the stream. Any bytes that it returns are sent before closing.
    """

    def __init__(self, http2_handler=respond_ok):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"])
        AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
        super().__init__(tls=context)
        self._server.RequestHandlerClass = _AlpnHandler
        self.http2_handler = http2_handler
        self.http2_requests = []


class _AlpnHandler(_Handler):
    def handle(self):
        with suppress(OSError, ProtocolError):
            self.connection.do_handshake()
            if self.connection.selected_alpn_protocol() == "h2":
                self._serve_http2(self.server.receiver)
            else:
                super().handle()

    def _serve_http2(self, receiver):
        no_validation = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        session = H2Connection(H2Configuration(client_side=False, header_encoding="latin-1", **no_validation))
        session.initiate_connection()
        while data := self.connection.recv(65536):
            for event in session.receive_data(data):
                if isinstance(event, RequestReceived):
                    receiver.http2_requests.append(dict(event.headers))
                elif isinstance(event, StreamEnded):
                    final_bytes = receiver.http2_handler(session, event.stream_id)
                    if final_bytes is not None:
                        self.connection.sendall(session.data_to_send() + final_bytes)
                        return
            self.connection.sendall(session.data_to_send())
