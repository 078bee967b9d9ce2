"""The migrations: one numbered directory for each store format, whose SQL and Python files run in name order.

A file named `*.sqlite.sql` or `*.postgres.sql` runs only on that database.
"""

import re
import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path

from hookctl.core.errors import StoreError
from hookctl.store.db.connection import Connection

FORMAT = 3
_MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")

type StatusMessageHandler = Callable[[str], None]


def apply_migration(
    connection: Connection,
    store_format: int,
    run_script: Callable[[str], object],
    on_status_message: StatusMessageHandler,
) -> None:
    """Upgrade the store from the previous format to `store_format`, in the caller's transaction."""
    paths = _list_step_paths(store_format, is_postgres=connection.is_postgres)
    for step_number, path in enumerate(paths, 1):
        if not connection.is_new_store:
            progress = f"step {step_number} of {len(paths)}"
            on_status_message(f"Upgrading the store at {connection.location} to format {store_format}: {progress}")
        if path.suffix == ".sql":
            run_script(path.read_text("utf-8"))
        else:
            runpy.run_path(str(path))["apply_step"](connection)


def read_schema_sql(store_format: int = FORMAT) -> str:
    """Return SQLite's SQL steps up to `store_format`. An empty store needs none of the Python steps."""
    return "".join(path.read_text("utf-8") for path in _list_sql_paths(store_format))


@cache
def list_tables(store_format: int = FORMAT) -> list[str]:
    """Return the tables that both databases have."""
    scripts = (path.read_text("utf-8") for path in _list_sql_paths(store_format) if ".sqlite" not in path.suffixes)
    return re.findall(r"CREATE TABLE (\w+)", "".join(scripts))


def check_format(store_format: int, location: str) -> None:
    if store_format > FORMAT:
        raise StoreError(f"the store at {location} is from a newer release of hookctl", "upgrade hookctl")


def _list_sql_paths(store_format: int) -> list[Path]:
    return [path for number in range(1, store_format + 1) for path in _list_step_paths(number) if path.suffix == ".sql"]


def _list_step_paths(store_format: int, *, is_postgres: bool = False) -> list[Path]:
    excluded_suffix = ".sqlite" if is_postgres else ".postgres"
    paths = (_MIGRATIONS_DIRECTORY / f"{store_format:04}").iterdir()
    return sorted(path for path in paths if path.suffix in (".sql", ".py") and excluded_suffix not in path.suffixes)
