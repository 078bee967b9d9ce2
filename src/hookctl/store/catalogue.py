"""The catalogue of event types. Each change stores a new version in `meta`, which every write already reads."""

import secrets
from collections.abc import Sequence

import msgspec

from hookctl.core.catalogue.types import EventType, format_suggestion, get_pattern_warnings
from hookctl.core.catalogue.validation import Catalogue
from hookctl.core.errors import NotFound
from hookctl.core.events.event import ALERTS_ACCOUNT, check_label
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
lazy from hookctl.core.catalogue.path_warnings import get_path_warnings

_EMPTY_CATALOGUE = Catalogue(None, False, {})

_VERSION_KEY = "catalogue"
_STRICT_KEY = "catalogue_strict"
_SELECT_TYPES = t"SELECT name, description, data_schema, example FROM event_types"
_MAX_CACHED_STORES = 64

_catalogue_cache: dict[str, Catalogue] = {}  # by store address


def get_cached_catalogue(db: Database) -> Catalogue:
    return _catalogue_cache.get(db.address, _EMPTY_CATALOGUE)


def is_current(connection: Connection, catalogue: Catalogue) -> bool:
    """Return whether `catalogue` has the stored version. Requires a write transaction, and runs no query."""
    return connection.initial_meta.get(_VERSION_KEY) == catalogue.version


def load_catalogue(db: Database) -> Catalogue:
    with db.read() as connection:  # one statement, so that the version and the types come from one snapshot
        rows = connection.fetch_all(
            t"""SELECT 0, name, value FROM meta WHERE name IN ({_VERSION_KEY}, {_STRICT_KEY})
                UNION ALL SELECT 1, name, data_schema FROM event_types"""
        )
    meta = {name: value for is_type, name, value in rows if not is_type}
    schemas = {name: msgspec.Raw(value) for is_type, name, value in rows if is_type}
    if len(_catalogue_cache) >= _MAX_CACHED_STORES:
        _catalogue_cache.clear()
    catalogue = _catalogue_cache[db.address] = Catalogue(meta.get(_VERSION_KEY), meta.get(_STRICT_KEY) == "on", schemas)
    return catalogue


def find_type(db: Database, name: str) -> EventType | None:
    with db.read() as connection:
        row = connection.fetch_one(t"{_SELECT_TYPES} WHERE name = {name}")
    return _build_event_type(*row) if row else None


def get_type(db: Database, name: str) -> EventType:
    if event_type := find_type(db, check_label("type", name)):
        return event_type
    cause = f"the type {name!r} is not in the catalogue{format_suggestion(name, list_names(db))}"
    raise NotFound(cause, code="type_not_found", field="type")


def fetch_page(db: Database, after: str, limit: int) -> list[EventType]:
    with db.read() as connection:
        row_limit = limit if limit > 0 else 2**31 - 1
        return connection.fetch_rows(
            _build_event_type, t"{_SELECT_TYPES} WHERE name > {after} ORDER BY name LIMIT {row_limit}"
        )


def list_names(db: Database) -> list[str]:
    with db.read() as connection:
        return connection.fetch_column("SELECT name FROM event_types ORDER BY name")


def get_endpoint_warnings(
    db: Database, account: str, patterns: Sequence[str], filter_text: str | None, body: str
) -> list[str]:
    """Report the patterns, filter paths and template paths that no type matches. Alerts are not in the catalogue."""
    if account == ALERTS_ACCOUNT or not (catalogue := _load_if_changed(db)).names:
        return []
    warnings = get_pattern_warnings(patterns, sorted(catalogue.names))
    if filter_text or "{" in body:
        warnings += get_path_warnings(catalogue, patterns, filter_text, body)
    return warnings


def _load_if_changed(db: Database) -> Catalogue:
    with db.read() as connection:
        version = connection.get_meta(_VERSION_KEY)
    if version is None:
        return _EMPTY_CATALOGUE
    return catalogue if (catalogue := get_cached_catalogue(db)).version == version else load_catalogue(db)


def save_types(db: Database, types: Sequence[EventType], *, remove: Sequence[str] = ()) -> None:
    rows = [
        (event_type.name, event_type.description, bytes(event_type.schema).decode(), bytes(event_type.example).decode())
        for event_type in types
    ]
    deleted_names = [*remove, *(event_type.name for event_type in types)]
    with db.write() as connection:
        _update_version(connection)
        connection.execute(t"DELETE FROM event_types WHERE name IN ({deleted_names:list})")
        connection.insert_rows("event_types", "name, description, data_schema, example", rows)


def is_strict(db: Database) -> bool:
    with db.read() as connection:
        return connection.get_meta(_STRICT_KEY) == "on"


def set_strict(db: Database, is_enabled: bool) -> None:
    with db.write() as connection:
        _update_version(connection)
        connection.set_meta(_STRICT_KEY, "on" if is_enabled else "off")


def _update_version(connection: Connection) -> None:
    """Store a new version. Call this first in a transaction, because the row's lock serializes catalogue changes."""
    connection.set_meta(_VERSION_KEY, secrets.token_hex(8))
    # Invalidate the cached catalogue for an emit in this transaction.
    connection.initial_meta = {**connection.initial_meta, _VERSION_KEY: "changing"}


def _build_event_type(name: str, description: str, schema: str, example: str) -> EventType:
    return EventType(name, description, msgspec.Raw(schema), msgspec.Raw(example))
