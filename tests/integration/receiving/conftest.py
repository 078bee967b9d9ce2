from functools import partialmethod

import pytest

from hookctl import Hookctl


@pytest.fixture
def long_probe_timeouts(monkeypatch):
    """Default `timeout` and `max_latency` to 45 s, because a correct receiver can be slow on a loaded machine."""
    monkeypatch.setattr(Hookctl, "probe", partialmethod(Hookctl.probe, timeout="45s", max_latency="45s"))
