"""Parsing and formatting of durations and timestamps. Internally, both are seconds as floats."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta

from hookctl.core.errors import InvalidInput, UsageError
from hookctl.core.limits import MAX_TIME_LENGTH

Clock = Callable[[], float]
Duration = str | float | timedelta
TimeInput = str | date | timedelta

_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_COMPONENT_PATTERN = re.compile(r"(\d+(?:\.\d+)?) ?(ms|[dhms]) *")
_DURATION_PATTERN = re.compile(f"(?:{_COMPONENT_PATTERN.pattern})+")
_MAX_DURATION_SECONDS = 100 * 365 * 86400
_MAX_FUTURE_SECONDS = 86400  # covers clock skew, and a local time that is labelled as UTC
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MIN_TIMESTAMP = datetime.min.replace(tzinfo=UTC).timestamp()
_MAX_TIMESTAMP = datetime.max.replace(microsecond=999_000, tzinfo=UTC).timestamp()


def parse_duration(value: Duration) -> float:
    """Return `value` in seconds. Raises UsageError unless it is a duration from 0 to 100 years."""
    _check_length("duration", value)
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float):
        seconds = value
    elif _DURATION_PATTERN.fullmatch(text := str(value).strip()) or text == "0":
        seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in _COMPONENT_PATTERN.findall(text))
    else:
        raise UsageError(f"{value!r} is not a duration", "write it like 500ms, 30s, 1h30m or 7d")
    if not 0 <= seconds <= _MAX_DURATION_SECONDS:
        raise UsageError("the duration is not between zero and 100 years")
    return round(float(seconds), 6)


def parse_time(value: TimeInput, now: float) -> float:
    """Return `value` as Unix time, or raise UsageError.

    A duration is subtracted from `now`. A date or timestamp without an offset is in UTC, like all output.
    """
    _check_length("time", value)
    if isinstance(value, timedelta) or (isinstance(value, str) and _DURATION_PATTERN.fullmatch(value.strip())):
        return now - parse_duration(value)
    try:
        parsed_time = datetime.fromisoformat(value.strip().upper() if isinstance(value, str) else value.isoformat())
    except (AttributeError, ValueError) as error:
        detail = f": {error}" if "must be in" in str(error) or "out of range" in str(error) else ""
        hint = "give a duration (2h), a date (2027-01-31) or a timestamp (2027-01-31T09:30:00Z)"
        raise UsageError(f"{value!r} is not a time{detail}", hint) from None
    return parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp()


def _check_length(value_name: str, value: object) -> None:
    if isinstance(value, str) and len(value) > MAX_TIME_LENGTH:
        raise UsageError(f"the {value_name} is over the limit of {MAX_TIME_LENGTH} characters")


def parse_event_time(value: TimeInput, clock: Clock) -> float:
    """Return an event's time as Unix time. A naive `datetime` raises InvalidInput, because it is usually local time."""
    if isinstance(value, datetime) and value.utcoffset() is None:
        raise InvalidInput(f"the datetime {value} has no time zone", "give it one, as in datetime.now(UTC)")
    now = clock()
    event_time = check_time(parse_time(value, now))
    if event_time > now + _MAX_FUTURE_SECONDS:
        cause = f"the time {format_rfc3339(event_time)} is more than a day in the future"
        raise InvalidInput(cause, "give the time when the event happened; it does not delay delivery")
    return event_time


def check_time(timestamp: float) -> float:
    if not _MIN_TIMESTAMP <= timestamp <= _MAX_TIMESTAMP:
        raise InvalidInput("the time is not within the years 1 to 9999, in UTC")
    return timestamp


def format_duration(seconds: float, *, parts: int = len(_SECONDS_PER_UNIT)) -> str:
    """Format `seconds` in the syntax of `parse_duration`, truncated to the largest `parts` units."""
    remaining_ms = round(seconds * 1000)
    components: list[str] = []
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        amount, remaining_ms = divmod(remaining_ms, round(unit_seconds * 1000))
        if amount or components:
            components.append(f"{amount}{unit}" if amount else "")
    return "".join(components[:parts]) or "0s"


def as_datetime(timestamp: float) -> datetime:
    if 0 <= timestamp < 2**33:
        return datetime.fromtimestamp(timestamp, UTC)
    # Windows rejects timestamps before 1970, and a float loses microsecond precision after 2242.
    return _EPOCH + timedelta(milliseconds=round(timestamp * 1000))


def as_optional_datetime(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else as_datetime(timestamp)


def format_rfc3339(timestamp: float) -> str:
    return as_datetime(timestamp).isoformat(timespec="milliseconds").replace("+00:00", "Z")
