"""Define event types, and build warnings for names that are not in the catalogue."""

from collections.abc import Collection, Iterable
from typing import Literal
lazy from difflib import get_close_matches

import msgspec

from hookctl.core.events.patterns import get_literal_prefix, matches_any

MAX_DESCRIPTION_LENGTH = 16 * 1024
MAX_SCHEMA_BYTES = 1024 * 1024
NULL = msgspec.Raw(b"null")

_MAX_STEPS = 50_000  # a few milliseconds; patterns are untrusted input


class EventType(msgspec.Struct):
    name: str
    description: str | None
    schema: msgspec.Raw  # the JSON Schema of `data` as JSON text, or `NULL`
    example: msgspec.Raw  # an example of `data` as JSON text, or `NULL`

    def redact_fields(self, redactor: object) -> None:
        """Mask nothing, because every account can read the catalogue."""


class TypeChange(msgspec.Struct, kw_only=True):
    action: Literal["create", "update", "delete", "unchanged"]
    name: str
    envelope: bool = False  # true if the file described an envelope, from which `data` was extracted
    warnings: list[str] = []  # the parts that the import omitted


def format_suggestion(name: str, names: Iterable[str]) -> str:
    names_by_lowercase = {candidate.lower(): candidate for candidate in names}
    close_matches = get_close_matches(name.lower(), names_by_lowercase, 1, 0.7)
    return f" (did you mean {names_by_lowercase[close_matches[0]]!r}?)" if close_matches else ""


def get_pattern_warnings(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """Return a warning for each of `patterns` that matches none of `names`, stopping after `_MAX_STEPS`."""
    warnings: list[str] = []
    step_count = 0
    for pattern in patterns if names else ():
        prefix = get_literal_prefix(pattern)
        for name in (name for name in names if name.startswith(prefix)):
            if (step_count := step_count + len(pattern) + len(name)) > _MAX_STEPS:
                return warnings
            if matches_any(name, [pattern]):
                break
        else:
            hint = format_suggestion(pattern, names) if len(warnings) < 3 else ""
            warnings.append(f"the pattern {pattern!r} matches no type in the catalogue{hint}")
    return warnings
