"""The result of a restore."""

import msgspec

REPEAT_WARNING = "Repeat any erasure, token or portal revocation, secret rotation or endpoint deletion made since {}."


class Reapplied(msgspec.Struct, kw_only=True):
    """The changes made after the backup that were applied to it again."""

    erasures: int = 0
    erased_events: int = 0
    revoked_tokens: int = 0  # includes portal links and sessions
    rotated_endpoints: list[str] = []
    disabled_endpoints: list[str] = []


class Restored(msgspec.Struct, kw_only=True):
    store: str
    sequences_above: int
    previous: str | None = None  # a copy of the store that was replaced
    reapplied: Reapplied = msgspec.field(default_factory=Reapplied)
    warnings: list[str] = []
