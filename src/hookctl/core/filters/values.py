"""Decode event JSON for filters, with exact and inexpensive numeric comparison."""

import json
import re
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from hookctl.core.events.event import ValidatedEvent

MAX_EXPONENT = 10**15  # applies to the operands of a filter

_DECIMAL_STRING = re.compile(r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]{1,15})?")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 100  # parsing it as an int, or comparing that int with a Decimal, takes quadratic time


def parse_number(text: str) -> Decimal:
    """Parse `text` as a `Decimal`.

    An out-of-range exponent is clamped to a value that preserves the ordering against every filter operand.
    """
    try:
        return Decimal(text)
    except InvalidOperation:
        digits, _, exponent = text.lower().partition("e")
        return Decimal(f"{digits}e{'-' * exponent.startswith('-')}{10 * MAX_EXPONENT}")


def parse_decimal_string(text: str) -> Decimal | None:
    """Return the value of `text` if it is a JSON number with an exponent of at most 15 digits."""
    return Decimal(text) if _DECIMAL_STRING.fullmatch(text) else None


_decode = msgspec.json.Decoder(float_hook=parse_number).decode


def estimate_max_steps(event: ValidatedEvent, filter_size: int) -> int:
    """Return an upper bound on the steps to parse `event` and apply filters of total size `filter_size`."""
    array_count = event.data.count(b"[")
    element_count = array_count and array_count + event.data.count(b",")
    return estimate_parse_steps(len(event.data)) + filter_size * (1 + element_count)


def estimate_parse_steps(byte_count: int) -> int:
    return byte_count // 8


def parse_event_fields(event: ValidatedEvent) -> dict[str, Any]:
    """Return the fields of `event` that a filter can reference."""
    if _LONG_NUMBER in event.data.translate(_DIGITS_AS_ZEROS):
        data = json.loads(event.data, parse_int=parse_number, parse_float=parse_number)
    else:
        data = _decode(event.data)
    fields = {"type": event.type, "data": data}
    if event.resource is not None:
        fields["resource"] = event.resource
    return fields
