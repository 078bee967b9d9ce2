"""Drop the PostgreSQL triggers with which format 2 rejects the writes of format 1 processes."""

from hookctl.store.db.connection import Connection


def apply_step(connection: Connection) -> None:
    # `format` still has its value from before this upgrade. If that is 1, format 1 processes may be running, and only
    # the triggers stop them: they check nothing in a write, and no one table or column is common to all their writes.
    if connection.is_postgres and connection.get_meta("format") != "1":
        connection.execute("DROP FUNCTION IF EXISTS refuse_format_1() CASCADE")
