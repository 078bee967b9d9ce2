"""Converting an outbox row to an event."""

import codecs
import hashlib
import re
from datetime import datetime, tzinfo
from functools import lru_cache

from hookctl.core.errors import InvalidInput
from hookctl.core.events import payload, traceparent
from hookctl.core.events.event import ValidatedEvent, check_label, validate_event
from hookctl.core.times import check_time
from hookctl.outbox.rows import OutboxRow

_NUMBER = re.compile(r"\d+(\.\d*)?(e\+\d+)?")
_SPACED_OFFSET = re.compile(r" ([+-]\d\d:?\d\d|UTC)( .*)?$")  # The format of Sequelize, Ruby and Go.
_UNIX_EPOCH_JULIAN_DAY = 2440587.5


def convert_row(row: OutboxRow, data: str | bytes | None, default_account: str, time_zone: tzinfo) -> ValidatedEvent:
    if (row.payload_bytes or 0) > payload.MAX_TEXT_BYTES:
        raise payload.make_size_error()
    if data is None or row.type is None:
        raise InvalidInput(f"the {'payload' if data is None else 'event_type'} is NULL")
    data = payload.compact_json((data if isinstance(data, bytes) else data.encode()).removeprefix(codecs.BOM_UTF8))
    event_type = _decode_column(row.type) or ""
    resource = _decode_column(row.aggregate_id)
    key = _decode_column(row.key) or _derive_key(row.id, _decode_column(row.created_at), event_type, resource, data)
    event = validate_event(
        event_type,
        data,
        _decode_column(row.account) or default_account,
        resource,
        key,
        at=get_creation_time(row, time_zone),
    )
    event.traceparent = traceparent.parse_traceparent(_decode_column(row.traceparent))
    return event


def get_account(row: OutboxRow, default_account: str) -> str | None:
    """Return the account of `row`, or None if its name is invalid."""
    try:
        return check_label("account", _decode_column(row.account) or default_account)
    except InvalidInput:
        return None


def get_creation_time(row: OutboxRow, time_zone: tzinfo) -> float | None:
    """Return `created_at` as a Unix timestamp, or None if it is invalid, so that the event is still sent."""
    return _parse_time(row.timestamp, time_zone)


@lru_cache(maxsize=64)  # Consecutive rows from one second or one transaction have equal values.
def _parse_time(raw_value: str | bytes | None, time_zone: tzinfo) -> float | None:
    text = (_decode_column(raw_value) or "").strip()
    try:
        if _NUMBER.fullmatch(text) and not (len(text) == 8 and text.isdecimal()):  # Eight digits are YYYYMMDD.
            return check_time(_convert_to_seconds(float(text)))
        parsed_time = datetime.fromisoformat(_SPACED_OFFSET.sub(lambda match: match[1].replace("UTC", "Z"), text))
        return check_time(parsed_time.replace(tzinfo=parsed_time.tzinfo or time_zone).timestamp())
    except ValueError, OverflowError, InvalidInput:
        return None


def _convert_to_seconds(number: float) -> float:
    """Convert `number` to Unix seconds. Its magnitude determines the unit: s, ms, µs, ns or SQLite's Julian days."""
    if 2.4e6 < number < 2.5e6:
        return round((number - _UNIX_EPOCH_JULIAN_DAY) * 86400, 3)
    for _ in range(3):
        number /= 1000 if number > 1e11 else 1
    return number


def _derive_key(row_id: str, created_at: str | None, event_type: str, resource: str | None, data: bytes) -> str:
    """Derive an idempotency key from the row's content as well as its id, because a truncated table reuses ids."""
    digest = hashlib.sha256(f"{row_id}\0{created_at}\0{event_type}\0{resource}\0".encode(errors="surrogateescape"))
    digest.update(data)
    # The id prefix keeps the keys of one batch adjacent in the store's index.
    return f"outbox:{row_id[:64]:0>12}:{digest.hexdigest()[:32]}"


def _decode_column(value: str | bytes | None) -> str | None:
    """Decode `value`, and treat an empty string as NULL."""
    return (value.decode(errors="surrogateescape") if isinstance(value, bytes) else value) or None
