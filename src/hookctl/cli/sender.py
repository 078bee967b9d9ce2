"""Runs the sender with the options that `deliver` and `serve --deliver` share."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from hookctl.cli import options
from hookctl.cli.context import CommandContext
from hookctl.cli.options import declare_option
lazy from hookctl.cli.metrics import Metrics
lazy from hookctl.core.deliveries.log_events import LogEvent, WorkerEvent, WorkerEventHandler
lazy from hookctl.core.records import Summary


@dataclass
class SenderOptions:
    workers: Annotated[int, declare_option("N", "The number of worker processes.", min=1, max=256)] = 1
    timeout: Annotated[str | None, declare_option("DURATION", "Stop after this long.")] = None
    proxy: options.Proxy = None
    keep: Annotated[
        str | None, declare_option("AGE", "The retention period: prune finished history that is older than this.")
    ] = None
    metrics_port: Annotated[
        int | None, declare_option("PORT", "Serve Prometheus /metrics and /health on this port.", min=0, max=65535)
    ] = None
    metrics_host: Annotated[str, declare_option("HOST", "The address of the metrics server.")] = "127.0.0.1"
    outbox: Annotated[
        str | None,
        declare_option(
            "PATH|URL", "Also relay the outbox table in this application database.", envvar="HOOKCTL_OUTBOX"
        ),
    ] = None
    outbox_table: Annotated[str, declare_option("TABLE", "The outbox table.")] = "webhook_outbox"
    outbox_account: Annotated[str, declare_option("ACCOUNT", "The account for outbox rows that have none.")] = "default"


def run_sender(
    context: CommandContext,
    sender_options: SenderOptions,
    log: WorkerEventHandler,
    stop: threading.Event,
    *,
    drain: bool = False,
    watch: bool = False,
) -> Summary:
    deliver = partial(
        context.hooks.deliver,
        drain=drain,
        watch=watch,
        timeout=sender_options.timeout,
        workers=sender_options.workers,
        proxy=sender_options.proxy,
        keep=sender_options.keep,
        outbox=sender_options.outbox,
        outbox_table=sender_options.outbox_table,
        outbox_account=sender_options.outbox_account,
        stop=stop,
    )
    if sender_options.metrics_port is None:
        return deliver(report=log)

    def report_events(events: Sequence[WorkerEvent]) -> None:
        metrics.record_attempts(events)
        log(events)

    metrics = Metrics(context.hooks)
    with metrics.serve_http(sender_options.metrics_host, sender_options.metrics_port) as url:
        log([LogEvent("metrics.ready", f"Serving metrics on {url}", {"url": url})])
        return deliver(report=report_events, heartbeat=metrics.record_heartbeat)
