"""Stop the writes of format 1 processes that are still running. They check the format only when they connect."""

from hookctl.store.db import schema
from hookctl.store.db.connection import Connection

# Format 1 disables sorting in each transaction, and does not set `hookctl.format`. A psql session keeps sorting on.
_IS_FORMAT_1_TRANSACTION = (
    "current_setting('enable_sort') = 'off' AND coalesce(current_setting('hookctl.format', true), '') = ''"
)


def apply_step(connection: Connection) -> None:
    if not connection.is_postgres:
        # On SQLite, format 1 already checks for this row in each write.
        connection.execute("UPDATE meta SET name = 'successor' WHERE name = 'moved_to'")
        connection.execute("INSERT INTO meta (name, value) VALUES ('moved_to', 'a newer format: upgrade hookctl')")
        return
    connection.execute(
        """CREATE FUNCTION refuse_format_1() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN RAISE EXCEPTION ''the store has moved to a newer format: upgrade hookctl''; END'"""
    )
    for table in schema.list_tables(1):
        connection.execute(
            t"""CREATE TRIGGER fence BEFORE INSERT OR DELETE OR UPDATE ON {table:raw}
                FOR EACH STATEMENT WHEN ({_IS_FORMAT_1_TRANSACTION:raw}) EXECUTE FUNCTION refuse_format_1()"""
        )
