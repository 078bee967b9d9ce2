"""The migration derives from an old error message the `FailureKind` that the current sender assigns."""

import json

from support import failure_store
from support.failures import FailureCases, assert_classifications


def test_each_old_failure_is_classified_like_a_new_one(hooks, store_format, spawn_release, tmp_path):
    with FailureCases(tmp_path) as failures:
        failures.add_format_1_cases()
        if store_format >= 2:
            failures.add_format_2_cases()

        spawn_release("-P", failure_store.__file__, json.dumps(failures.cases)).wait_for_exit()

    assert_classifications(hooks, failures.expected)
