"""Finding the Django database that has the outbox, and its address for the relay."""

import re
from pathlib import Path
from urllib.parse import quote, urlencode

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

from hookctl.outbox.table_schema import DIALECTS

# Options for Django's use of psycopg. All others are passed to libpq, so that no security option is dropped.
_DRIVER_OPTIONS = ("client_encoding", "connection_factory", "context", "cursor_factory", "prepare_threshold")


def get_outbox_connection(using: str | None = None) -> BaseDatabaseWrapper:
    connection = connections[using or router.db_for_write(apps.get_model("hookctl.OutboxEvent"))]
    get_dialect_sql(connection)
    return connection


def get_dialect_sql(connection: BaseDatabaseWrapper) -> dict[str, str]:
    if connection.vendor not in DIALECTS:
        raise ImproperlyConfigured(
            f"the outbox needs SQLite or PostgreSQL, and the database {connection.alias!r} is {connection.display_name}"
        )
    return DIALECTS[connection.vendor]


def get_address(connection: BaseDatabaseWrapper) -> str:
    """Return the database's path or URL. It may contain a password, so never display it."""
    return _get_sqlite_path(connection) if connection.vendor == "sqlite" else _build_postgres_url(connection)


def _get_sqlite_path(connection: BaseDatabaseWrapper) -> str:
    name = str(connection.settings_dict["NAME"])
    if name == ":memory:" or "mode=memory" in name:
        raise ImproperlyConfigured(f"the database {connection.alias!r} is in memory, where no worker can read it")
    return name if name.startswith("file:") else str(Path(name).absolute())


def _build_postgres_url(connection: BaseDatabaseWrapper) -> str:
    parameters = {
        name: str(value)
        for name, value in connection.get_connection_params().items()
        if name not in _DRIVER_OPTIONS and value is not None
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped_role = re.sub(r"[\\\s]", r"\\\g<0>", role)
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped_role}".lstrip()
    user, password, name = (quote(parameters.pop(part, ""), safe="") for part in ("user", "password", "dbname"))
    user_info = f"{user}:{password}" if password else user
    # The host is a query parameter, where it can also be a socket directory, an IPv6 address or a list.
    return (
        f"postgresql://{user_info}{'@' if user_info else ''}/{name}?{urlencode(parameters, safe='/,', quote_via=quote)}"
    )
