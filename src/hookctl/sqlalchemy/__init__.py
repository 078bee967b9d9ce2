"""The outbox as a table of an application's SQLAlchemy metadata."""

from typing import Any

from hookctl.core.events.event import Label
from hookctl.core.times import TimeInput
from hookctl.outbox import table_schema, writing

try:
    import sqlalchemy as sa
except ModuleNotFoundError as error:
    error.add_note("Install hookctl with its sqlalchemy extra: pip install 'hookctl[sqlalchemy]'")
    raise

from hookctl.sqlalchemy import transactions

__all__ = ["Outbox"]

# Only SQLAlchemy's own types, and only SQL that both databases accept, so that one Alembic migration runs on either.
_TYPES: dict[str, sa.types.TypeEngine[Any]] = {
    "id": sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
    "text": sa.Text(),
    "json": sa.Text().with_variant(sa.JSON(), "postgresql"),
    "time": sa.DateTime(timezone=True),
}
_DEFAULTS: dict[str | None, str | sa.TextClause] = {"pending": "pending", "now": sa.text("CURRENT_TIMESTAMP")}


class Outbox:
    def __init__(self, metadata: sa.MetaData, table: str = table_schema.TABLE, *, traces: bool = True) -> None:
        """Add the outbox table to `metadata`, where `create_all` and Alembic find it.

        `table` may be `schema.table`; an invalid name raises `InvalidInput`. `traces=False` omits the column
        `traceparent`, for a table that was created without it.
        """
        schema, _, name = table_schema.check_name(table).rpartition(".")
        self.table = sa.Table(
            name,
            metadata,
            *(_build_column(column) for column in table_schema.COLUMNS if traces or column.name != "traceparent"),
            *(_build_index(name, status) for status in table_schema.INDEXED_STATUSES),
            schema=schema or None,
            sqlite_autoincrement=True,
        )

    def insert(
        self,
        type: str,
        data: object = b"{}",
        *,
        account: Label | None = None,
        resource: Label | None = None,
        key: Label | None = None,
        at: TimeInput | None = None,
    ) -> sa.Insert:
        """Return the INSERT for one event, for your session to execute.

        `type`, `data`, `account`, `resource`, `key` and `at` are as in `Hookctl.emit`.
        An invalid event raises `InvalidInput`.
        """
        row = writing.build_row(type, data, account=account, resource=resource, key=key, at=at)
        if "traceparent" not in self.table.c:
            row.pop("traceparent", None)
        # Bound as text, or the engine's JSON serializer would encode it again.
        payload = sa.cast(sa.literal(row["payload"], sa.Text()), self.table.c.payload.type)
        statement = self.table.insert().values({**row, "payload": payload})
        return transactions.track_insert(statement, row) if writing.observers else statement


def _build_column(column: table_schema.OutboxColumn) -> sa.Column[Any]:
    if column.kind == "id":
        return sa.Column(column.name, _TYPES["id"], primary_key=True)
    column_type = sa.String(column.length) if column.kind == "varchar" else _TYPES[column.kind]
    return sa.Column(column.name, column_type, nullable=column.nullable, server_default=_DEFAULTS.get(column.default))


def _build_index(table: str, status: str) -> sa.Index:
    condition = sa.text(f"status = '{status}'")
    return sa.Index(f"{table}_{status}", "id", sqlite_where=condition, postgresql_where=condition)
