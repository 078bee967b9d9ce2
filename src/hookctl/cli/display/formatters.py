"""Formats statuses, times and counts for display."""

import time
from datetime import datetime

from hookctl.cli.display.output import Styled
from hookctl.core.formatting import format_span

_STATUS_COLORS = {
    **dict.fromkeys(("enabled", "delivered", "accepted", "processed", "pass"), "green"),
    **dict.fromkeys(("pending", "held", "stale", "simulated", "retrying"), "yellow"),
    **dict.fromkeys(("disabled", "failed", "abandoned", "rejected", "fail"), "red"),
}


def format_status(status: str, width: int = 0) -> Styled:
    return status.ljust(width), _STATUS_COLORS.get(status, "cyan")


def format_timestamp(at: datetime | None) -> str:
    return "" if at is None else at.strftime("%Y-%m-%dT%H:%M:%SZ")


def format_clock_time(at: float) -> Styled:
    return time.strftime("%H:%M:%S", time.localtime(at)), "dim"


def format_relative_time(at: datetime | None, unit_count: int = 1) -> str:
    if at is None:
        return ""
    offset_seconds = at.timestamp() - time.time()
    if abs(offset_seconds) < 1:
        return "now"
    return (
        f"in {format_span(offset_seconds, unit_count)}"
        if offset_seconds > 0
        else f"{format_span(-offset_seconds, unit_count)} ago"
    )


def format_time_with_age(at: datetime | None) -> str | None:
    return None if at is None else f"{format_timestamp(at)} ({format_relative_time(at, 2)})"
