"""Replace idempotency keys, which outlive their events, with digests. The table is rewritten in digest order."""

from hookctl.store import event_keys
from hookctl.store.db.connection import Connection
from hookctl.store.db.sqlite import SQLiteConnection

_POSTGRES_STATEMENT = """
    ALTER TABLE event_keys
    ALTER key TYPE text COLLATE "C" USING coalesce(substring(key FROM '^outbox:([0-9]{12}):'), '')
        || left(encode(sha256(convert_to(account || chr(10) || key, 'UTF8')), 'hex'), 32),
    ALTER fingerprint TYPE bytea USING substr(sha256(fingerprint || convert_to(key, 'UTF8')), 1, 16)"""


def apply_step(connection: Connection) -> None:
    if not isinstance(connection, SQLiteConnection):
        connection.execute(_POSTGRES_STATEMENT)
        return
    connection.raw.create_function("digest", 2, event_keys.hash_key)
    connection.raw.create_function("salted", 2, event_keys.salt_fingerprint)
    definition = connection.fetch_value("SELECT sql FROM sqlite_master WHERE name = 'event_keys'")
    connection.execute("ALTER TABLE event_keys RENAME TO clear_keys")
    connection.execute(definition)
    connection.execute(
        """INSERT INTO event_keys SELECT account, digest(account, key), event_id, sequence, salted(fingerprint, key)
           FROM clear_keys ORDER BY 1, 2"""
    )
    connection.execute("DROP TABLE clear_keys")
