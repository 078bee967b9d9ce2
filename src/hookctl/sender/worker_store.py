"""A worker's database operations. They run on a thread of their own, so no request waits for the database."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from hookctl.core.deliveries.log_events import WorkerEvent, WorkerEventHandler
from hookctl.core.deliveries.outcome import Attempt, Random
from hookctl.core.errors import StoreError
from hookctl.core.status import Limit
from hookctl.sender.config import WorkerConfig, WorkerMode
from hookctl.sender.membership import Membership
from hookctl.sender.scheduling.fetch_plan import FetchPlan
from hookctl.sender.scheduling.messages import PollRequest, PollResult, Snapshot
from hookctl.sender.scheduling.quotas import MAX_CLAIMS_PER_STEP, AdmissionController
from hookctl.store import alerts, endpoints, outboxes
from hookctl.store.db.database import Database
from hookctl.store.queue import challenges, leases, pending, prefetch, recording
from hookctl.store.queue.leases import QueueSnapshot
from hookctl.store.queue.network_outages import OutageTracker
from hookctl.store.queue.prefetch import NewDeliveries, PrefetchedDelivery


class WorkerStore:
    """Retains writes until they commit, so a failed step can be repeated.

    The event loop calls the public methods. Only the store thread runs the private ones, and writes the fields.
    """

    def __init__(
        self,
        db: Database,
        mode: WorkerMode,
        config: WorkerConfig,
        *,
        stop: threading.Event,
        report: WorkerEventHandler,
        sibling_count: int,
        random: Random,
        is_traced: bool,
    ) -> None:
        self.report_error: Exception | None = None  # the first error that `report` raised, as on a closed pipe
        # Use a short lock timeout, so that the worker checks `stop` while the database is locked.
        self._db = db.with_dedicated_connection(lock_timeout=db.config.short_lock_timeout_seconds)
        self._heartbeat_db = db.with_dedicated_connection(lock_timeout=db.config.short_lock_timeout_seconds)
        self._store_thread = ThreadPoolExecutor(1, "hookctl-store")
        self._heartbeat_thread = ThreadPoolExecutor(1, "hookctl-heartbeat")
        self._mode = mode
        self._config = config
        self._stop = stop
        self._event_handler = report
        self._random = random
        self._is_traced = is_traced
        self._membership = Membership(mode, sibling_count, config)
        self._new_delivery_reader = prefetch.NewDeliveryReader(self._db, self._membership.id, is_traced=is_traced)
        self._outages = OutageTracker()
        self._wakeup = threading.Event()
        self._unwritten_requests: list[PollRequest] = []
        self._recorded: list[Attempt] = []
        self._due_cutoff: float | None = None  # in the mode "once", only work due by this time is sent
        self._last_now = float("inf")  # makes the first step check for an earlier clock rollback
        self._periodic_tasks_at = 0.0

    async def run_poll(self, request: PollRequest) -> PollResult:
        """Commit the writes of `request`, take a snapshot if it asks for one, and read the new deliveries."""
        self._wakeup.clear()
        return await self._run_on_store_thread(partial(self._poll_store, request))

    async def fetch_deliveries(self, plan: FetchPlan) -> dict[str, list[PrefetchedDelivery]]:
        arguments = self._db, plan.requests, plan.due_cutoff, plan.select_deliveries
        return await self._run_on_store_thread(
            partial(prefetch.fetch_due_deliveries, *arguments, is_traced=self._is_traced)
        )

    async def wait_for_change(self, seconds: float, poll_interval: float | None) -> None:
        """Wait up to `seconds` for `end_wait`, or for another connection to change the store.

        `poll_interval` is None while the worker is idle.
        """
        deadline = time.monotonic() + seconds
        await self._run_on_store_thread(
            partial(self._wait_while_active, deadline, poll_interval)
            if poll_interval
            else partial(self._wait_while_idle, deadline)
        )

    def end_wait(self) -> None:
        self._wakeup.set()

    async def flush_alerts(self) -> bool:
        """Emit the alerts that rate limiting has delayed, and return whether there were any."""
        log_events = await self._run_on_store_thread(
            partial(alerts.emit_overdue_alerts, self._db, self._due_cutoff, flush=True)
        )
        self.report_events(log_events)
        return bool(log_events)

    async def send_heartbeat(self, limits: list[Limit]) -> None:
        """Send a heartbeat on another thread and connection, so that only a stall, not a long step, causes eviction."""
        if log_events := await asyncio.get_running_loop().run_in_executor(
            self._heartbeat_thread, self._membership.send_heartbeat, self._heartbeat_db, limits
        ):
            self.end_wait()
            self.report_events(log_events)

    def report_events(self, events: Sequence[WorkerEvent]) -> None:
        """Report `events` on the store thread, because the handler may block."""
        if events:
            self._store_thread.submit(self._report_events, events)

    async def close(self, *, is_recorded: bool) -> None:
        """Unregister the worker if `is_recorded`. Otherwise a peer evicts it, and marks the affected deliveries."""
        # Wait for the last heartbeat, which could otherwise register the worker again after it has left.
        await self._run_on_store_thread(self._heartbeat_thread.shutdown)
        if is_recorded:
            with suppress(StoreError):  # the leases then expire instead
                await self._run_on_store_thread(partial(leases.evict_worker, self._db, self._membership.id))
        self._store_thread.shutdown()
        self._db.close()
        self._heartbeat_db.close()

    def _run_on_store_thread[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._store_thread, function)

    def _poll_store(self, request: PollRequest) -> PollResult:
        self._unwritten_requests.append(request)
        while self._unwritten_requests:
            self._commit_writes(self._unwritten_requests[0])
            del self._unwritten_requests[0]
        self._db.poll_changes()  # the reads below see every change up to here
        if not request.is_stopping:
            self._run_periodic_tasks()
        snapshot = self._take_snapshot(request, request.admission) if request.admission else None
        accepts_new_work = self._mode != "once" and not request.is_stopping
        new_deliveries = self._new_delivery_reader.read_deliveries() if accepts_new_work else NewDeliveries()
        # Read the clock last, so that a fetch finds every new delivery that the reads above counted.
        due_cutoff = self._due_cutoff or self._db.get_time()
        result = PollResult(due_cutoff, self._recorded, snapshot, new_deliveries)
        self._recorded = []
        return result

    def _commit_writes(self, request: PollRequest) -> None:
        if attempts := request.attempts:
            log_events = recording.record_attempts(
                self._db, self._membership.id, attempts, self._random, self._outages, alerts_due_at=self._due_cutoff
            )
            self._recorded += attempts
            request.attempts = []
            self._report_events([*attempts, *log_events])
        while request.challenge_results:
            log_event = challenges.record_challenge(self._db, *request.challenge_results[0])
            del request.challenge_results[0]
            self._report_events([log_event])
        if request.released_ids:
            leases.release_leases(self._db, self._membership.id, request.released_ids)

    def _take_snapshot(self, request: PollRequest, admission: AdmissionController) -> Snapshot:
        """Read what is due and claim this worker's share of it."""
        db = self._db
        membership = self._membership
        membership.set_accepting(admission.queue_quota.free > 0 and not request.is_stopping)
        taken_at = time.monotonic()
        due_work = leases.get_queue_snapshot(db, membership.id, self._due_cutoff)
        snapshot = Snapshot(taken_at=taken_at, leased=due_work.leased)
        if not request.is_stopping:
            self._claim_leases(due_work, admission)
            if stale_ids := [due.id for due in due_work.leased if due.revision != request.revisions.get(due.id)]:
                snapshot.endpoints = endpoints.load_endpoints(db, stale_ids)
            if due_work.has_due_challenge and (
                selected_ids := admission.select_candidates(challenges.list_candidates(db, due_work.due_cutoff), 0)
            ):
                snapshot.challenge_endpoints = challenges.claim_challenges(db, selected_ids)
        snapshot.unleased_count = due_work.healthy.get(None, 0)
        snapshot.excess_count = due_work.healthy.get(membership.id, 0) - membership.get_fair_share(due_work)
        next_due_at = due_work.due_cutoff if due_work.healthy or due_work.failing else leases.get_next_due_time(db)
        snapshot.next_due_seconds = None if next_due_at is None else next_due_at - db.get_time()
        snapshot.is_done = membership.can_leave(due_work) if self._mode == "once" else next_due_at is None
        snapshot.is_done &= self._mode != "watch"
        return snapshot

    def _claim_leases(self, due_work: QueueSnapshot, admission: AdmissionController) -> None:
        healthy_count = self._membership.get_claimable_count(due_work)
        if healthy_count <= 0 and None not in due_work.failing:
            return
        candidates = leases.list_candidates(self._db, due_work.due_cutoff, MAX_CLAIMS_PER_STEP)
        if selected_ids := admission.select_candidates(candidates, healthy_count):
            worker_id = self._membership.id
            due_work.add_leased(worker_id, leases.claim_leases(self._db, worker_id, due_work.due_cutoff, selected_ids))

    def _run_periodic_tasks(self) -> None:
        db = self._db
        is_periodic_run_due = time.monotonic() > self._periodic_tasks_at
        if db.get_time() < self._last_now - 1 or (is_periodic_run_due and pending.is_ahead_of_clock(db)):
            pending.adjust_for_clock_rollback(db)
            self._due_cutoff = db.get_time() if self._mode == "once" else None
        self._last_now = db.get_time()
        if is_periodic_run_due:
            self._periodic_tasks_at = time.monotonic() + self._config.periodic_task_interval_seconds
            log_events = alerts.emit_overdue_alerts(db, self._due_cutoff, flush=False)
            if log_events := log_events + outboxes.emit_relay_timeout_alerts(db, self._due_cutoff):
                self._report_events(log_events)

    def _wait_while_active(self, deadline: float, poll_interval: float) -> None:
        """Check the store at an interval, which also lets new deliveries accumulate into one read."""
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if self._wakeup.wait(min(remaining_seconds, poll_interval)) or self._db.poll_changes():
                return

    def _wait_while_idle(self, deadline: float) -> None:
        """Wait with nothing in flight: detect store changes with lower latency, and `end_wait` with higher."""
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if self._wakeup.is_set() or self._stop.is_set():
                return
            if self._db.poll_changes(min(remaining_seconds, self._config.stop_poll_interval_seconds)):
                return

    def _report_events(self, events: Sequence[WorkerEvent]) -> None:
        try:
            self._event_handler(events)
        except Exception as error:
            self.report_error = self.report_error or error
