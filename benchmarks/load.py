"""A low-overhead, closed-loop HTTP load generator with 64 connections.

As a program, it repeats one request a million times: load.py PORT REQUEST_FILE STATUS
"""

import asyncio
import sys
import time
from pathlib import Path

import httptools
import uvloop

CONNECTION_COUNT = 64


class _Client(asyncio.Protocol):
    def __init__(self, requests, finished, expected_status):
        self.expected_status = expected_status
        self.requests = requests
        self.finished = finished
        self.parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def send_next_request(self):
        if request := next(self.requests, None):
            self.transport.write(request)
        else:
            self.finished.set_result(None)

    def on_message_complete(self):
        if self.parser.get_status_code() // 100 == self.expected_status // 100:
            self.send_next_request()
        else:
            self.finished.set_exception(RuntimeError(f"unexpected response status {self.parser.get_status_code()}"))


def build_post_request(path, headers, body):
    header_lines = b"".join(b"%b: %b\r\n" % header for header in headers)
    return b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n%b\r\n%b" % (
        path,
        len(body),
        header_lines,
        body,
    )


def measure_request_rate(port, count, make_request, expected_status=200):
    """Send `make_request(index)` `count` times, and return the requests per second.

    Raise `RuntimeError` if a response is not in the same status class as `expected_status`.
    """

    async def send_requests():
        loop = asyncio.get_running_loop()
        requests = map(make_request, range(count))
        clients = [_Client(requests, loop.create_future(), expected_status) for _ in range(CONNECTION_COUNT)]
        for client in clients:
            await loop.create_connection(lambda client=client: client, "127.0.0.1", port)
        start_time = time.perf_counter()
        for client in clients:
            client.send_next_request()
        await asyncio.wait_for(asyncio.gather(*(client.finished for client in clients)), 900)
        return count / (time.perf_counter() - start_time)

    return uvloop.run(send_requests())


if __name__ == "__main__":
    request_bytes = Path(sys.argv[2]).read_bytes()
    measure_request_rate(int(sys.argv[1]), 1_000_000, lambda index: request_bytes, int(sys.argv[3]))
