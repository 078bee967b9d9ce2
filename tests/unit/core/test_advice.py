"""Advice covers every HTTP status and failure kind."""

from hookctl.core.advice import get_attempt_advice
from hookctl.core.deliveries.failure import FailureKind


def test_every_non_2xx_status_has_advice():
    assert [code for code in range(200, 600) if get_attempt_advice(code, None) is None] == list(range(200, 300))
    assert get_attempt_advice(None, None) is None


def test_every_specific_failure_kind_has_its_own_advice():
    generic = get_attempt_advice(None, FailureKind.OTHER)

    without_advice = {kind.value for kind in FailureKind if get_attempt_advice(None, kind) == generic}

    assert without_advice == {"http_status", "redirect", "signing_failed", "connection", "other"}
