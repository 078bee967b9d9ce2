"""A delivery worker in a child process of `--workers N`."""

import threading
from contextlib import nullcontext

import msgspec

from hookctl.core.deliveries.log_events import WorkerEventHandler
from hookctl.net import loop
from hookctl.sender.config import WorkerConfig, WorkerMode
from hookctl.sender.startup import run_worker
from hookctl.sender.tracing.switch import open_tracing
from hookctl.store.db.config import StoreConfig
from hookctl.store.db.database import Database


class WorkerProcessOptions(msgspec.Struct):
    address: str
    key: str
    mode: WorkerMode
    proxy: str | None
    worker_count: int
    config: WorkerConfig
    store_config: StoreConfig
    is_traced: bool = False


def run_worker_process(options: WorkerProcessOptions, report: WorkerEventHandler, stop: threading.Event) -> None:
    db = Database(options.address, key=options.key, config=options.store_config)
    with (
        loop.tune_garbage_collector(),
        open_tracing(report, options.config) if options.is_traced else nullcontext() as span_recorder,
    ):
        worker = run_worker(
            db,
            options.mode,
            options.config,
            stop=stop,
            report=report,
            sibling_count=options.worker_count,
            proxy=options.proxy,
            span_recorder=span_recorder,
        )
        loop.run(worker)
