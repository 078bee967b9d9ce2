"""Streaming parser for event files."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookctl import InvalidInput
from hookctl.client.emitting import event_file

FIRST_EVENT = (
    '{"type": "invoice.paid", "data": {"t": "é\u2028", "p": 19.90}, "account": "acme", "resource": "r", "key": "k"}'
)
SECOND_EVENT = '{"type": "ping", "resource": null}'
EVENTS = st.lists(
    st.fixed_dictionaries(
        {"type": st.text("ab.é", min_size=1), "data": st.lists(st.text('"\\]},\n é🙂') | st.integers() | st.booleans())}
    ),
    max_size=4,
)


def parse_events(content, encoding="utf-8", **options):
    validated_events = event_file.read_events(io.BytesIO(content.encode(encoding)), **options)
    return [(event.type, event.data, event.account, event.resource, event.key) for event in validated_events]


@pytest.mark.parametrize(
    "content",
    [
        f"{FIRST_EVENT}\n{SECOND_EVENT}\n",
        f"{FIRST_EVENT}\n{SECOND_EVENT}",
        f"\ufeff{FIRST_EVENT}\r\n{SECOND_EVENT}\r\n",
        f"\n{FIRST_EVENT}\n\n \t\r\n{SECOND_EVENT}\n\n",
        f"\ufeff{FIRST_EVENT}\n\ufeff{SECOND_EVENT}\n",
        f"[{FIRST_EVENT},{SECOND_EVENT}]",
        f"\ufeff\r\n[\r\n  {FIRST_EVENT},\r\n\r\n  {SECOND_EVENT}\r\n]\r\n",
    ],
)
def test_parsing_is_independent_of_layout_bom_and_line_endings(content):
    assert parse_events(content) == [
        ("invoice.paid", '{"t":"é\u2028","p":19.90}'.encode(), "acme", "r", "k"),
        ("ping", b"{}", "default", None, None),
    ]


@given(EVENTS, st.integers(4, 40), st.sampled_from(["lines", "array", "indented"]), st.booleans())
def test_parsing_is_independent_of_chunk_boundaries(events, chunk_size, layout, ensure_ascii):
    if layout == "lines":
        content = "\r\n".join(json.dumps(event, ensure_ascii=ensure_ascii) for event in events)
    else:
        content = json.dumps(events, ensure_ascii=ensure_ascii, indent=20 if layout == "indented" else None)

    parsed_events = parse_events("\ufeff" + content, chunk_size=chunk_size)
    assert [{"type": type, "data": json.loads(data)} for type, data, *_ in parsed_events] == events


def test_truncated_array_is_rejected_at_every_offset():
    content = f"[{FIRST_EVENT},\n{SECOND_EVENT}]"

    for offset in range(1, len(content)):
        with pytest.raises(InvalidInput, match="line"):
            parse_events(content[:offset])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("content", [f"{FIRST_EVENT}\r\n{SECOND_EVENT}\r\n", f"[{FIRST_EVENT},\r\n{SECOND_EVENT}]"])
def test_utf_16_and_utf_32_parse_like_utf_8_at_any_chunk_size(content, encoding):
    content = "\ufeff" + content.replace("é", "é🙂")
    expected = parse_events(content)

    for chunk_size in (13, 14, 15, 16, 4096):
        assert parse_events(content, encoding, chunk_size=chunk_size) == expected
