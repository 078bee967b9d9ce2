"""Stop the writes of format 2 processes that are still running, whatever the SQLite header says.

They check `user_version` in each write, but their `keys encrypt` and erasure can reset it to 2 after an upgrade.
"""

from hookctl.store.db.connection import Connection


def apply_step(connection: Connection) -> None:
    if not connection.is_postgres:
        # Format 2 refuses to write to a store that has a `successor`.
        connection.execute("UPDATE meta SET name = 'migrated_to' WHERE name = 'successor'")
        connection.set_meta("successor", "a newer format: upgrade hookctl")
