"""Prints deliveries: as a table, during a bulk operation, or one with its attempts and retry decisions."""

import sys
from collections.abc import Iterator

from hookctl.cli import hints
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters, output
from hookctl.cli.display.output import Column
from hookctl.cli.display.progress import show_progress
from hookctl.core.formatting import format_count, format_milliseconds, format_span
lazy from hookctl.core.records import AttemptRecord, Delivery, DeliveryDetail

COLUMNS: list[Column[Delivery]] = [
    Column("id", lambda delivery: delivery.id),
    Column("status", lambda delivery: formatters.format_status(delivery.status)),
    Column(
        "endpoint",
        lambda delivery: delivery.endpoint,
        lambda delivery: delivery.endpoint_name or f"…{delivery.endpoint[-8:]}",
        min_width=9,
    ),
    Column("tries", lambda delivery: str(delivery.attempt_count)),
    Column("result", lambda delivery: delivery.last_error or str(delivery.last_status_code or ""), min_width=7),
    Column(
        "when",
        lambda delivery: formatters.format_timestamp(delivery.last_attempt_at or delivery.created_at),
        lambda delivery: formatters.format_relative_time(delivery.last_attempt_at or delivery.created_at),
    ),
    Column("type", lambda delivery: delivery.type, min_width=0),
]
_MAX_TERMINAL_ROWS = 20


def print_delivery(delivery: DeliveryDetail) -> None:
    name = f" ({delivery.account}/{delivery.endpoint_name})" if delivery.endpoint_name else ""
    output.print_fields(
        [
            ("Delivery", delivery.id),
            ("Status", formatters.format_status(delivery.status)),
            ("Event", f"{delivery.event} ({delivery.type})"),
            ("Endpoint", delivery.endpoint + name),
            ("Replay of", delivery.replay_of),
            ("Created", formatters.format_time_with_age(delivery.created_at)),
        ]
    )
    for attempt_number, attempt in enumerate(delivery.attempts, 1):
        output.print_line()
        print_attempt(f"Attempt {attempt_number}", attempt)
        if decision := _explain_retry_decision(attempt, delivery):
            output.print_line(("  Then   ", "dim"), decision)
    output.print_line()
    if delivery.worker_lost_at:
        lost_message = (
            f"A worker was lost at about {formatters.format_timestamp(delivery.worker_lost_at)}, while this was due."
        )
        output.print_wrapped(
            f"{lost_message} A request may have been sent unrecorded, so the receiver may have a duplicate."
        )
    output.print_line(_describe_status(delivery))


def print_attempt(title: str, attempt: AttemptRecord) -> None:
    result = (attempt.error, "red") if attempt.error else (str(attempt.status_code), "green")
    output.print_line((title, "bold"), f"  {formatters.format_timestamp(attempt.at)}  ", result)
    phases = {"DNS": attempt.dns_ms, "connect": attempt.connect_ms, "TLS": attempt.tls_ms, "wait": attempt.wait_ms}
    parts = [f"{phase} {format_milliseconds(ms)}" for phase, ms in phases.items() if ms is not None]
    if attempt.wait_ms is not None and attempt.dns_ms is None:
        parts.insert(0, "connection reused")
    output.print_line(
        ("  Took   ", "dim"),
        format_milliseconds(attempt.duration_ms),
        f": {', '.join(parts)}" if parts else "",
    )
    if hint := hints.get_failure_hint(attempt.error_kind, attempt.refused_address):
        output.print_line(("  Hint   ", "dim"), hint)
    if attempt.response:
        output.print_line(("  Reply  ", "dim"), attempt.response.strip())


def _explain_retry_decision(attempt: AttemptRecord, delivery: DeliveryDetail) -> str | None:
    status_code = attempt.status_code
    if not attempt.error:
        return None
    if attempt.retry_at:
        backoff = format_span(max((attempt.retry_at - attempt.at).total_seconds() - attempt.duration_ms / 1000, 0))
        cause = "the receiver is rate limiting" if status_code == 429 else "the failure may be temporary"
        return f"{cause}, so a retry was scheduled after a backoff of {backoff}"
    if status_code == 410:
        return "410 asks for no more webhooks: it is not retried, and disables the endpoint"
    if status_code and 300 <= status_code < 400:
        return f"{attempt.error}: redirects are not followed; register the final URL"
    if status_code in (401, 403):
        return "an authentication failure is not retried; check the receiver's secret and the endpoint's headers"
    if status_code and 400 <= status_code < 500 and status_code != 429:
        return "a 4xx status is a client error, so it is not retried"
    if attempt.refused_address:
        return "nothing was sent, and it is not retried"
    return "no retry was left" if delivery.status == "abandoned" else None


def _describe_status(delivery: DeliveryDetail) -> str:
    replay_hint = f"To send it again: hookctl deliveries replay {delivery.id}"
    return {
        "pending": f"The next attempt is due at {formatters.format_time_with_age(delivery.next_attempt_at)}.",
        "held": f"Held while its endpoint is disabled. See: hookctl endpoints show {delivery.endpoint}",
        "delivered": f"Delivered, after {format_count(delivery.attempt_count, 'attempt')}.",
        "failed": f"Failed. {replay_hint}",
        "abandoned": f"Abandoned: its retry schedule is exhausted. {replay_hint}",
        "cancelled": "Cancelled, by an operator or because its endpoint was deleted.",
    }[delivery.status]


def print_batches(
    context: CommandContext,
    batches: Iterator[list[Delivery]],
    progress_label: str,
    columns: list[Column[Delivery]] = COLUMNS,
) -> int:
    count = 0

    def iterate_deliveries() -> Iterator[Delivery]:
        nonlocal count
        with show_progress() as progress:
            for batch in batches:
                progress(progress_label, count := count + len(batch), None)
                yield from batch

    deliveries = iterate_deliveries()
    try:
        if context.json or not sys.stdout.isatty():
            context.print_table(deliveries, columns)
        else:
            context.print_table(
                [delivery for index, delivery in enumerate(deliveries) if index < _MAX_TERMINAL_ROWS], columns
            )
    except BrokenPipeError:  # finish the operation even if the reader closed the pipe
        for _ in deliveries:
            pass
        raise
    return count
