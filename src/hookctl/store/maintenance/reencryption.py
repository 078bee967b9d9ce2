"""Re-encryption of all credentials under the store's key, from plaintext or from an earlier key."""

from hookctl.core.errors import StoreError
from hookctl.store.db.cipher import CredentialCipher, lock_key
from hookctl.store.db.database import Database
from hookctl.store.maintenance import secure_erase

_ENCRYPTED_COLUMNS = {"endpoints": "credentials", "inbox": "head"}
_ERASED_COLUMNS = {table: f"{column} TYPE bytea" for table, column in _ENCRYPTED_COLUMNS.items()} | {
    "inbox_sequences": 'path TYPE text COLLATE "C"'  # format 1 stored the tokens in paths as plaintext
}


def reencrypt_credentials(db: Database, old_cipher: CredentialCipher) -> dict[str, int]:
    """Re-encrypt in one idempotent transaction, and return the number of rows updated in each table."""
    counts = dict.fromkeys(_ENCRYPTED_COLUMNS, 0)
    with secure_erase.write_with_lock_timeout(db, "endpoints", "nothing was encrypted") as connection:
        lock_key(connection, to_change=True)
        if connection.get_meta("key_id") not in (None, db.cipher.key_id, old_cipher.key_id):
            hint = "set HOOKCTL_OLD_KEY to that key, and HOOKCTL_KEY to the new one"
            raise StoreError("this store is encrypted under another key", hint)
        db.cipher.save_key_id(connection)
        for table, column in _ENCRYPTED_COLUMNS.items():
            after_id = ""
            while rows := connection.fetch_all(
                t"""SELECT id, {column:raw} FROM {table:raw} WHERE id > {after_id} AND length({column:raw}) > 0
                    ORDER BY id LIMIT 1000 FOR UPDATE"""
            ):
                connection.fetch_batch(
                    {"id": "TEXT", "ciphertext": "BLOB"},
                    [
                        (
                            row_id,
                            db.cipher.encrypt(
                                _decrypt_with_either_key(stored_value, row_id, db.cipher, old_cipher), row_id
                            ),
                        )
                        for row_id, stored_value in rows
                    ],
                    t"""UPDATE {table:raw} SET {column:raw} = batch.ciphertext FROM batch
                        WHERE {table:raw}.id = batch.id""",
                )
                after_id, _ = rows[-1]
                counts[table] += len(rows)
    secure_erase.erase_old_versions(db, _ERASED_COLUMNS)
    return counts


def _decrypt_with_either_key(
    stored_value: bytes, row_id: str, new_cipher: CredentialCipher, old_cipher: CredentialCipher
) -> bytes:
    try:
        return old_cipher.decrypt(stored_value, row_id)
    except StoreError:
        return new_cipher.decrypt(stored_value, row_id)
