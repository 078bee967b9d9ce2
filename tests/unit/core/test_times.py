"""Parsing and formatting of durations."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookctl import InvalidInput
from hookctl.core.times import format_duration, parse_duration


def test_parse_duration_accepts_supported_formats():
    expected_seconds = {
        "500ms": 0.5,
        "30s": 30,
        "1h30m": 5400,
        "1h 30m": 5400,
        "1.5h": 5400,
        "7d": 604800,
        "0": 0,
        "0s": 0,
    }

    assert {text: parse_duration(text) for text in expected_seconds} == expected_seconds
    assert parse_duration(timedelta(minutes=1)) == parse_duration(60) == 60


@pytest.mark.parametrize(
    "value", ["", "15", "s", "-5s", "1M", "1w", "1h30", "1 5s", "1e3s", "9" * 400 + "d", float("nan")]
)
def test_parse_duration_rejects_invalid_value(value):
    with pytest.raises(InvalidInput):
        parse_duration(value)


def test_parse_duration_rejects_integer_over_string_conversion_limit():
    with pytest.raises(InvalidInput, match="100 years"):
        parse_duration(10**5000)


@given(st.integers(0, 99 * 365 * 86_400_000))
def test_formatted_duration_round_trips(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == milliseconds / 1000
