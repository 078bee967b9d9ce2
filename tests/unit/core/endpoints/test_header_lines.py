"""Parsing of `Name: value` header lines."""

import pytest

from hookctl import InvalidInput
from hookctl.core.endpoints.setting_values import parse_header_lines


@pytest.mark.parametrize(
    ("lines", "cause"), [(["A: 1", "a: 2"], "given twice"), (["A: 1", "hunter2"], "2 has no colon")]
)
def test_invalid_header_line_error_does_not_quote_input(lines, cause):
    with pytest.raises(InvalidInput, match=cause) as raised:
        parse_header_lines(lines)

    assert raised.value.field == "headers" and "hunter2" not in str(raised.value)
