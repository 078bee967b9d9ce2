"""The transport interface, with its request, response and error types."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.deliveries.outcome import MAX_STORED_RESPONSE_BYTES, NO_TIMINGS, Timings
from hookctl.core.network.urls import Url
from hookctl.core.times import format_duration

Headers = list[tuple[bytes, bytes]]


class Route(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that determine how a request reaches its destination."""

    url: Url
    timeout: float
    # None disables the SSRF check, for a URL that the user passes to a command.
    allowed_networks: tuple[str, ...] | None
    ca_file: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    proxy: str | None = None
    http1_only: bool = False
    method: str = "POST"
    max_response_bytes: int = MAX_STORED_RESPONSE_BYTES  # the rest of a response body is discarded


class HttpResponse(msgspec.Struct, gc=False):
    status: int
    head: bytes  # the raw header lines, which few callers need parsed
    body: bytes  # truncated to `Route.max_response_bytes`
    timings: Timings = NO_TIMINGS

    def get_headers(self, name: str) -> list[str]:
        fields = (line.decode(errors="replace").partition(":") for line in self.head.split(b"\n"))
        return [value.strip() for key, _, value in fields if key.lower() == name]


class TransportError(Exception):
    address: str | None = None

    def __init__(self, kind: FailureKind, message: str, timings: Timings = NO_TIMINGS) -> None:
        super().__init__(message)
        self.kind = kind
        self.timings = timings


class AddressRefusedError(TransportError):
    """The SSRF check rejected every address of the host."""

    def __init__(self, address: str) -> None:
        super().__init__(FailureKind.ADDRESS_REFUSED, f"refused address: {address} is not a public address")
        self.address = address


class OutOfResourcesError(Exception):
    """A local resource is exhausted, so the request does not count as an attempt."""


TransportResult = HttpResponse | TransportError | OutOfResourcesError
TransportCallback = Callable[[TransportResult], None]


class Transport(Protocol):
    """Sends requests to one route.

    It uses a callback, because a task and a future would add 20% to a request's cost.
    """

    public_host: str | None  # the route's host, unless it is known to have only private addresses

    def send(self, target: bytes, headers: Headers, body: bytes, on_done: TransportCallback) -> None:
        """Send `headers` and `body` to the path `target`.

        Call `on_done` once, in a later iteration of the event loop.
        """


def make_timeout_error(timeout: float, timings: Timings = NO_TIMINGS) -> TransportError:
    return TransportError(FailureKind.TIMEOUT, f"timeout: no reply within {format_duration(timeout)}", timings)
