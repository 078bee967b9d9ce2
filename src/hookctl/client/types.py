"""Implement `hooks.types`."""

import builtins
from contextlib import nullcontext

import msgspec

from hookctl.client.context import ClientContext
from hookctl.client.files.reading import File
from hookctl.client.operation import deny_by_default, operation
from hookctl.core.catalogue.types import MAX_DESCRIPTION_LENGTH, NULL, EventType, TypeChange
from hookctl.core.errors import InvalidInput, parse_field
from hookctl.core.events import payload
from hookctl.core.events.event import check_label
from hookctl.core.limits import check_size
from hookctl.core.roles import READERS
lazy from hookctl.client.files import openapi_file
lazy from hookctl.core.catalogue import openapi_export, openapi_import, schemas
lazy from hookctl.store import catalogue


@deny_by_default
class Types:
    """Manage the store's catalogue of event types, which every account can read."""

    def __init__(self, context: ClientContext) -> None:
        self._context = context

    @operation(retry_safe=True, audit="type.saved")
    def add(
        self, name: str, *, description: str | None = None, schema: object = None, example: object = None
    ) -> EventType:
        """Create or update the event type `name`, and return it. An omitted argument keeps its current value.

        `description` is text, `schema` is a JSON Schema for an event's `data`, and `example` is such data. `bytes` are
        read as JSON text. Raise `InvalidInput` for an invalid value.
        """
        db = self._context.db
        check_label("type", name, "name")
        if not isinstance(description, str | None) or "\0" in (description or ""):
            raise InvalidInput("the description must be text, with no NUL", field="description")
        db.suppress_missing_message()
        event_type = catalogue.find_type(db, name) or EventType(name, None, NULL, NULL)
        if description is not None:
            event_type.description = check_size("description", description, MAX_DESCRIPTION_LENGTH) or None
        for field, value in ("schema", schema), ("example", example):
            if value is not None:
                setattr(event_type, field, msgspec.Raw(parse_field(field, payload.to_json, value)))
        schemas.check_event_type(event_type)
        catalogue.save_types(db, [event_type])
        return event_type

    @operation(roles=READERS, retry_safe=True)
    def list(self, *, limit: int = 0, cursor: str | None = None) -> builtins.list[EventType]:
        """Return up to `limit` event types (0 for all), sorted by name, after the name `cursor`."""
        return catalogue.fetch_page(self._context.db, "" if cursor is None else check_label("cursor", cursor), limit)

    @operation(roles=READERS, retry_safe=True)
    def names(self) -> builtins.list[str]:
        """Return the names of all event types."""
        return catalogue.list_names(self._context.db)

    @operation(roles=READERS, retry_safe=True)
    def show(self, name: str) -> EventType:
        """Return the event type `name`. Raise `NotFound` if it is unknown."""
        return catalogue.get_type(self._context.db, name)

    @operation(roles=READERS, retry_safe=True)
    def example(self, name: str) -> bytes:
        """Return the example of the type `name` as JSON text for `emit`. Raise `InvalidInput` if it has none."""
        if (example := self.show(name).example) == NULL:
            raise InvalidInput(f"the type {name!r} has no example", code="example_missing", field="type")
        return bytes(example)

    @operation(retry_safe=True, audit="type.removed")
    def remove(self, name: str, *, dry_run: bool = False) -> EventType:
        """Remove the type `name` unless `dry_run`, and return it. Its events are kept. Raise `NotFound` if unknown."""
        event_type = self.show(name)
        if not dry_run:
            catalogue.save_types(self._context.db, [], remove=[name])
        return event_type

    @operation(retry_safe=True, audit="catalogue.strict_mode_set")
    def strict(self, on: bool | None = None) -> bool:
        """Set strict mode to `on` unless it is None, and return the mode. Raise `InvalidInput` for another type.

        In strict mode, an event that does not conform to the catalogue is rejected instead of sent with a warning.
        """
        if not isinstance(on, bool | None):
            raise InvalidInput("strict is True or False", field="on")
        if on is not None:
            catalogue.set_strict(self._context.db, on)
        return catalogue.is_strict(self._context.db)

    @operation(audit="catalogue.imported")
    def import_(self, file: File, *, dry_run: bool = False, prune: bool = False) -> builtins.list[TypeChange]:
        """Import the webhooks of the OpenAPI document `file` atomically, and return the changes.

        `prune` removes the types that the document lacks. `dry_run` saves nothing. Raise `InvalidInput` if the
        document is invalid.
        """
        db = self._context.db
        webhooks = openapi_import.read_webhooks(openapi_file.load_document(file))
        with nullcontext() if dry_run else db.write():
            existing_types = {event_type.name: event_type for event_type in self.list()}
            changes = []
            changed_types = []
            for new_type, envelope, warnings in webhooks:
                change = TypeChange(action="unchanged", name=new_type.name, envelope=envelope, warnings=warnings)
                if (old_type := existing_types.pop(new_type.name, None)) != new_type:
                    change.action = "update" if old_type else "create"
                    changed_types.append(new_type)
                changes.append(change)
            removed_names = [*existing_types] if prune else []
            if not dry_run and (changed_types or removed_names):
                catalogue.save_types(db, changed_types, remove=removed_names)
        return changes + [TypeChange(action="delete", name=name) for name in removed_names]

    @operation(roles=READERS, retry_safe=True)
    def export(self, *, as_json: bool = False) -> str:
        """Return the catalogue as an OpenAPI 3.1 document, in YAML unless `as_json`."""
        return openapi_file.dump_document(openapi_export.build_document(self.list()), as_json=as_json)
