"""Encryption of credentials at rest: AES-256-GCM under HOOKCTL_KEY, bound to the row they belong to."""

import base64
import hmac
import os
import re
from functools import cached_property

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hookctl.core.errors import StoreError
from hookctl.store.db.connection import Connection

_PLAINTEXT_PREFIX = b"\x00"
_ENCRYPTED_PREFIX = b"\x01"
_NONCE_BYTES = 12
_KEY_PATTERN = re.compile(r"hkey_([\w-]{43})=?", re.ASCII)


def generate_key() -> str:
    return "hkey_" + base64.urlsafe_b64encode(os.urandom(32)).decode().rstrip("=")


def lock_key(connection: Connection, *, to_change: bool) -> None:
    """Lock the key until the transaction ends, so that nothing is encrypted with a key that is being replaced.

    Inbox writes also use the `endpoints` table lock: an endpoint update already holds it, and a second could deadlock.
    """
    if connection.is_postgres:
        connection.execute(t"LOCK TABLE hookctl.endpoints IN {'EXCLUSIVE' if to_change else 'ROW SHARE':raw} MODE")


def _has_plaintext_secrets(connection: Connection) -> bool:
    """Return whether any secret is unencrypted. The inbox is large, so check only its oldest row."""
    return bool(
        connection.fetch_one(t"SELECT 1 FROM endpoints WHERE substr(credentials, 1, 1) = {_PLAINTEXT_PREFIX} LIMIT 1")
        or connection.fetch_value("SELECT substr(head, 1, 1) FROM inbox ORDER BY id LIMIT 1") == _PLAINTEXT_PREFIX
    )


class CredentialCipher:
    def __init__(self, key: str | None, variable: str = "HOOKCTL_KEY") -> None:
        self.key = (os.environ.get(variable, "") if key is None else key).strip()
        self._variable_name = variable

    @property
    def key_id(self) -> str | None:
        """A fingerprint that identifies the key without revealing it."""
        return hmac.digest(self._decode_key(), b"key id", "sha256").hex()[:16] if self.key else None

    def check_key(self, connection: Connection) -> None:
        """Raise `StoreError` if the key is missing or wrong, or if it is set while some secrets are unencrypted."""
        if self.key_id != (stored_key_id := connection.get_meta("key_id")) and stored_key_id:
            raise self._create_key_error()
        if self.key and _has_plaintext_secrets(connection):
            cause = "HOOKCTL_KEY is set, but this store has secrets that are not encrypted"
            raise StoreError(cause, "encrypt them first", code="secrets_plain")

    def register_key(self, connection: Connection) -> None:
        """Check and lock the key before `encrypt`. The first key used is saved, so that no later write is plaintext."""
        if self.key and not connection.get_meta("key_id"):
            self.check_key(connection)  # First without the lock, so that a rejection blocks no other transaction.
            lock_key(connection, to_change=True)
            self.check_key(connection)
            self.save_key_id(connection)
        lock_key(connection, to_change=False)
        if connection.get_meta("key_id") != self.key_id:
            raise self._create_key_error()

    def save_key_id(self, connection: Connection) -> None:
        """Save this key's id as the store's. The caller must have called `lock_key`."""
        connection.set_meta("key_id", self.key_id)

    def encrypt(self, plaintext: bytes, row_id: str) -> bytes:
        if not self.key:
            return _PLAINTEXT_PREFIX + plaintext
        nonce = os.urandom(_NONCE_BYTES)
        return _ENCRYPTED_PREFIX + nonce + self._cipher.encrypt(nonce, plaintext, row_id.encode())

    def decrypt(self, stored_value: bytes, row_id: str) -> bytes:
        if stored_value.startswith(_PLAINTEXT_PREFIX):
            return stored_value[1:]
        if not self.key:
            raise self._create_key_error()

        nonce = stored_value[1 : 1 + _NONCE_BYTES]
        ciphertext = stored_value[1 + _NONCE_BYTES :]
        try:
            return self._cipher.decrypt(nonce, ciphertext, row_id.encode())
        except InvalidTag:
            raise self._create_key_error() from None

    @cached_property
    def _cipher(self) -> AESGCM:
        return AESGCM(self._decode_key())

    def _decode_key(self) -> bytes:
        if not (match := _KEY_PATTERN.fullmatch(self.key)):
            raise StoreError(
                f"{self._variable_name} does not hold a key", "a key starts with hkey_", code="key_malformed"
            )
        return base64.urlsafe_b64decode(match[1] + "=")

    def _create_key_error(self) -> StoreError:
        if self.key:
            return StoreError("HOOKCTL_KEY is not the key that encrypted this store", "set it to that key")
        return StoreError("this store's secrets are encrypted, and HOOKCTL_KEY is not set", "set it to the store's key")
