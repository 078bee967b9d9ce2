"""JSON compaction of event data."""

import json

from hypothesis import given
from hypothesis import strategies as st

from hookctl.core.events import payload

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(' "\\[{é'), inner, max_size=3),
    max_leaves=8,
)


@given(VALUES, st.sampled_from([None, 2, "\t", "\r"]), st.booleans())
def test_compact_json_removes_only_whitespace(value, indent, ensure_ascii):
    padded_json = json.dumps(value, indent=indent, separators=(" , ", " : "), ensure_ascii=ensure_ascii)
    compact_json = json.dumps(value, separators=(",", ":"), ensure_ascii=ensure_ascii)

    assert payload.compact_json(padded_json.encode()) == compact_json.encode()
