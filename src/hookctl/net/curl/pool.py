"""A pool of connections: a libcurl multi handle, driven by the running event loop."""

import asyncio
import math
import socket
import threading
import time
from collections.abc import Callable

import pycurl

from hookctl.net.curl.handle import ConnectionPoolKey, CurlHandle, FailureCallback, TransferOptions, build_pool_options
from hookctl.net.transport import Headers, OutOfResourcesError, TransportCallback

_MAX_TRANSFERS_PER_ORIGIN = 128  # libcurl scans an origin's connections linearly, so the excess uses another pool
_CLOSE_TIMEOUT_SECONDS = 0.005


class CurlPool:
    """A pool of connections and the transfers on them.

    pycurl's AsyncCurlMulti does the same job, but registers each socket with the loop and sets a timer for every
    request. Here a connection stays registered for its life, and one timer serves all.
    """

    def __init__(self, key: ConnectionPoolKey, update_fd_count: Callable[[int], int]) -> None:
        """Create the pool. `update_fd_count` takes +1 or -1 per connection, and returns the remaining capacity."""
        self.key = key
        self.used_at = time.monotonic()
        self._handle_options = build_pool_options(key)
        self._loop = asyncio.get_running_loop()
        self._update_fd_count = update_fd_count
        try:
            self._multi = pycurl.CurlMulti()
        except pycurl.error:
            raise OutOfResourcesError("out of descriptors") from None
        self._max_connections = 0
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._on_poll_change)
        self._idle_handles: list[CurlHandle] = []
        self._active_handles: dict[pycurl.Curl, CurlHandle] = {}
        self._transfer_counts: dict[str, int] = {}  # by origin
        self._connection_fds: set[int] = set()  # sockets with a close callback, unlike the resolver's
        self._polled_fds: set[int] = set()  # descriptors that libcurl is polling
        self._watched_modes: dict[int, int] = {}  # by descriptor: the event loop's watchers, as POLL_IN | POLL_OUT
        self._is_closed = False
        self._is_processing_scheduled = False
        self._has_due_transfers = False  # a transfer is new, or libcurl's timer has expired
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf

    @property
    def is_idle(self) -> bool:
        return not self._active_handles

    def has_capacity(self, origin: str) -> bool:
        return self._transfer_counts.get(origin, 0) < _MAX_TRANSFERS_PER_ORIGIN and not self._is_closed

    def start_transfer(
        self,
        options: TransferOptions,
        headers: Headers,
        body: bytes,
        on_done: TransportCallback,
        on_failure: FailureCallback,
    ) -> None:
        """Start a request in the event loop's next iteration. The parameters are those of `CurlHandle.load_request`."""
        handle = self._idle_handles.pop() if self._idle_handles else self._create_handle()
        handle.load_request(options, headers, body, on_done, on_failure)
        self._multi.add_handle(handle.curl)
        self._active_handles[handle.curl] = handle
        self._transfer_counts[options.origin] = self._transfer_counts.get(options.origin, 0) + 1
        if not self._has_due_transfers:
            self._has_due_transfers = True
            self._schedule_processing()

    def close(self) -> int:
        """Close the pool and return its connection count. Aborted transfers do not invoke their callbacks."""
        self._is_closed = True
        while self._active_handles:
            curl, handle = self._active_handles.popitem()
            self._multi.remove_handle(curl)
            self._idle_handles.append(handle)
        if self._timer:
            self._timer.cancel()
        for fd in list(self._watched_modes):
            self._update_watchers(fd, pycurl.POLL_NONE)
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, lambda *_: None)
        connection_count = len(self._connection_fds)
        self._update_fd_count = lambda delta: 0
        # Use a thread: libcurl blocks on a pending DNS lookup of the proxy, even after its transfer timed out.
        close_thread = threading.Thread(target=self._close_handles, name="hookctl-close", daemon=True)
        close_thread.start()
        close_thread.join(_CLOSE_TIMEOUT_SECONDS)
        return connection_count

    def _create_handle(self) -> CurlHandle:
        """Return a new easy handle. It stays open until `close`, because its connections use its callbacks."""
        curl = pycurl.Curl()
        curl.setopt(pycurl.SOCKOPTFUNCTION, self._on_open)
        curl.setopt(pycurl.CLOSESOCKETFUNCTION, self._on_close)
        return CurlHandle(curl, self.key, self._handle_options)

    def _close_handles(self) -> None:
        self._multi.close()
        for handle in self._idle_handles:
            handle.curl.close()

    def _schedule_processing(self) -> None:
        if not self._is_processing_scheduled:
            self._is_processing_scheduled = True
            self._loop.call_soon(self._process_transfers)

    def _process_transfers(self) -> None:
        """Start new transfers, abort timed-out ones, and invoke the callbacks of completed ones."""
        self._is_processing_scheduled = False
        has_due_transfers = self._has_due_transfers
        self._has_due_transfers = False
        if not self._active_handles:
            return
        # M_MAXCONNECTS includes active connections. Above it, each completed transfer closes an idle connection.
        max_connections = max(len(self._connection_fds) + self._update_fd_count(0), len(self._active_handles))
        if max_connections != self._max_connections:
            self._max_connections = max_connections
            self._multi.setopt(pycurl.M_MAXCONNECTS, max_connections)
        if has_due_transfers:
            self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        _, succeeded, failed = self._multi.info_read(len(self._active_handles))
        for curl in succeeded:
            self._finish_transfer(curl, 0, "")
        for curl, code, message in failed:
            self._finish_transfer(curl, code, message)
        if not self._active_handles:
            self.used_at = time.monotonic()
        elif not self._has_due_transfers and (delay_seconds := self._multi.timeout() / 1000) >= 0:
            self._schedule_timer(delay_seconds)

    def _finish_transfer(self, curl: pycurl.Curl, code: int, message: str) -> None:
        self._multi.remove_handle(curl)
        handle = self._active_handles.pop(curl)
        origin = handle.options.origin
        if transfer_count := self._transfer_counts.pop(origin) - 1:
            self._transfer_counts[origin] = transfer_count
        self._idle_handles.append(handle)
        handle.finish_request(code, message)

    def _schedule_timer(self, delay_seconds: float) -> None:
        """Set the timer to `delay_seconds`, unless it fires earlier: an early wakeup is cheaper than a reset."""
        if (deadline := time.monotonic() + delay_seconds) < self._timer_deadline - 0.001:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(delay_seconds, self._on_timer)
            self._timer_deadline = deadline

    def _on_timer(self) -> None:
        self._timer = None
        self._timer_deadline = math.inf
        self._has_due_transfers = True
        self._schedule_processing()

    def _on_ready(self, fd: int, event: int) -> None:
        if fd in self._polled_fds:
            self._multi.socket_action(fd, event)
            self._schedule_processing()
        else:  # the peer closed an idle connection; libcurl detects that on reuse
            self._update_watchers(fd, pycurl.POLL_NONE)

    def _on_poll_change(self, poll_mode: int, fd: int, multi: object, data: object) -> None:
        if poll_mode != pycurl.POLL_REMOVE:
            self._polled_fds.add(fd)
            if self._watched_modes.get(fd) != poll_mode:
                self._update_watchers(fd, poll_mode)
        elif fd in self._connection_fds and self._watched_modes.get(fd) == pycurl.POLL_IN:
            self._polled_fds.discard(fd)  # the watcher stays for the connection's next request
        else:
            self._update_watchers(fd, pycurl.POLL_NONE)

    def _update_watchers(self, fd: int, poll_mode: int) -> None:
        """Watch `fd` for `poll_mode`. Add before removing, because the loop unregisters a socket with no watcher."""
        previous_mode = self._watched_modes.pop(fd, pycurl.POLL_NONE)
        if poll_mode:
            self._watched_modes[fd] = poll_mode
        else:
            self._polled_fds.discard(fd)
        added_modes = poll_mode & ~previous_mode
        removed_modes = previous_mode & ~poll_mode
        if added_modes & pycurl.POLL_IN:
            self._loop.add_reader(fd, self._on_ready, fd, pycurl.CSELECT_IN)
        if added_modes & pycurl.POLL_OUT:
            self._loop.add_writer(fd, self._on_ready, fd, pycurl.CSELECT_OUT)
        if removed_modes & pycurl.POLL_IN:
            self._loop.remove_reader(fd)
        if removed_modes & pycurl.POLL_OUT:
            self._loop.remove_writer(fd)

    def _on_open(self, fd: int, purpose: int) -> int:
        self._connection_fds.add(fd)
        self._update_fd_count(1)
        return 0

    def _on_close(self, fd: int) -> int:
        self._update_watchers(fd, pycurl.POLL_NONE)
        if fd in self._connection_fds:
            self._connection_fds.remove(fd)
            self._update_fd_count(-1)
        socket.close(fd)
        return 0
