"""Parsing of the W3C `traceparent` header."""

from hookctl.core.events import traceparent

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_SPAN_ID = "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"


def test_parse_traceparent_accepts_only_well_formed_headers():
    assert (
        traceparent.parse_traceparent(f" {TRACEPARENT}")
        == traceparent.parse_traceparent(f"01{TRACEPARENT[2:]}-more")
        == TRACEPARENT
    )
    zero_id_headers = [TRACEPARENT.replace(TRACE_ID, "0" * 32), TRACEPARENT.replace(PARENT_SPAN_ID, "0" * 16)]
    for invalid_header in [
        None,
        "",
        TRACEPARENT.upper(),
        f"{TRACEPARENT}-more",
        f"ff{TRACEPARENT[2:]}",
        TRACEPARENT[:-1],
        f"{TRACEPARENT}0",
        *zero_id_headers,
    ]:
        assert traceparent.parse_traceparent(invalid_header) is None
