"""A temporary store that replaces every other store during one test."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from hookctl.client.context import ClientContext
from hookctl.client.hookctl import TEST_STORE_VARIABLE, Hookctl
from hookctl.core.times import Clock
from hookctl.store.db.database import Database


@contextmanager
def redirect_clients(path: Path) -> Iterator[Database]:
    """Make every client use the store at `path`, which is created by the first write."""
    databases_by_clock: dict[Clock | None, Database] = {}
    committers: dict[Database, dict[object, object]] = defaultdict(
        dict
    )  # Each `aemit` committer is bound to one store.

    def get_database(clock: Clock | None) -> Database:
        return databases_by_clock.get(clock) or databases_by_clock.setdefault(
            clock, Database(path, key="", clock=clock)
        )

    def shadow_attribute(owner: type, name: str, get_value: Callable[[Any], object]) -> None:
        """Shadow the instance attribute `name` with a class property, which preserves each instance's value."""
        descriptor = property(get_value, lambda self, value: vars(self).update({name: value}))
        patch.setattr(owner, name, descriptor, raising=False)

    with pytest.MonkeyPatch.context() as patch:
        # Redirect the clients that are created later, in any process.
        patch.setenv(TEST_STORE_VARIABLE, str(path))
        patch.setenv("HOOKCTL_DB", str(path))
        patch.delenv("HOOKCTL_OUTBOX", raising=False)  # A worker would relay the real outbox's rows.
        # Redirect the clients that already exist.
        get_real_db = vars(ClientContext)["db"].__get__
        patch.setattr(ClientContext, "db", property(lambda context: get_database(get_real_db(context).clock)))
        for name in "_health_check_db", "_short_timeout_db":
            shadow_attribute(Hookctl, name, lambda self: self._db)
        shadow_attribute(Hookctl, "_committers_by_loop", lambda self: committers[self._db])
        try:
            yield get_database(None)
        finally:
            for db in databases_by_clock.values():
                db.close()
