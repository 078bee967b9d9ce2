"""Runs the real worker loop and scheduler in virtual time, with an in-memory store and endpoints of fixed latency."""

import asyncio
import copy
import itertools
import selectors
import threading
import weakref
from collections import Counter, defaultdict, deque
from contextlib import suppress

from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.endpoints.endpoint import Credentials, StoredEndpoint
from hookctl.core.endpoints.settings import Settings
from hookctl.sender.config import WorkerConfig
from hookctl.sender.scheduling.messages import PollResult, Snapshot
from hookctl.sender.scheduling.quotas import WorkerBudget
from hookctl.sender.scheduling.scheduler import Scheduler
from hookctl.sender.worker import DeliveryWorker
from hookctl.store.queue.leases import DueEndpoint
from hookctl.store.queue.prefetch import NewDeliveries, PrefetchedDelivery

NO_SOCKET = "no socket"  # a status, for a request that cannot be sent
_MAX_NEW_BODY_BYTES = 8192


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Advances its clock to the next timer, instead of waiting for it."""

    def __init__(self):
        self.now = 1000.0
        self._step_times = deque(maxlen=100)
        selector = selectors.SelectSelector()
        selector.select = self._advance_time
        super().__init__(selector)

    def time(self):
        return self.now

    def check_progress(self):
        """Fail instead of hanging if the worker spins without waiting."""
        self._step_times.append(self.now)
        assert self.now - self._step_times[0] > 1e-3 or len(self._step_times) < self._step_times.maxlen

    def _advance_time(self, timeout):
        self.now += max(timeout, 1e-11)  # a timer may fire early by a rounding error, so time never stands still
        return []


class MemoryStore:
    """Has the interface of `WorkerStore`."""

    def __init__(self, loop):
        self.endpoints = {}
        self.waiting = defaultdict(dict)
        self.retry_seconds = None  # the delay before a failed delivery is due again; None drops it
        self.retries = defaultdict(dict)  # as `waiting`, but not yet due
        self.leased = set()
        self.recorded = []
        self.challenged = []  # endpoints whose challenge is due
        self.challenge_results = []
        self.events = []
        self.heartbeats = []
        self.report_error = None
        self.error = None  # raised by every poll
        self.fetch_error = None  # raised by every fetch
        self.is_responding = True
        self.fetch_seconds = 0
        self.is_draining = False
        self.reports_new_deliveries = True
        self.was_unregistered = False
        self.has_delayed_alerts = False
        self.poll_count = self.failed_poll_count = self.snapshot_count = self.rows_read = 0
        self._loop = loop
        self._new_deliveries = []
        self._unwritten_requests = []
        self._wakeup = asyncio.Event()
        self._has_changed = False
        self._change_timers = []
        self._poll_interval = None
        self._polled_at = 0

    def add_delivery(self, delivery):
        self.waiting[delivery.endpoint][delivery.delivery] = delivery
        self._new_deliveries.append(delivery)
        if not self._has_changed:
            self.notify_change()

    def notify_change(self):
        """End the wait at the first poll after a commit."""
        self._has_changed = True
        delay = self._polled_at + (self._poll_interval or 0) - self._loop.time()
        self._change_timers.append(self._loop.call_later(delay, self._wakeup.set))

    async def run_poll(self, request):
        self._unwritten_requests.append(request)
        self._loop.check_progress()
        while not self.is_responding:
            await asyncio.sleep(0.01)
        if self.error:
            self.failed_poll_count += 1
            raise self.error
        await asyncio.sleep(0)
        self._wakeup.clear()
        self._has_changed = False
        self._polled_at = self._loop.time()
        while self._change_timers:
            self._change_timers.pop().cancel()
        self.poll_count += 1
        recorded = [attempt for unwritten in self._unwritten_requests for attempt in self._commit_writes(unwritten)]
        self._unwritten_requests = []
        snapshot = request.admission and self._take_snapshot(request)
        return PollResult(self._loop.time(), recorded, snapshot, self._read_new_deliveries())

    async def fetch_deliveries(self, plan):
        await asyncio.sleep(self.fetch_seconds)
        if self.fetch_error:
            raise self.fetch_error
        deliveries = {}
        for request in plan.requests:
            excluded_ids = set(request.excluded_ids)
            rows = (row for row in self.waiting[request.endpoint].values() if row.delivery not in excluded_ids)
            fetched = list(map(copy.copy, itertools.islice(rows, request.row_limit)))
            self.rows_read += len(fetched)
            deliveries[request.endpoint] = plan.select_deliveries(request, fetched)
        return deliveries

    async def wait_for_change(self, seconds, poll_interval):
        self._poll_interval = poll_interval
        if self._has_changed:
            self.notify_change()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wakeup.wait(), seconds)

    def end_wait(self):
        self._wakeup.set()

    async def flush_alerts(self):
        had_alerts = self.has_delayed_alerts
        self.has_delayed_alerts = False
        return had_alerts

    async def send_heartbeat(self, limits):
        self.heartbeats.append(limits)

    def report_events(self, events):
        self.events += events

    async def close(self, *, is_recorded):
        self.was_unregistered = is_recorded

    def _commit_writes(self, request):
        for attempt in request.attempts:
            delivery = self.waiting[attempt.endpoint].pop(attempt.delivery, None)
            if delivery and self.retry_seconds and attempt.outcome.kind != "success":
                self.retries[delivery.endpoint][delivery.delivery] = delivery
                delivery.attempt_count += 1
                self._loop.call_later(self.retry_seconds, self._make_retry_due, delivery)
            health = self.endpoints[attempt.endpoint].health
            health.last_attempt_at = attempt.outcome.at
            health.failed_attempts = 0 if attempt.outcome.kind == "success" else health.failed_attempts + 1
        self.recorded += request.attempts
        self.challenge_results += request.challenge_results
        self.leased -= set(request.released_ids)
        return request.attempts

    def _make_retry_due(self, delivery):
        """Notify no worker, because no commit happens when a retry becomes due."""
        if self.retries[delivery.endpoint].pop(delivery.delivery, None):
            self.waiting[delivery.endpoint][delivery.delivery] = delivery

    def _take_snapshot(self, request):
        self.snapshot_count += 1
        due = [endpoint for endpoint in self.endpoints.values() if self._is_due(endpoint)]
        if not request.is_stopping:
            for endpoint_id in request.admission.select_candidates(self._list_candidates(due), len(due)):
                self.leased.add(endpoint_id)
                self.endpoints[endpoint_id].revision += 1
        leased = [endpoint for endpoint in due if endpoint.id in self.leased]
        challenged = self.challenged
        self.challenged = []
        return Snapshot(
            taken_at=self._loop.time(),
            leased=list(map(self._build_due, leased)),
            endpoints=[endpoint for endpoint in leased if request.revisions.get(endpoint.id) != endpoint.revision],
            challenge_endpoints=challenged,
            unleased_count=len(due) - len(leased),
            is_done=self.is_draining and not due,
        )

    def _read_new_deliveries(self):
        result = NewDeliveries()
        for delivery in self._new_deliveries if self.reports_new_deliveries else ():
            endpoint = self.endpoints[delivery.endpoint]
            if not self._is_due(endpoint) or delivery.delivery not in self.waiting[endpoint.id]:
                continue
            if endpoint.id not in self.leased or endpoint.health.failed_attempts or delivery.attempt_count:
                result.needs_snapshot = True
                continue
            _, deliveries = result.by_endpoint.setdefault(endpoint.id, (self._build_due(endpoint), []))
            if delivery.size <= _MAX_NEW_BODY_BYTES:
                deliveries.append(copy.copy(delivery))
                result.count += 1
        self._new_deliveries = []
        return result

    def _is_due(self, endpoint):
        return self.waiting[endpoint.id] and endpoint.state == "enabled"

    def _build_due(self, endpoint):
        waiting_count = len(self.waiting[endpoint.id]) + len(self.retries[endpoint.id])
        return DueEndpoint(endpoint.id, endpoint.revision, waiting_count, 0, endpoint.health.failed_attempts)

    def _list_candidates(self, due):
        round_numbers = Counter()
        ranked = []
        for endpoint in sorted(
            (endpoint for endpoint in due if endpoint.id not in self.leased),
            key=lambda endpoint: endpoint.health.last_attempt_at,
        ):
            round_numbers[kind := (endpoint.account, endpoint.health.failed_attempts > 0)] += 1
            ranked.append((round_numbers[kind], len(ranked), (endpoint.id, *kind)))
        return [candidate for *_, candidate in sorted(ranked)]


class FakeDestination:
    def __init__(self, simulation, endpoint):
        self.endpoint = endpoint
        self._simulation = simulation

    def send(self, webhook_id, event_type, body, callback):
        simulation = self._simulation
        name = self.endpoint.id
        latency, status = simulation.responses[name]
        kind = "success" if status == 200 else "transient"
        outcome = Outcome(kind, simulation.now, latency * 1000, status, is_gone=status == 410)

        def finish_request():
            del simulation.in_flight[webhook_id]
            simulation.in_flight_counts[name] -= 1
            callback(outcome, None)

        assert webhook_id not in simulation.in_flight
        if isinstance(status, Exception):
            raise status
        if status == NO_SOCKET:
            asyncio.get_running_loop().call_soon(callback, None, None)
            return
        simulation.in_flight[webhook_id] = simulation.sizes[webhook_id]
        simulation.in_flight_counts[name] += 1
        simulation.max_in_flight[name] = max(simulation.max_in_flight[name], simulation.in_flight_counts[name])
        simulation.start_times[name].append(round(simulation.now, 6))
        simulation.sent_ids.append(webhook_id)
        asyncio.get_running_loop().call_later(latency, finish_request)

    async def send_challenge(self):
        await asyncio.sleep(self._simulation.responses[self.endpoint.id][0])


class Simulation:
    """Use it as a context manager, which ends the worker."""

    def __init__(self, descriptor_count=16384):
        self.is_busy = False
        self.stop = threading.Event()
        self.responses = {}
        self.destinations = weakref.WeakSet()
        self.sizes = {}
        self.sent_ids = []
        self.in_flight = {}  # body size by delivery id
        self.in_flight_counts = Counter()
        self.max_in_flight = Counter()
        self.start_times = defaultdict(list)
        self._counter = itertools.count()
        self._loop = VirtualTimeLoop()
        self.store = MemoryStore(self._loop)
        self.endpoints = self.store.endpoints
        config = WorkerConfig(idle_lease_seconds=10)
        budget = WorkerBudget(descriptor_count)
        self.scheduler = Scheduler(budget, config, self._loop.time, lambda: self.is_busy, is_once=False)
        self.worker_task = self._loop.create_task(self._run_worker(config))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        tasks = asyncio.all_tasks(self._loop)
        for task in tasks:
            task.cancel()
        self._loop.run_until_complete(asyncio.wait([*tasks, self.worker_task]))
        self._loop.close()

    @property
    def now(self):
        return self._loop.time()

    def add_endpoint(self, name, delivery_count=0, *, account=None, latency=0.1, status=200, size=100, **settings):
        self.endpoints[name] = StoredEndpoint(
            id=name, account=account or name, settings=Settings(**settings), credentials=Credentials(name)
        )
        self.responses[name] = latency, status
        self.emit_deliveries(name, delivery_count, size)

    def emit_deliveries(self, name, count=1, size=100):
        for number in itertools.islice(self._counter, count):
            self.sizes[f"msg_{number}"] = size
            self.store.add_delivery(PrefetchedDelivery(name, f"msg_{number}", f"evt_{number}", "a.b", 0, size))

    def run(self, seconds):
        """Advance to just before `seconds` from now, or until the worker ends. Raise the worker's error, if any."""
        self._loop.run_until_complete(asyncio.wait([self.worker_task], timeout=seconds - 1e-7))
        if self.worker_task.done():
            self.worker_task.result()

    def advance_time(self, seconds):
        self._loop.run_until_complete(asyncio.sleep(seconds))

    def count_timers(self):
        return sum(not timer.cancelled() for timer in self._loop._scheduled)

    async def _run_worker(self, config):
        def create_destination(endpoint):
            self.destinations.add(destination := FakeDestination(self, endpoint))
            return destination

        await DeliveryWorker(self.scheduler, self.store, create_destination, config, self._loop.time, self.stop).run()
