"""Time-ordered ids: a prefix, 13 hex digits of microseconds, and 13 of a counter with a random initial value."""

import itertools
import os
import re


def _create_counter() -> itertools.count[int]:
    return itertools.count(int.from_bytes(os.urandom(7)) >> 5)


_counter = _create_counter()


def _reseed_counter() -> None:
    global _counter
    _counter = _create_counter()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_counter)


def make_id_prefix(prefix: str, at: float) -> str:
    """Return the common prefix of all ids generated at Unix time `at`. It sorts before each of them."""
    return f"{prefix}_{min(max(int(at * 1e6), 0), 16**13 - 1):013x}"


def get_id_type(text: str) -> str:
    """Return the type prefix of `text`, such as `evt`, or "" if `text` is not an id."""
    return match[1] if (match := re.fullmatch("([a-z]+)_[0-9a-f]{26}", text)) else ""


def get_id_timestamp(identifier: str) -> float:
    return int(identifier.partition("_")[2][:13], 16) / 1e6


def generate_id_from_prefix(id_prefix: str) -> str:
    return f"{id_prefix}{next(_counter):013x}"


def generate_id(prefix: str, at: float) -> str:
    return generate_id_from_prefix(make_id_prefix(prefix, at))
