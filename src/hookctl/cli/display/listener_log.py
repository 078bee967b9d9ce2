"""The output of `listen`: a rate-limited log on a terminal, and otherwise one complete line per request."""

import sys
import time
from functools import partial

from hookctl.cli import hints
from hookctl.cli.display import formatters, output
from hookctl.cli.display.output import Column, print_message
from hookctl.cli.display.progress import ThrottledLog
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.inbox import RequestResult, encode_body_fields
from hookctl.core.times import as_datetime

_MAX_BODY_LINES = 30
_MAX_BUFFERED_BYTES = 256 * 1024
_INDENT = " " * 10
_FORWARD_LABELS = {
    "forward.processed": ("forwarded", "green"),
    "forward.retrying": ("retrying", "yellow"),
    "forward.failed": ("failed", "red"),
}
_COLUMNS: list[Column[RequestResult]] = [
    Column("at", lambda request: formatters.format_timestamp(as_datetime(request.at))),
    Column("verdict", lambda request: request.verdict),
    Column("webhook id", lambda request: request.webhook_id or ""),
    Column("status code", lambda request: str(request.status_code)),
    Column("path", lambda request: request.path),
    Column("reason", lambda request: _format_reason(request) or ""),
    Column("body", lambda request: request.message.body.decode(errors="backslashreplace")),
]


class ListenerLog:
    def __init__(self, *, json: bool, from_store: bool) -> None:
        self._json = json
        self._uses_store_secrets = from_store
        self._throttled_log = ThrottledLog("request") if sys.stdout.isatty() and not json else None
        self._buffered_requests: list[RequestResult] = []
        self._buffered_bytes = 0

    def report_event(self, event: RequestResult | LogEvent) -> None:
        if isinstance(event, LogEvent):
            self._print_log_event(event)
        elif self._throttled_log:
            self._throttled_log.add_item(event.verdict, partial(_print_request, event))
        else:
            self._buffered_requests.append(event)
            self._buffered_bytes += len(event.message.body)
            if self._buffered_bytes > _MAX_BUFFERED_BYTES:
                self.flush()

    def flush(self) -> None:
        requests = self._buffered_requests
        self._buffered_requests = []
        self._buffered_bytes = 0
        if requests and self._json:
            output.print_json_lines(map(_build_json_entry, requests))
        elif requests:
            output.print_table(requests, _COLUMNS)
            sys.stdout.flush()

    def close(self) -> None:
        if self._throttled_log:
            self._throttled_log.close()

    def _print_log_event(self, event: LogEvent) -> None:
        if self._throttled_log and event.name in _FORWARD_LABELS:
            self._throttled_log.add_item(_FORWARD_LABELS[event.name][0], partial(_print_forward_result, event))
            return
        print_message(hints.join_clauses(event.message, _get_event_hint(event)))
        if event.name == "listen.ready" and self._uses_store_secrets:
            if paths := event.details["paths"]:
                print_message(f"Using the store's secrets for {', '.join(paths[:5])}{', …' * (len(paths) > 5)}")
            else:
                print_message("No endpoint points here yet. Give --secret, or in another terminal run:")
                print_message(f"  hookctl endpoints create {event.details['url']}/hooks")


def _format_reason(request: RequestResult) -> str | None:
    return hints.join_clauses(request.reason, hints.get_error_hint(request.error)) if request.error else request.reason


def _get_event_hint(event: LogEvent) -> str:
    return hints.join_clauses(
        hints.get_failure_hint(event.details.get("error_kind")), hints.get_code_hint(event.name, event.details)
    )


def _build_json_entry(request: RequestResult) -> dict[str, object]:
    return {
        "verdict": request.verdict,
        "webhook_id": request.webhook_id,
        "status_code": request.status_code,
        "reason": _format_reason(request),
        "path": request.path,
        "at": as_datetime(request.at),
        **encode_body_fields(request.message.body),
    }


def _print_request(request: RequestResult) -> None:
    line = f"  {(request.webhook_id or '(no id)')[:80]}  {request.status_code}  {request.path[:80]}"
    output.print_line(
        formatters.format_clock_time(request.at), "  ", formatters.format_status(request.verdict, 9), line
    )
    output.print_wrapped(_format_reason(request) or "", _INDENT)
    if request.verdict in ("accepted", "stale"):
        output.print_body(request.message.body, indent=_INDENT, max_lines=_MAX_BODY_LINES)


def _print_forward_result(event: LogEvent) -> None:
    (label, color) = _FORWARD_LABELS[event.name]
    details = event.details
    line = f"  {details['webhook_id'][:80]}  {details['status_code'] or ''}"
    output.print_line(formatters.format_clock_time(time.time()), "  ", (label.ljust(9), color), line)
    output.print_wrapped(details["error"] or "", _INDENT)
    output.print_wrapped(hints.join_clauses(details["sequel"], _get_event_hint(event)), _INDENT)
