"""Validate events against the catalogue. The schema library is imported only for a type that has a schema."""

from array import array
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from hookctl.core.catalogue.types import NULL, format_suggestion
from hookctl.core.errors import ErrorLocation, InvalidInput
from hookctl.core.events.event import ALERTS_ACCOUNT, ValidatedEvent
lazy from hookctl.core.catalogue.documents import decode_lossless_json
lazy from hookctl.core.catalogue.schema_document import SchemaDocument
lazy from hookctl.core.catalogue.schemas import Schema

_MAX_SUGGESTIONS = 20
_MAX_DISTINCT_MISMATCHES = 20_000


class Mismatch(NamedTuple):
    type: str
    is_known_type: bool
    field: str
    message: str
    summary: str  # used in alerts, so it contains no event data
    is_unchecked: bool = False  # the schema does not compile, so strict mode accepts the event

    def make_rejection_error(self, location: ErrorLocation | None) -> InvalidInput:
        """Return the error with which strict mode rejects the event at `location`."""
        code = "schema_mismatch" if self.is_known_type else "unknown_type"
        error = InvalidInput(self.message, "the catalogue is strict", code=code, field=self.field)
        return error.with_location(location) if location else error


_GENERIC_MISMATCH = Mismatch(
    "", False, "type", "the event does not fit the catalogue", "the event does not fit the catalogue"
)


class Catalogue:
    """Holds one `version` of the catalogue, or None as the version if there are no types.

    Versions are random, so they also distinguish databases.
    """

    def __init__(self, version: str | None, strict: bool, schemas: Mapping[str, msgspec.Raw]) -> None:
        self.version = version
        self.strict = strict
        self.names = schemas.keys()
        self._schemas = schemas
        self._compiled: dict[str, Schema | Mismatch] = {}
        self._documents: dict[str, SchemaDocument] = {}

    def get_schema_document(self, type_name: str) -> SchemaDocument:
        """Return the cached, parsed schema of `type_name`."""
        if type_name not in self._documents:
            self._documents[type_name] = SchemaDocument(decode_lossless_json(self._schemas[type_name]))
        return self._documents[type_name]

    def validate_data(self, event: ValidatedEvent) -> Mismatch | None:
        """Return how `event` violates the schema of its type, or None if it is valid or there is no schema."""
        if (schema := self._compiled.get(event.type)) is None:
            if self._schemas[event.type] == NULL:
                return None
            schema = self._compiled[event.type] = self._compile_schema(event.type)
        if isinstance(schema, Mismatch):
            return schema
        if (violation := schema.find_violation(event.data)) is None:
            return None
        prefix = f"the data does not fit the schema of {event.type!r}: "
        return Mismatch(event.type, True, violation.path, prefix + violation.message, prefix + violation.summary)

    def _compile_schema(self, type_name: str) -> Schema | Mismatch:
        """Compile the schema of `type_name`, or return an unchecked `Mismatch` if that fails.

        Another version of jsonschema-rs may have accepted a stored schema that this one rejects.
        """
        try:
            return Schema(self._schemas[type_name])
        except InvalidInput as error:
            message = f"the schema of {type_name!r} cannot be compiled, so the data was not checked: {error.cause}"
            return Mismatch(type_name, True, "data", message, message, is_unchecked=True)


class MismatchScan:
    """Iterates over the `Mismatch` or None of each event. It stores two bytes per event, so a file fits in memory."""

    def __init__(self, catalogue: Catalogue, events: Iterable[ValidatedEvent]) -> None:
        self._catalogue = catalogue
        self._unknown_type_mismatches: dict[str, Mismatch] = {}
        self._index_by_mismatch: dict[Mismatch | None, int] = {None: 0, _GENERIC_MISMATCH: 1}
        indexes = array("H", map(self._get_mismatch_index, events))
        self.has_warnings = any(indexes) and any(
            mismatch and (mismatch.is_unchecked or not catalogue.strict) for mismatch in self._index_by_mismatch
        )
        self.mismatch_iterator = map([*self._index_by_mismatch].__getitem__, indexes)

    def _get_mismatch_index(self, event: ValidatedEvent) -> int:
        if event.account == ALERTS_ACCOUNT:
            return 0
        is_known = event.type in self._catalogue.names
        if (
            mismatch := self._catalogue.validate_data(event)
            if is_known
            else self._get_unknown_type_mismatch(event.type)
        ) is None:
            return 0
        if len(self._index_by_mismatch) < _MAX_DISTINCT_MISMATCHES or mismatch.is_unchecked:
            self._index_by_mismatch.setdefault(mismatch, len(self._index_by_mismatch))
        return self._index_by_mismatch.get(mismatch, 1)

    def _get_unknown_type_mismatch(self, name: str) -> Mismatch:
        if mismatch := self._unknown_type_mismatches.get(name):
            return mismatch
        message = f"the type {name!r} is not in the catalogue"
        if len(self._unknown_type_mismatches) >= _MAX_SUGGESTIONS:
            return Mismatch(name, False, "type", message, message)
        message += format_suggestion(name, self._catalogue.names)
        return self._unknown_type_mismatches.setdefault(name, Mismatch(name, False, "type", message, message))
