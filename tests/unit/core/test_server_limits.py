"""Validation of `ServerLimits`."""

import math
from dataclasses import asdict

import pytest

from hookctl.core.limits import ServerLimits


@pytest.mark.parametrize("value", [-1, math.nan, math.inf])
@pytest.mark.parametrize("name", list(asdict(ServerLimits())))
def test_server_limits_reject_negative_or_non_finite_value(name, value):
    with pytest.raises(ValueError, match=f"{name} must be finite"):
        ServerLimits(**{name: value})


def test_server_limits_accept_zero_delay_but_reject_zero_timeout():
    assert ServerLimits(rejection_delay_seconds=0).rejection_delay_seconds == 0
    with pytest.raises(ValueError, match="stall_timeout_seconds must be finite and greater than 0"):
        ServerLimits(stall_timeout_seconds=0)
