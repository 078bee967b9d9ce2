"""Rendering of the status dashboard."""

from hookctl.cli.display import dashboard


def test_sparkline_distinguishes_1_from_0_when_maximum_is_1000():
    assert dashboard.render_sparkline([0, 1, 500, 1000]) == "▁▂▅█"
