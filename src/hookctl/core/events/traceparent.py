"""Read and parse the W3C `traceparent`.

This module never imports OpenTelemetry, because a program that has not imported it has no active span.
"""

import re
import sys

_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-((?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")


def get_current_traceparent() -> str | None:
    if not (trace_api := sys.modules.get("opentelemetry.trace")):
        return None
    try:
        span_context = trace_api.get_current_span().get_span_context()
    except AttributeError:  # another thread is still importing it
        return None
    return (
        f"00-{span_context.trace_id:032x}-{span_context.span_id:016x}-{span_context.trace_flags:02x}"
        if span_context.is_valid
        else None
    )


def parse_traceparent(text: str | None) -> str | None:
    """Return `text` as a version 00 `traceparent`, or None if it is malformed, as the standard requires.

    Only versions after 00 may have additional fields.
    """
    match = _TRACEPARENT.fullmatch(text.strip()) if text else None
    return f"00-{match[2]}" if match and not (match[1] == "00" and match[3]) else None
