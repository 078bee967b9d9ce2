"""Run the delivery workers and the background services of `Hookctl.deliver`."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol
lazy from concurrent.futures import ThreadPoolExecutor

lazy import httpx

from hookctl.client.context import ClientContext
from hookctl.core.deliveries.log_events import HEARTBEAT_EVENT, LogEvent, WorkerEvent, WorkerEventHandler
from hookctl.core.deliveries.outcome import Attempt
from hookctl.core.errors import StoreUnavailable
from hookctl.store.db.database import Database
from hookctl.store.queue import backlog_jobs
lazy from hookctl.net import loop
lazy from hookctl.process.supervisor import ChildSpec, Supervisor
lazy from hookctl.sender.config import WorkerConfig, WorkerMode
lazy from hookctl.sender.startup import run_worker
lazy from hookctl.sender.tracing.switch import open_tracing
lazy from hookctl.sender.worker_process import WorkerProcessOptions, run_worker_process
lazy from hookctl.store.maintenance import pruning


def run_workers(
    context: ClientContext,
    mode: WorkerMode,
    config: WorkerConfig,
    worker_count: int,
    proxy: str | None,
    transport: httpx.AsyncBaseTransport | None,
    report: WorkerEventHandler,
    stop: threading.Event,
) -> None:
    """Run one worker in this thread, or several in supervised child processes."""
    db = context.db
    with open_tracing(report, config) as span_recorder:
        if worker_count > 1:
            options = WorkerProcessOptions(
                db.address,
                db.cipher.key,
                mode,
                proxy,
                worker_count,
                config,
                db.config,
                is_traced=span_recorder is not None,
            )
            specs = [ChildSpec(partial(run_worker_process, options))] * worker_count
            Supervisor("worker", stop, report, config.restart_delay_seconds).run_children(specs)
        else:
            worker = run_worker(
                db,
                mode,
                config,
                stop=stop,
                report=report,
                random=context.random,
                proxy=proxy,
                transport=transport,
                span_recorder=span_recorder,
            )
            loop.run(worker)


class AttemptCounter:
    """Count attempts by status. Events arrive from several threads, and `handler` gets one batch at a time."""

    def __init__(self, handler: WorkerEventHandler | None, heartbeat: Callable[[], None]) -> None:
        self.status_counts: Counter[str] = Counter()
        self._handler = handler
        self._heartbeat = heartbeat
        self._lock = threading.Lock()

    def report_events(self, events: Sequence[WorkerEvent]) -> None:
        if events == [HEARTBEAT_EVENT]:
            self._heartbeat()
            return
        with self._lock:
            self.status_counts.update([event.status for event in events if isinstance(event, Attempt)])
            if self._handler:
                self._handler(events)


class BackgroundService(Protocol):
    """A task with steps before (`run_setup`), during (`run`, watch mode) and after (`run_teardown`) delivery."""

    def run_setup(self, stop: threading.Event) -> None: ...
    def run(self, done: threading.Event) -> None: ...
    def run_teardown(self) -> None: ...


@contextmanager
def run_background_services(services: list[BackgroundService], stop: threading.Event, *, watch: bool) -> Iterator[None]:
    """Run `services` around the block. If one fails, set `stop` and raise its error.

    Without `watch` they get no thread, and do their pending work in `run_setup` and `run_teardown`.
    """
    for service in services:
        service.run_setup(stop)
    done = threading.Event()
    with ThreadPoolExecutor(len(services), "hookctl-background") as executor:
        futures = [executor.submit(service.run, done) for service in services if watch]
        for future in futures:
            future.add_done_callback(lambda future: stop.set() if future.exception() else None)
        try:
            yield
        finally:
            done.set()
    for future in futures:
        future.result()
    for service in services:
        service.run_teardown()


class BacklogJobRunner:
    """Finish the backlog jobs that their callers left unfinished.

    `StoreUnavailable` is suppressed, because the workers report it and the jobs remain stored.
    """

    def __init__(self, db: Database, poll_interval_seconds: float, *, watch: bool) -> None:
        self._db = db
        self._poll_interval_seconds = poll_interval_seconds
        self._watch = watch
        self._stop = threading.Event()

    def run_setup(self, stop: threading.Event) -> None:
        """Finish the jobs now unless in watch mode, because rescheduling can make retries due."""
        self._stop = stop
        if not self._watch:
            with suppress(StoreUnavailable):
                self._run_jobs(backlog_jobs.list_unfinished(self._db), stop)

    def run(self, done: threading.Event) -> None:
        """Run only jobs that have stalled, because on SQLite two runners would starve other writers."""
        previous_jobs: dict[str, str] = {}
        while not done.wait(self._poll_interval_seconds):
            with suppress(StoreUnavailable):
                jobs = backlog_jobs.list_unfinished(self._db)
                self._run_jobs([endpoint_id for endpoint_id, _ in jobs.items() & previous_jobs.items()], done)
                previous_jobs = jobs

    def run_teardown(self) -> None:
        """Do nothing, because the next worker resumes any unfinished job."""

    def _run_jobs(self, endpoint_ids: Iterable[str], done: threading.Event) -> None:
        for endpoint_id in endpoint_ids:
            # Use a short lock timeout, so that a locked store does not delay shutdown.
            db = self._db.with_lock_timeout(self._db.config.short_lock_timeout_seconds)
            for _ in backlog_jobs.run_batches(db, endpoint_id):
                if done.is_set() or self._stop.is_set():
                    return


class Pruner:
    """Periodically delete history that is older than `max_age_seconds`, for `deliver(keep=…)`."""

    def __init__(self, db: Database, max_age_seconds: float, report: WorkerEventHandler) -> None:
        self._db = db.with_lock_timeout(db.config.short_lock_timeout_seconds)
        self._max_age_seconds = max_age_seconds
        self._report = report
        self._stop = threading.Event()

    def run_setup(self, stop: threading.Event) -> None:
        self._stop = stop

    def run(self, done: threading.Event) -> None:
        self._prune_history()
        while not done.wait(min(max(self._max_age_seconds / 4, 0.5), 300)):
            self._prune_history()

    def run_teardown(self) -> None:
        self._prune_history()

    def _prune_history(self) -> None:
        counts: Counter[str] = Counter()
        cutoff = self._db.get_time() - self._max_age_seconds
        batches = pruning.prune_history(self._db, cutoff, include_dead=False, dry_run=False)
        with suppress(StoreUnavailable):  # the workers report it, and the next pass prunes the remainder
            while not self._stop.is_set() and (batch := next(batches, None)) is not None:
                counts += batch
        if details := {kind: counts[kind] for kind in ("events", "deliveries", "inbox", "endpoints") if counts[kind]}:
            message = "Pruned " + ", ".join(f"{kind}: {count:,}" for kind, count in details.items())
            self._report([LogEvent("store.pruned", message, details)])
