"""The `error_kind` that the sender records for each real failure."""

import pytest

from hookctl import Hookctl
from support.failure_store import record_failures
from support.failures import FailureCases, assert_classifications


@pytest.mark.sqlite_only
def test_each_failure_is_recorded_with_its_kind(hooks, tmp_path):
    with FailureCases(tmp_path) as failures, Hookctl() as client:
        failures.add_format_1_cases()
        failures.add_format_2_cases()
        failures.add_format_3_cases()

        record_failures(client, failures.cases)

    assert_classifications(hooks, failures.expected)
