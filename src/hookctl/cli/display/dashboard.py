"""Prints a store's status, once or as a live dashboard."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

lazy from rich.console import Group
lazy from rich.live import Live
lazy from rich.text import Text

from hookctl.cli import hints
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters, output
from hookctl.cli.display.output import Column, Field
from hookctl.core.errors import StoreUnavailable
from hookctl.core.formatting import format_count, format_milliseconds, format_percent, format_span
from hookctl.core.limits import MAX_LAG_SECONDS
lazy from hookctl.core.status import Outbox, Status, TroubledEndpoint

_BARS = "▁▂▃▄▅▆▇█"
_LABEL_WIDTH = 14
_MAX_SAMPLES = 500
_MAX_ENDPOINT_ROWS = 50

Rates = deque[tuple[float, float]]  # successful and failed attempts per second

ENDPOINT_COLUMNS: list[Column[TroubledEndpoint]] = [
    Column("endpoint", lambda endpoint: endpoint.label, min_width=30),
    Column(
        "state",
        lambda endpoint: (_describe_endpoint_state(endpoint), "red" if endpoint.status == "disabled" else "yellow"),
    ),
    Column("ok", lambda endpoint: format_percent(endpoint.success_rate) if endpoint.latency_ms else "-"),
    Column("latency", lambda endpoint: format_milliseconds(endpoint.latency_ms) if endpoint.latency_ms else "-"),
    Column("waiting", lambda endpoint: f"{endpoint.waiting:,}"),
    Column("last error", lambda endpoint: endpoint.last_error or "", min_width=10),
]


def build_status_fields(status: Status, max_lag: float) -> list[Field]:
    counts = status.deliveries
    endpoints = status.endpoints
    workers = status.workers
    age = "" if status.oldest_due_seconds is None else f"; the oldest due for {format_span(status.oldest_due_seconds)}"
    limits = [limit for worker in workers for limit in worker.limits]
    unhealthy_counts = {"failing": status.failing_endpoints, "paused": status.paused_endpoints}
    failing = ", ".join(f"{count:,} {state}" for state, count in unhealthy_counts.items() if count)
    dead = f"{status.dead_letters:,}, of which {status.recent_dead_letters:,} in the last day"
    finished = [f"{counts[kind]:,} {kind}" for kind in ("delivered", "failed", "abandoned", "cancelled")]
    return [
        ("Store", status.store),
        ("Workers", _describe_workers(status)),
        *(("Limited", (str(limit), "yellow")) for limit in dict.fromkeys(limits)),
        ("Backlog", f"{counts['pending']:,} pending, {counts['held']:,} held{age}"),
        ("Finished", ", ".join(finished)),
        ("Dead letters", (dead, "red") if status.dead_letters else "none"),
        (
            "Endpoints",
            f"{endpoints['enabled']:,} enabled{failing and f' ({failing})'}, {endpoints['disabled']:,} disabled",
        ),
        *(("Outbox", _describe_outbox(outbox, max_lag)) for outbox in status.outboxes),
    ]


def watch_status(context: CommandContext, max_lag: float, stop: threading.Event, *, service: bool) -> None:
    if context.json or not sys.stdout.isatty():
        for status, rates, store_error in _poll_status(context, stop):
            if store_error:
                output.print_message(store_error)
            elif context.json:
                output.print_json_lines([status])
            else:
                throughput = "{:,.0f} ok/s, {:,.0f} failed/s".format(*rates[-1]) if rates else "starting"
                backlog = f"{status.deliveries['pending']:,} pending, {status.dead_letters:,} dead"
                output.print_line(
                    formatters.format_clock_time(time.time()),
                    f"  {throughput}; {backlog}; {len(status.workers)} workers",
                )
        return

    console = output.create_console()
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for status, rates, store_error in _poll_status(context, stop):
            problems = [store_error] if store_error else hints.append_hints(status.problems(max_lag, service=service))
            live.update(Group(*render_frame(status, rates, problems, *console.size, max_lag)), refresh=True)


def render_frame(
    status: Status, rates: Rates, problems: list[str], width: int, height: int, max_lag: float = MAX_LAG_SECONDS
) -> list[Text]:
    clock = formatters.format_clock_time(time.time())
    lines = [
        output.build_text(
            ("hookctl  ", "bold"), _summarize_health(status, problems), "  ", clock, ("  Ctrl-C quits", "dim")
        )
    ]
    lines += [
        output.build_text(),
        *(
            output.build_text((label.ljust(_LABEL_WIDTH), "dim"), cell or "")
            for label, cell in build_status_fields(status, max_lag)
        ),
    ]
    lines.append(output.build_text())
    for index, (label, style) in enumerate((("Delivered/s", "green"), ("Failures/s", "red"))):
        series = [rate[index] for rate in rates][-max(width - _LABEL_WIDTH - 20, 1) :]
        now = f"{series[-1] if series else 0:>6,.0f} "
        peak = f" max {max(series, default=0):,.0f}"
        lines.append(
            output.build_text((label.ljust(_LABEL_WIDTH), "dim"), now, (render_sparkline(series), style), (peak, "dim"))
        )
    lines += (
        [output.build_text(), *(output.build_text((f"! {problem}", "red")) for problem in problems)] if problems else []
    )
    if endpoints := status.worst_endpoints[: max(height - len(lines) - 2, 0)]:
        lines += [output.build_text(), *output.format_table(endpoints, ENDPOINT_COLUMNS, width)]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines[:height]


def render_sparkline(series: Sequence[float]) -> str:
    """Return one bar per value. The lowest bar is reserved for zero, so that a single failure is visible."""
    peak = max(series, default=0)
    return "".join(_BARS[1 + round(value / peak * (len(_BARS) - 2)) if value else 0] for value in series)


def _poll_status(context: CommandContext, stop: threading.Event) -> Iterator[tuple[Status, Rates, str | None]]:
    """Yield (status, rates, store error) every second. Rates use the store's counters, so they cover all workers."""
    rates: Rates = deque(maxlen=_MAX_SAMPLES)
    previous_status = context.hooks.status(worst=_MAX_ENDPOINT_ROWS)
    previous_at = time.monotonic()
    yield previous_status, rates, None
    while not stop.wait(1):
        try:
            status = context.hooks.status(worst=_MAX_ENDPOINT_ROWS)
            now = time.monotonic()
        except StoreUnavailable as error:
            yield previous_status, rates, error.cause
            continue
        success_count, failure_count = (
            max(status.attempts[kind] - previous_status.attempts[kind], 0) for kind in ("succeeded", "failed")
        )
        rates.append((success_count / (now - previous_at), failure_count / (now - previous_at)))
        previous_status = status
        previous_at = now
        yield status, rates, None


def _summarize_health(status: Status, problems: list[str]) -> output.Styled:
    if problems:
        return "needs attention", "bold red"
    if status.failing_endpoints:
        return f"{format_count(status.failing_endpoints, 'endpoint')} failing", "yellow"
    return "all well", "green"


def _describe_workers(status: Status) -> output.Styled:
    workers = status.workers or [worker for worker in status.lost_workers if worker.state == "stalled"]
    if not workers:
        return "none", "red" if status.deliveries["pending"] else ""
    hosts = ", ".join(sorted({worker.host for worker in workers})[:3])
    state = workers[0].state
    return f"{len(workers)} {state}, on {hosts}", "" if state == "live" else "red"


def _describe_outbox(outbox: Outbox, max_lag: float) -> output.Styled:
    health = outbox.get_health(max_lag)
    details = [health.replace("_", " "), f"polled {formatters.format_relative_time(outbox.looked_at)}"]
    if outbox.oldest_pending_seconds is not None:
        details.append(f"a row pending for {format_span(outbox.oldest_pending_seconds)}")
    if outbox.failed_rows:
        details.append(format_count(outbox.failed_rows, "failed row"))
    return f"{outbox.table} in {outbox.source}: {', '.join(details)}", "" if health == "healthy" else "red"


def _describe_endpoint_state(endpoint: TroubledEndpoint) -> str:
    resumes = f", resumes {formatters.format_relative_time(endpoint.paused_until, 2)}" if endpoint.paused_until else ""
    return endpoint.state + resumes
