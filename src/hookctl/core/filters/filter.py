"""Parse and evaluate the `filter` setting, and explain why an event does not match it."""

import json
from collections import Counter
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from hookctl.core.cache import SizeBoundedCache
from hookctl.core.errors import InvalidInput
from hookctl.core.events import payload
from hookctl.core.filters.conditions import MISSING, ConditionCompiler, EvaluationState, join_path
from hookctl.core.filters.values import parse_number
from hookctl.core.limits import check_size

MAX_BYTES = 4 * 1024
MAX_INPUT_BYTES = 64 * 1024  # the input size, including indentation

_MAX_CACHED_TEXT_BYTES = 128 * 1024  # a compiled filter uses up to 50 times the size of its text

_encode = msgspec.json.Encoder(decimal_format="number").encode


class Filter:
    """Evaluates a compiled filter on the result of `values.parse_event_fields`."""

    def __init__(self, text: str) -> None:
        self._text = text
        compiler = ConditionCompiler()
        self._condition = compiler.compile_condition(_decode_definition(text), "", is_envelope=True)
        self.size = compiler.size

    def matches_fields(self, fields: dict[str, Any], state: EvaluationState | None = None) -> bool:
        """Return whether `fields` satisfies the filter. The evaluation steps are added to `state`."""
        state = state or EvaluationState()
        state.add_steps(self.size)
        return self._condition(fields, state)

    def describe_mismatch(self, fields: dict[str, Any], state: EvaluationState | None = None) -> str:
        """Describe the first condition that the non-matching `fields` fails, at the deepest single failing path.

        The evaluation steps are added to `state`.
        """
        state = state or EvaluationState()
        path = ""
        definition = _decode_definition(self._text)
        value = fields
        while isinstance(definition, dict) and isinstance(value, dict):
            *first_keys, last_key = definition  # if the other keys match, `last_key` fails and need not be evaluated
            failed_keys = (
                key
                for key in first_keys
                if not ConditionCompiler().compile_condition({key: definition[key]}, path)(value, state)
            )
            key = next(failed_keys, last_key)
            if key.startswith("$"):
                definition = {key: definition[key]}
                break
            path = join_path(path, key)
            definition = definition[key]
            value = value.get(key, MISSING)
        verb = "is missing, so does not meet" if value is MISSING else "does not meet"
        return f"{path or 'the event'} {verb} {_encode(definition).decode()}"


_live_filters: WeakValueDictionary[str, Filter] = WeakValueDictionary()
_recent_filters = SizeBoundedCache[str, Filter](_MAX_CACHED_TEXT_BYTES, lambda setting, _: len(setting))


def load_filter(setting: str) -> Filter:
    """Return the compiled filter for `setting`. Callers share one instance while any of them references it."""
    return _live_filters.get(setting) or _recent_filters.put(
        setting, _live_filters.setdefault(setting, Filter(setting))
    )


def parse_filter(value: object) -> str | None:
    """Validate `value` and return it as compact JSON text, which preserves numeric precision.

    Return None for an empty filter or `"none"`.
    """
    if check_size("filter", value, MAX_INPUT_BYTES) == "none":
        return None
    if (text := payload.parse_json_setting("filter", value)) == b"{}":
        return None
    load_filter(setting := check_size("filter", text, MAX_BYTES).decode())
    return setting


def _decode_definition(text: str) -> Any:
    return json.loads(text, parse_int=parse_number, parse_float=parse_number, object_pairs_hook=_build_object)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidInput(
            f"the filter has the key {key!r} twice in one object", "combine the two conditions with $and"
        )
    return members
