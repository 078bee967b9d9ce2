"""The worker loop. It does the I/O that the scheduler asks for, and passes the results back.

A delivery is read by `_run_step`, sent by `_dispatch_ready` and finished by `_finish_request`. A later step records it.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import asdict

from hookctl.core.deliveries.log_events import HEARTBEAT_EVENT, LogEvent
from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.core.errors import StoreError, StoreUnavailable
from hookctl.core.times import Clock
from hookctl.net.http_client import AttemptCallback
from hookctl.net.transport import HttpResponse, OutOfResourcesError
from hookctl.sender.config import WorkerConfig
from hookctl.sender.destination import Destination
from hookctl.sender.scheduling.endpoint_queue import EndpointQueue
from hookctl.sender.scheduling.messages import PollRequest
from hookctl.sender.scheduling.scheduler import Scheduler
from hookctl.sender.worker_store import WorkerStore
from hookctl.store.db.lock_retry import StoreOutageReporter
from hookctl.store.queue.prefetch import PrefetchedDelivery
lazy from hookctl.sender.tracing.spans import SpanRecorder

_MIN_METERED_RENDER_BYTES = 16 * 1024  # rendering less costs about as much as sending any request
_TIMER_RESOLUTION_SECONDS = 0.001  # the event loop's timers may fire this early


class DeliveryWorker:
    """Only the event loop reads and writes it. `startup.py` builds its parts."""

    def __init__(
        self,
        scheduler: Scheduler,
        store: WorkerStore,
        create_destination: Callable[[StoredEndpoint], Destination],
        config: WorkerConfig,
        clock: Clock,
        stop: threading.Event,
        span_recorder: SpanRecorder | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._scheduler = scheduler
        self._store = store
        self._create_destination = create_destination
        self._config = config
        self._clock = clock
        self._stop = stop
        self._span_recorder = span_recorder
        self._destinations: dict[str, Destination] = {}
        self._tasks = asyncio.TaskGroup()
        self._outage_reporter = StoreOutageReporter(store.report_events, clock)
        self._is_dispatch_scheduled = False
        self._dispatch_timer: asyncio.TimerHandle | None = None
        self._wait_ends_at = -math.inf  # in the future only while the loop waits for the store to change
        self._stepped_at = clock()
        self._limits_reported_at = -math.inf
        self._shutdown_deadline = math.inf
        self._failure: BaseException | None = None  # raised after the attempts in flight are recorded
        self._crash: BaseException | None = None  # raised at once

    async def run(self) -> None:
        """Run until the mode's work is done or `stop` is set. Attempts in flight are always finished and recorded."""
        self._loop.set_exception_handler(self._handle_callback_error)
        loop_task = asyncio.ensure_future(self._run_loop())
        try:
            await asyncio.shield(loop_task)
        except asyncio.CancelledError as interrupt:  # Ctrl-C in a Python program
            self._failure = interrupt
            await loop_task
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if failure := self._get_failure():
            raise failure

    async def _run_loop(self) -> None:
        try:
            async with self._tasks:
                await self._send_heartbeat()
                heartbeat_task = self._tasks.create_task(self._run_heartbeats())
                while await self._try_step():
                    self._stepped_at = self._clock()
                heartbeat_task.cancel()
        finally:
            self._scheduler.suspend_dispatch()
            await self._store.close(is_recorded=self._scheduler.is_idle)

    # Steps

    async def _run_step(self) -> bool:
        """Record finished attempts and read due deliveries, and then wait for more. Return whether to continue."""
        scheduler = self._scheduler
        request = self._begin_step()
        result = await self._store.run_poll(request)
        plan = scheduler.apply_poll(request, result)
        self._schedule_dispatch()
        for endpoint in result.snapshot.challenge_endpoints if result.snapshot else ():
            self._tasks.create_task(self._run_challenge(endpoint))
        if plan:
            scheduler.apply_fetch(plan, await self._store.fetch_deliveries(plan))
            self._schedule_dispatch()
        self._outage_reporter.record_recovery()
        is_done = request.is_stopping or (result.snapshot and result.snapshot.is_done)
        if is_done and scheduler.is_idle and not scheduler.has_challenges:
            return not self._get_failure() and await self._store.flush_alerts() and not request.is_stopping
        await self._wait_for_work()
        return True

    def _begin_step(self) -> PollRequest:
        request = self._scheduler.begin_step(is_stopping=self._is_stopping)
        for endpoint_id in request.released_ids:
            self._destinations.pop(endpoint_id, None)
        return request

    async def _wait_for_work(self) -> None:
        self._wait_ends_at = self._scheduler.next_step_at
        try:
            if (seconds := self._wait_ends_at - self._clock()) > 0:
                poll_interval = self._scheduler.get_poll_interval()
                if self._is_stopping:  # an idle wait would end at once
                    poll_interval = self._config.change_poll_interval_seconds
                await self._store.wait_for_change(seconds, poll_interval)
        finally:
            self._wait_ends_at = -math.inf

    def _shorten_wait(self) -> None:
        """End the current wait in time, if the scheduler now needs an earlier step."""
        if (step_at := self._scheduler.next_step_at) < self._wait_ends_at:
            self._wait_ends_at = step_at
            seconds = step_at - self._clock()
            self._loop.call_later(seconds + _TIMER_RESOLUTION_SECONDS if seconds > 0 else 0, self._store.end_wait)

    # Requests

    def _schedule_dispatch(self) -> None:
        if not self._is_dispatch_scheduled:
            self._is_dispatch_scheduled = True
            self._loop.call_soon(self._dispatch_ready)

    def _dispatch_ready(self) -> None:
        self._is_dispatch_scheduled = False
        for queue, delivery in self._scheduler.take_ready():
            self._start_request(queue, delivery)
        self._shorten_wait()
        if self._dispatch_timer:
            self._dispatch_timer.cancel()
            self._dispatch_timer = None
        if (seconds := self._scheduler.get_dispatch_delay()) == 0:
            self._schedule_dispatch()
        elif seconds < math.inf:
            seconds = max(seconds, _TIMER_RESOLUTION_SECONDS)
            self._dispatch_timer = self._loop.call_later(seconds, self._schedule_dispatch)

    def _start_request(self, queue: EndpointQueue, delivery: PrefetchedDelivery) -> None:
        destination = self._destinations.get(queue.id)
        if destination is None or destination.endpoint is not queue.endpoint:
            destination = self._destinations[queue.id] = self._create_destination(queue.endpoint)
        callback: AttemptCallback = partial(self._finish_request, queue, delivery, queue.endpoint.revision)
        if self._span_recorder:
            callback = self._span_recorder.wrap_callback(callback, destination, delivery)
        cpu_start = time.thread_time() if delivery.render_size > _MIN_METERED_RENDER_BYTES else None
        destination.send(delivery.delivery, delivery.type, delivery.body, callback)
        if cpu_start is not None:
            self._scheduler.charge_cpu_time(delivery, queue.account, time.thread_time() - cpu_start)

    def _finish_request(
        self,
        queue: EndpointQueue,
        delivery: PrefetchedDelivery,
        revision: int,
        outcome: Outcome | None,
        response: HttpResponse | None,
    ) -> None:
        self._scheduler.finish_request(queue, delivery, revision, outcome)
        self._schedule_dispatch()

    async def _run_challenge(self, endpoint: StoredEndpoint) -> None:
        result = None
        with suppress(OutOfResourcesError):  # the next challenge is already scheduled
            result = endpoint, await self._create_destination(endpoint).send_challenge()
        self._scheduler.finish_challenge(endpoint, result)
        self._shorten_wait()

    # Heartbeats

    async def _run_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._config.heartbeat_interval_seconds)
            if self._clock() - self._stepped_at < self._config.stall_timeout_seconds:
                self._store.report_events([HEARTBEAT_EVENT])
                await self._send_heartbeat()

    async def _send_heartbeat(self) -> None:
        limits = self._scheduler.list_limits()
        if limits and self._clock() > self._limits_reported_at + self._config.limit_report_interval_seconds:
            self._limits_reported_at = self._clock()
            self._store.report_events([LogEvent("worker.limited", str(limit), asdict(limit)) for limit in limits])
        try:
            await self._store.send_heartbeat(limits)
        except StoreUnavailable:  # the steps get the same error, and report it
            pass
        except StoreError as error:  # such as a moved store, which read-only idle steps do not detect
            self._failure = self._failure or error

    # Errors and shutdown

    @property
    def _is_stopping(self) -> bool:
        return self._stop.is_set() or self._get_failure() is not None

    def _get_failure(self) -> BaseException | None:
        return self._failure or self._store.report_error

    async def _try_step(self) -> bool:
        """Run one step, handle its errors, and return whether to continue."""
        if self._crash:
            raise self._crash
        try:
            return await self._run_step()
        except StoreUnavailable as error:  # retry the write, not the POST
            self._outage_reporter.record_error(error)
            self._scheduler.suspend_dispatch()
            await asyncio.sleep(self._config.store_retry_delay_seconds)
            return not self._is_stopping or self._should_wait_for_store(error)
        except Exception as error:  # such as a wrong key
            if self._failure:
                raise
            self._failure = error
            return True

    def _should_wait_for_store(self, error: StoreUnavailable) -> bool:
        """Return whether a stopping worker has results to record, and time left to wait for the store."""
        self._scheduler.retire_all()
        if self._scheduler.is_idle:
            return False
        self._shutdown_deadline = min(self._shutdown_deadline, self._clock() + self._config.shutdown_timeout_seconds)
        if self._clock() <= self._shutdown_deadline:
            return True
        cause = f"stopped with results that could not be recorded: {error.cause}"
        self._failure = self._get_failure() or StoreUnavailable(cause, "the next worker sends those again")
        return False

    def _handle_callback_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Abort without draining when a callback raises, because the callback may have lost track of a request."""
        if "exception" in context and "future" not in context:
            self._crash = self._crash or context["exception"]
            self._store.end_wait()
        else:  # such as a task of the application behind a custom transport
            loop.default_exception_handler(context)
