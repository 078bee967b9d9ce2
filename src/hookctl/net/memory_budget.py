"""The memory budget that a server's requests share, from their first byte until the client has read the response.

Only received bytes are charged. No owner may reserve more than then remains free, so a smaller request always finds
capacity. If that is not enough, an incomplete transfer of the owner with the highest usage is evicted.
"""

from collections.abc import Awaitable, Hashable
from io import BytesIO
from itertools import chain
from typing import Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hookctl.core.errors import HookctlError, TooLarge
from hookctl.core.limits import DEFAULT_SERVER_LIMITS, MAX_BODY_BYTES, ServerLimits
from hookctl.net.http_connection import CONNECTION_KEY, IS_BUFFERED_KEY, HttpConnection

MAX_UNCOUNTED_RESPONSE_BYTES = 64 * 1024  # the write buffer's high-water mark, which any connection may fill


class ClientDisconnectedError(Exception):
    """The client disconnected before its request was complete."""


class MemoryBudgetExceededError(HookctlError):
    """The memory budget currently has no capacity for this request."""

    code = "busy"


class MemoryBudget:
    """Tracks the reserved bytes of each owner. Not thread-safe: use it from one event loop."""

    def __init__(self, limits: ServerLimits = DEFAULT_SERVER_LIMITS) -> None:
        self.total_bytes = limits.memory_budget_bytes
        self.free_bytes = self.total_bytes
        self.bytes_by_owner: dict[Hashable, int] = {}
        self.uploads: dict[Reservation, BytesIO] = {}
        self.downloads: dict[Reservation, HttpConnection] = {}

    def try_reserve_bytes(self, size: int) -> bool:
        """Reserve `size` bytes for a complete request that has no owner, if that needs no eviction."""
        if size > self.free_bytes - size:
            return False
        self.free_bytes -= size
        return True

    def release_bytes(self, size: int) -> None:
        """Release `size` bytes that `try_reserve_bytes` reserved."""
        self.free_bytes += size

    def send_response(
        self, owner: Hashable, response: Response, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        """Send `response`, and charge `owner` for it until the client has read it.

        Raises MemoryBudgetExceededError for a GET whose response does not fit.
        """
        if len(response.body) <= MAX_UNCOUNTED_RESPONSE_BYTES or CONNECTION_KEY not in scope:
            return response(scope, receive, send)
        return self._send_download(owner, response, scope, receive, send)

    async def _send_download(
        self, owner: Hashable, response: Response, scope: Scope, receive: Receive, send: Send
    ) -> None:
        connection = scope[CONNECTION_KEY]
        # Downloads without an account share one owner, so that together they cannot take the whole budget.
        with Reservation(self, (None,) if owner is None else owner) as reservation:
            reservation.start_download(connection, len(response.body), can_reject=scope["method"] == "GET")
            await response(scope, receive, send)
            await connection.writable.wait()
            self.downloads.pop(reservation, None)  # so that releasing the reservation does not abort the connection


class Reservation:
    """One request's share of the budget, released on exit. Reservations with the same `owner` count together."""

    __slots__ = ("_budget", "_owner", "_reserved_bytes")

    def __init__(self, budget: MemoryBudget, owner: Hashable = None) -> None:
        self._budget = budget
        self._owner = id(self) if owner is None else owner
        self._reserved_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._release_bytes()

    async def read_body(self, scope: Scope, receive: Receive, max_bytes: int = MAX_BODY_BYTES) -> bytes:
        """Read and return the request body.

        Raises TooLarge above `max_bytes`, or MemoryBudgetExceededError, as soon as either is known. Raises
        ClientDisconnectedError if the body is incomplete.
        """
        header_bytes = len(b"".join(chain.from_iterable(scope["headers"])))
        if scope.get(IS_BUFFERED_KEY):  # `receive` does not wait, so there is no upload to evict
            body: bytes = (await receive())["body"]
            _check_size(len(body), max_bytes)
            self._reserve_bytes(header_bytes + len(body), 0)
            return body
        # int() rejects thousands of digits, even zeros.
        content_length = float(dict(scope["headers"]).get(b"content-length", 0))
        _check_size(content_length, max_bytes)
        self._reserve_bytes(header_bytes, header_bytes + content_length)
        upload = self._budget.uploads[self] = BytesIO()
        while True:
            event = await receive()
            if event["type"] != "http.request":
                raise ClientDisconnectedError
            if upload.closed:
                raise _make_budget_error()
            chunk = event.get("body", b"")
            _check_size(upload.tell() + len(chunk), max_bytes)
            self._reserve_bytes(len(chunk), content_length - upload.tell())
            upload.write(chunk)
            if not event.get("more_body"):
                return self._budget.uploads.pop(self).getvalue()

    def start_download(self, connection: HttpConnection, size: int, *, can_reject: bool) -> None:
        """Reserve `size` bytes for a response on `connection`, or raise MemoryBudgetExceededError if `can_reject`.

        Otherwise evict the owner's oldest downloads, because that error tells the client that its request had no
        effect.
        """
        budget = self._budget
        size = min(size, budget.total_bytes // 4)  # a larger response could never be sent
        while True:
            try:
                self._reserve_bytes(size, size)
                break
            except MemoryBudgetExceededError:
                if can_reject:
                    raise
            oldest = next((reservation for reservation in budget.downloads if reservation._owner == self._owner), None)
            if oldest is None:
                self._charge_bytes(size)
                break
            oldest._release_bytes()
        budget.downloads[self] = connection

    def _reserve_bytes(self, size: int, expected_bytes: float) -> None:
        """Reserve `size` bytes if `expected_bytes` fit too, so that the uploads closest to completion finish first."""
        budget = self._budget
        required_bytes = max(size, expected_bytes)
        while not self._has_capacity(required_bytes):
            transfers = chain(budget.uploads, budget.downloads)
            largest = max(
                transfers,
                key=lambda reservation: (reservation._get_owner_bytes(), reservation._reserved_bytes),
                default=self,
            )
            if largest._get_owner_bytes() <= self._get_owner_bytes() + required_bytes:
                raise _make_budget_error()
            if self._has_capacity(size):
                break  # evict nothing for bytes that are declared but not yet received
            largest._release_bytes()
        self._charge_bytes(size)

    def _charge_bytes(self, size: int) -> None:
        self._budget.bytes_by_owner[self._owner] = self._get_owner_bytes() + size
        self._budget.free_bytes -= size
        self._reserved_bytes += size

    def _has_capacity(self, size: float) -> bool:
        return self._get_owner_bytes() + size <= self._budget.free_bytes - size

    def _get_owner_bytes(self) -> int:
        return self._budget.bytes_by_owner.get(self._owner, 0)

    def _release_bytes(self) -> None:
        budget = self._budget
        if upload := budget.uploads.pop(self, None):
            upload.close()
        if connection := budget.downloads.pop(self, None):
            connection.abort_transport()
        if remaining_bytes := budget.bytes_by_owner.pop(self._owner, 0) - self._reserved_bytes:
            budget.bytes_by_owner[self._owner] = remaining_bytes
        budget.free_bytes += self._reserved_bytes
        self._reserved_bytes = 0


def _check_size(size: float, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLarge(f"the body is over the limit of {max_bytes >> 20} MiB")


def _make_budget_error() -> MemoryBudgetExceededError:
    return MemoryBudgetExceededError("the requests in progress have exhausted the server's memory budget")
