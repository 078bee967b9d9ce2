"""A loopback HTTP server that records requests and sends configured responses."""

import json
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.network import wait_until


@dataclass
class Request:
    path: str
    headers: Message
    body: bytes
    connection: socket.socket
    method: str = "POST"
    at: float = field(default_factory=time.monotonic)

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Response:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""


class Receiver:
    """A response is a status code, a `Response`, raw bytes to send before closing, or a function returning one."""

    def __init__(self, host="127.0.0.1", port=0, tls=None):
        self.requests = []
        self.closing = threading.Event()
        self._responses = [200]
        self._lock = threading.Lock()
        self._server = _Server((host, port), socket.AF_INET6 if ":" in host else socket.AF_INET, self)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)
        self.port = self._server.server_address[1]
        self.origin = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.url = f"{self.origin}/hooks"

    def set_responses(self, *responses):
        """Set the responses to the next requests. The last one repeats."""
        with self._lock:
            self._responses = list(responses)

    def block_until_closed(self, request):
        """Block without responding until the receiver closes."""
        self.closing.wait(120)
        return b""

    @property
    def ids(self):
        return [request.id for request in self.requests]

    def wait_for(self, count):
        wait_until(lambda: len(self.requests) >= count)
        return self.requests

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def _respond_to(self, request):
        with self._lock:
            self.requests.append(request)
            response = self._responses.pop(0) if len(self._responses) > 1 else self._responses[0]
        response = response(request) if callable(response) else response
        return Response(response) if isinstance(response, int) else response


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False

    def __init__(self, address, family, receiver):
        self.address_family = family
        self.receiver = receiver
        super().__init__(address, _Handler)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # The client may disconnect.
            super().handle()

    def do_POST(self):
        length = int(self.headers["content-length"] or 0)
        if len(body := self.rfile.read(length)) < length:
            return
        response = self.server.receiver._respond_to(
            Request(self.path, self.headers, body, self.connection, self.command)
        )
        if isinstance(response, bytes):
            self.wfile.write(response)
            self.close_connection = True
            return
        headers = {"content-length": len(response.body)} | response.headers
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.wfile.write(f"HTTP/1.1 {response.status} Reply\r\n{head}\r\n".encode("latin-1") + response.body)

    do_GET = do_POST

    def log_message(self, *args):
        pass
