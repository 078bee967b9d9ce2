"""A low-overhead receiver that records request times. Usage: sink.py PORT [CERTIFICATE...]

It serves HTTP on 127.0.0.1, and HTTPS on the loopback address in each certificate's file name.

The first path segment selects the response: /now, /slow (after 100 ms), /close (closes the connection), /fail (503),
/never, /signed (as /slow, and verifies a sample of the signatures with SECRET), or /timed (records the latency since
the timestamp in `data` or `data[0]`). GET / returns the statistics, and DELETE / also resets the requests' statistics.
"""

import asyncio
import base64
import hmac
import itertools
import json
import ssl
import sys
import time
from pathlib import Path

import httptools
import uvloop

KEY = b"the key of hookctl's benchmarks."
SECRET = "whsec_" + base64.b64encode(KEY).decode()
VERIFICATION_INTERVAL = 20  # Verifying every request would take CPU time from the sender.

request_numbers = itertools.count()
invalid_signatures = []
webhook_ids = set()
response_times = []
delays = []
connection_count = 0  # Excludes connections that only request the statistics.


class SinkProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)
        self.is_counted = False

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        global connection_count
        self.kind = url.split(b"/")[1]
        self.headers = {}
        self.body = b""
        if self.kind and not self.is_counted:
            connection_count = connection_count + 1
            self.is_counted = True

    def on_header(self, name, value):
        self.headers[name] = value

    def on_body(self, body):
        if self.kind in (b"timed", b"signed"):
            self.body += body

    def on_message_complete(self):
        if self.kind == b"timed":
            data = json.loads(self.body)["data"]
            delays.append(time.time() - (data[0] if isinstance(data, list) else data))
            self.send_response()
        elif self.kind == b"fail":
            self.transport.write(b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n")
        elif self.kind in (b"slow", b"signed"):
            if self.kind == b"signed" and next(request_numbers) % VERIFICATION_INTERVAL == 0:
                self.verify_signature()
            asyncio.get_running_loop().call_later(0.1, self.send_response)
        elif not self.kind:
            stats = {
                "count": len(response_times),
                "distinct": len(webhook_ids),
                "seconds": response_times and response_times[-1] - response_times[0],
                "last_at": response_times and response_times[-1],
                "delays": delays,
                "connections": connection_count,
                "invalid_signatures": invalid_signatures,
            }
            text = json.dumps(stats).encode()
            self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(text), text))
            if self.parser.get_method() == b"DELETE":
                webhook_ids.clear()
                response_times.clear()
        elif self.kind != b"never":
            self.send_response()

    def verify_signature(self):
        content = b"%b.%b.%b" % (self.headers[b"webhook-id"], self.headers[b"webhook-timestamp"], self.body)
        if self.headers[b"webhook-signature"] != b"v1," + base64.b64encode(hmac.digest(KEY, content, "sha256")):
            invalid_signatures.append(self.headers[b"webhook-id"].decode())

    def send_response(self):
        webhook_ids.add(self.headers[b"webhook-id"])
        response_times.append(time.time())
        self.transport.write(b"HTTP/1.1 204 OK\r\n%b\r\n" % (b"connection: close\r\n" * (self.kind == b"close")))
        if self.kind == b"close":
            self.transport.close()


async def main(port, *certificates):
    loop = asyncio.get_running_loop()
    await loop.create_server(SinkProtocol, "127.0.0.1", int(port), backlog=8192)
    for certificate in map(Path, certificates):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate)
        await loop.create_server(SinkProtocol, certificate.stem, int(port), backlog=8192, ssl=tls)
    print("ready", flush=True)
    await asyncio.sleep(3600)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
