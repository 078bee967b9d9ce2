"""Digests of idempotency keys and fingerprints of content, which remain after an event is pruned or erased."""

import hashlib
import re
from collections.abc import Sequence

import msgspec

from hookctl.core.events.event import ValidatedEvent
from hookctl.store.db.connection import Connection, Row

# Erasure truncates a fingerprint to this length, at which the collision probability is 1 in 2**32.
ERASED_FINGERPRINT_BYTES = 4

_COLUMNS = "account, digest, event_id, sequence, fingerprint"
_LOOKUP_COLUMNS = {"key_account": "TEXT", "key_digest": "TEXT"}
_SELECT_KEYS = f"SELECT {_COLUMNS} FROM batch CROSS JOIN event_keys WHERE (account, digest) = (key_account, key_digest)"
_OUTBOX_KEY_PATTERN = re.compile(r"outbox:([0-9]{12}):")


class HashedKey(msgspec.Struct, gc=False):
    identity: tuple[str, str]  # the account, and the digest of the key
    fingerprint: bytes


def hash_keys(events: Sequence[ValidatedEvent]) -> list[HashedKey | None]:
    """Return the digest and the fingerprint of each of `events`, or None for one without a key."""
    return [
        None
        if (key := event.key) is None
        else HashedKey(
            (event.account, hash_key(event.account, key)), salt_fingerprint(event.compute_fingerprint(), key)
        )
        for event in events
    ]


def fetch_keys(connection: Connection, keys: Sequence[HashedKey | None]) -> list[Row]:
    """Return the rows of the `keys` that are stored. Their accounts must be locked. The statement can be deferred."""
    return connection.fetch_batch(_LOOKUP_COLUMNS, [key.identity for key in keys if key], _SELECT_KEYS)


def insert_keys(connection: Connection, rows: Sequence[Row]) -> None:
    connection.insert_rows("event_keys", _COLUMNS, rows)


def hash_key(account: str, key: str) -> str:
    """Return the digest of `key`. An outbox row number is kept as a prefix, for index locality of a relay's batch."""
    digest = hashlib.sha256(f"{account}\n{key}".encode()).hexdigest()[:32]
    return match[1] + digest if key.startswith("outbox:") and (match := _OUTBOX_KEY_PATTERN.match(key)) else digest


def salt_fingerprint(fingerprint: bytes, key: str) -> bytes:
    """Salt `fingerprint` with `key`, which is not stored, so that the table cannot confirm a guess of the content."""
    return hashlib.sha256(fingerprint + key.encode()).digest()[:16]
