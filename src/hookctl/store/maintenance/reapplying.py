"""Reapplication, to a restored backup, of the erasures and revocations that the replaced store recorded later."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

import msgspec

from hookctl.core import ids
from hookctl.core.endpoints.endpoint import BY_CUSTOMER, BY_OPERATOR, Credentials
from hookctl.core.errors import InvalidInput, StoreError, StoreUnavailable
from hookctl.core.restoring import REPEAT_WARNING, Reapplied
from hookctl.store import endpoints, event_keys
from hookctl.store.db import sqlite, sqlite_store
from hookctl.store.db.cipher import CredentialCipher
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
from hookctl.store.maintenance import account_erasure, erasure_log, secure_erase, unlogged_erasures
from hookctl.store.maintenance.erasure_log import Erasure

_FIRST_LOGGED_FORMAT = 3


class ChangeReapplier:
    def __init__(self, db: Database, backup_format: int, old_cipher: CredentialCipher) -> None:
        """Wrap `db`, the upgraded copy of a backup in `backup_format`. `old_cipher` has a second key, or none."""
        self.reapplied = Reapplied()
        self.warnings: list[str] = []
        self._db = db
        self._has_unlogged_changes = backup_format < _FIRST_LOGGED_FORMAT
        self._ciphers = (CredentialCipher(""), db.cipher, old_cipher)

    def apply_changes(self, previous: Path | None) -> None:
        """Apply the changes in `previous`, the replaced store's copy or None. Call it before `advance_sequences`."""
        if previous is None:
            self.warnings.append(REPEAT_WARNING.format("the backup: there was no store to read them from"))
            self._finish_erasures()
            return
        with closing(sqlite.SQLiteConnection(self._db.address, self._db.location)) as connection:
            connection.execute(t"ATTACH {previous.as_uri() + '?mode=ro'} AS previous")
            if successor := connection.fetch_value("SELECT value FROM previous.meta WHERE name = 'migrated_to'"):
                self.warnings.append(REPEAT_WARNING.format(f"the store moved to {successor}"))
            is_continuation = self._has_unlogged_changes and unlogged_erasures.is_continuation(connection)
            if self._has_unlogged_changes:
                erasure_log.record_erasures(
                    connection,
                    unlogged_erasures.infer_erasures(connection, self._db.get_time(), is_continuation=is_continuation),
                )
                if not is_continuation or unlogged_erasures.has_pruned_events(connection):
                    self.warnings.append(
                        REPEAT_WARNING.format("the backup under an earlier release, which did not log them")
                    )
            _copy_erasure_log(connection)
            self._finish_erasures()
            self._revoke_tokens(connection)
            self._disable_stopped_endpoints(connection, is_continuation=is_continuation)
            self._copy_secrets(connection, is_continuation=is_continuation)

    def _finish_erasures(self) -> None:
        with self._db.read() as connection:
            erasures = erasure_log.list_unfinished(connection)
        if not erasures:
            return
        by_account: defaultdict[str, dict[str, Erasure]] = defaultdict(dict)
        for erasure in erasures:
            by_account[erasure.account][erasure.resource_digest] = erasure
        for account, by_digest in by_account.items():
            with self._db.read() as connection:
                query = t"SELECT DISTINCT resource FROM account_events WHERE account = {account}"
                resources = connection.fetch_column(query)
            for resource in {None, *resources}:
                if match := by_digest.get(erasure_log.hash_resource(account, resource)):
                    self._apply_erasure(match, resource)
        account_erasure.erase_errors(self._db, erasures)
        with self._db.write() as connection:
            erasure_log.mark_finished(connection, erasures)
        with self._db.read() as connection:
            assert isinstance(connection, sqlite_store.SQLiteStoreConnection)
            secure_erase.vacuum_store(connection)  # the restore copies whole pages, deleted rows included
        self.reapplied.erasures = len(erasures)

    def _apply_erasure(self, erasure: Erasure, resource: str | None) -> None:
        with self._db.write() as connection:
            if resource is None:
                account_erasure.revoke_access(connection, erasure.account, erasure.erased_at)
            # Also select by time, because the sequences of the store that logged it may differ from the backup's.
            end_id = ids.make_id_prefix("evt", erasure.erased_at)
            query = t"""SELECT sequence, id FROM account_events WHERE account = {erasure.account} AND id < {end_id}
                        ORDER BY id DESC LIMIT 1"""
            sequence = connection.fetch_value(query) or 0
        erasure = erasure._replace(last_sequence=max(erasure.last_sequence, sequence))
        for counts in account_erasure.erase_history(self._db, erasure, resource):
            self.reapplied.erased_events += counts["events"]

    def _revoke_tokens(self, connection: Connection) -> None:
        """Revoke tombstoned tokens, and portal links that `previous` lacks, which may have been used and pruned."""
        self.reapplied.revoked_tokens = connection.execute(
            t"""UPDATE main.tokens SET revoked_at = {self._db.get_time()} WHERE revoked_at IS NULL AND (
                   id IN (SELECT id FROM main.tombstones)
                   OR portal = 1 AND id NOT IN (SELECT id FROM previous.tokens WHERE revoked_at IS NULL))"""
        )
        connection.execute(
            """UPDATE main.tokens AS restored SET session_hash = p.session_hash, expires_at = p.expires_at
               FROM previous.tokens p
               WHERE p.id = restored.id AND p.session_hash IS NOT NULL AND restored.session_hash IS NULL"""
        )

    def _disable_stopped_endpoints(self, connection: Connection, *, is_continuation: bool) -> None:
        """Disable the endpoints that `previous` disabled or deleted. Delete none, so a restore can undo a deletion.

        An endpoint that is disabled in the backup gets the later reason, which determines who can enable it.
        """
        rows = connection.fetch_all(
            t"""SELECT e.id, e.disabled_reason, p.disabled_reason = {BY_CUSTOMER} AND p.state = 'disabled'
               FROM main.endpoints e LEFT JOIN previous.endpoints p USING (id)
               WHERE e.state != 'deleted' AND (
                   p.state = 'deleted' OR p.state = 'disabled' AND p.disabled_reason IN ({BY_CUSTOMER}, {BY_OPERATOR})
                   OR p.id IS NULL AND ({is_continuation} OR e.id IN (SELECT id FROM previous.tombstones)))
               ORDER BY e.id"""
        )
        for endpoint_id, restored_reason, is_by_customer in rows:
            reason = BY_CUSTOMER if is_by_customer else BY_OPERATOR
            if restored_reason not in (reason, BY_OPERATOR):
                self._disable_endpoint(endpoint_id, reason)

    def _disable_endpoint(self, endpoint_id: str, reason: str) -> None:
        endpoints.disable_endpoint(self._db, endpoint_id, reason)
        if endpoint_id not in self.reapplied.disabled_endpoints:
            self.reapplied.disabled_endpoints.append(endpoint_id)

    def _copy_secrets(self, connection: Connection, *, is_continuation: bool) -> None:
        """Copy rotated secrets. Format 2 has no `secrets_changed_at`, so a continuation checks every later revision."""
        rows = connection.fetch_all(
            t"""SELECT e.id, e.credentials, p.credentials, p.secrets_changed_at
               FROM main.endpoints e JOIN previous.endpoints p USING (id)
               WHERE e.state != 'deleted' AND p.state != 'deleted' AND e.credentials != p.credentials
                   AND (p.secrets_changed_at > coalesce(e.secrets_changed_at, 0)
                        OR {is_continuation} AND p.revision > e.revision)
               ORDER BY e.id"""
        )
        cipher = self._get_cipher(connection, "main")
        previous_cipher = self._get_cipher(connection, "previous")
        with closing(Database(self._db.address, key=cipher.key, clock=self._db.clock)) as db:
            for endpoint_id, ciphertext, previous_ciphertext, changed_at in rows:
                try:
                    previous_credentials = _decrypt_credentials(previous_cipher, previous_ciphertext, endpoint_id)
                    restored_credentials = _decrypt_credentials(cipher, ciphertext, endpoint_id)
                    now = db.get_time()
                    if restored_credentials.get_active_secrets(now) == previous_credentials.get_active_secrets(now):
                        continue
                    with endpoints.edit_endpoint(db, endpoint_id) as endpoint:
                        endpoint.credentials.secrets = previous_credentials.secrets
                        endpoint.check_secrets(db.get_time())
                except StoreUnavailable:
                    raise
                except (StoreError, InvalidInput) as error:
                    self._disable_endpoint(endpoint_id, BY_OPERATOR)
                    self.warnings.append(
                        f"{endpoint_id} is disabled because its current secret could not be kept: {error.cause}. "
                        "Rotate its secret with no overlap, and enable it."
                    )
                    continue
                self.reapplied.rotated_endpoints.append(endpoint_id)
                if changed_at:  # `edit_endpoint` stored the current time, which would override a later rotation
                    connection.execute(
                        t"UPDATE main.endpoints SET secrets_changed_at = {changed_at} WHERE id = {endpoint_id}"
                    )

    def _get_cipher(self, connection: Connection, schema: str) -> CredentialCipher:
        """Return the cipher for the key of `schema`. If that key is unavailable, the cipher fails to decrypt."""
        key_id = connection.fetch_value(t"SELECT value FROM {schema:raw}.meta WHERE name = 'key_id'")
        return next((cipher for cipher in self._ciphers if cipher.key_id == key_id), self._db.cipher)


def _decrypt_credentials(cipher: CredentialCipher, ciphertext: bytes, endpoint_id: str) -> Credentials:
    return msgspec.json.decode(cipher.decrypt(ciphertext, endpoint_id), type=Credentials)


def _copy_erasure_log(connection: Connection) -> None:
    """Copy erasures, tombstones and erased keys from `previous`, including those of rows that the backup lacks."""
    erasures = connection.fetch_rows(
        Erasure,
        """SELECT account, resource_digest, p.last_sequence, p.erased_at
           FROM previous.erasures p LEFT JOIN main.erasures e USING (account, resource_digest)
           WHERE e.erased_at IS NULL OR e.erased_at < p.erased_at OR e.last_sequence < p.last_sequence""",
    )
    erasure_log.record_erasures(connection, erasures)
    connection.execute(
        """INSERT OR IGNORE INTO main.tombstones SELECT id FROM previous.tombstones
           UNION ALL SELECT id FROM previous.tokens WHERE revoked_at IS NOT NULL AND portal = 0
           UNION ALL SELECT id FROM previous.endpoints WHERE state = 'deleted'"""
    )
    # An application re-emits its events after a restore, and an erased one must not be recorded again.
    connection.execute(
        t"""INSERT OR IGNORE INTO main.event_keys SELECT * FROM previous.event_keys
            WHERE length(fingerprint) <= {event_keys.ERASED_FINGERPRINT_BYTES}"""
    )
