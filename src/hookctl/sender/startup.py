"""Builds a delivery worker from its parts: the scheduler, the store and the network."""

import random
import threading
import time
from contextlib import closing
from functools import partial

lazy import httpx

from hookctl.core.deliveries.log_events import WorkerEventHandler
from hookctl.core.deliveries.outcome import Random
from hookctl.net.curl.pools import CurlPoolManager
from hookctl.net.file_limit import raise_file_limit
from hookctl.sender.config import WorkerConfig, WorkerMode
from hookctl.sender.destination import Destination, NetworkContext
from hookctl.sender.scheduling.quotas import WorkerBudget
from hookctl.sender.scheduling.scheduler import Scheduler
from hookctl.sender.worker import DeliveryWorker
from hookctl.sender.worker_store import WorkerStore
from hookctl.store.db.database import Database
lazy from hookctl.sender.tracing.spans import SpanRecorder

_BUSY_CPU_FRACTION = 0.4  # of the event loop thread
_CPU_SAMPLE_SECONDS = 0.25


async def run_worker(
    db: Database,
    mode: WorkerMode,
    config: WorkerConfig,
    *,
    stop: threading.Event,
    report: WorkerEventHandler,
    sibling_count: int = 1,
    random: Random = random.random,
    proxy: str | None = None,
    transport: httpx.AsyncBaseTransport | None = None,
    span_recorder: SpanRecorder | None = None,
) -> None:
    """Deliver from `db` until the work of `mode` is done or `stop` is set. `sibling_count` workers start together."""
    budget = WorkerBudget(raise_file_limit())
    network = NetworkContext(db.get_time, proxy, transport, CurlPoolManager(budget.max_idle_connections))
    scheduler = Scheduler(budget, config, time.monotonic, _CpuMonitor().is_busy, is_once=mode == "once")
    store = WorkerStore(
        db,
        mode,
        config,
        stop=stop,
        report=report,
        sibling_count=sibling_count,
        random=random,
        is_traced=span_recorder is not None,
    )
    create_destination = partial(Destination, network=network)
    with closing(network.pools):
        await DeliveryWorker(scheduler, store, create_destination, config, time.monotonic, stop, span_recorder).run()


class _CpuMonitor:
    def __init__(self) -> None:
        self._sampled_at = time.monotonic()
        self._cpu_seconds = time.thread_time()
        self._is_busy = False

    def is_busy(self) -> bool:
        """Return whether the calling thread was saturated during the last sample."""
        if (elapsed_seconds := time.monotonic() - self._sampled_at) >= _CPU_SAMPLE_SECONDS:
            self._is_busy = time.thread_time() - self._cpu_seconds > elapsed_seconds * _BUSY_CPU_FRACTION
            self._sampled_at += elapsed_seconds
            self._cpu_seconds = time.thread_time()
        return self._is_busy
