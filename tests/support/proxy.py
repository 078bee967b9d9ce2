"""A CONNECT proxy on loopback that records its requests and tunnels only to loopback."""

import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    block_on_close = False

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.destinations = []
        self.credentials = []
        self.is_refusing = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Tunnel(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_CONNECT(self):
        self.server.destinations.append(self.path)
        self.server.credentials.append(self.headers["proxy-authorization"])
        host, _, port = self.path.rpartition(":")
        if self.server.is_refusing or host != "127.0.0.1":
            self.send_error(403)
            return
        with socket.create_connection((host, port)) as upstream:
            self.send_response(200)
            self.end_headers()
            peers = {upstream: self.connection, self.connection: upstream}
            while (ready := select.select(peers, [], [], 60)[0]) and (data := ready[0].recv(65536)):
                peers[ready[0]].sendall(data)

    def log_message(self, *args):
        pass
