"""Export the catalogue as an OpenAPI 3.1 document."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from hookctl.core.catalogue.documents import (
    Node,
    as_mapping,
    as_string,
    decode_lossless_json,
    make_unique_name,
    rewrite_schema,
)
from hookctl.core.catalogue.schema_document import SchemaDocument
from hookctl.core.catalogue.types import NULL, EventType
from hookctl.core.errors import InvalidInput

EXPORT_MARKER = "x-hookctl"  # marks a document whose schemas are imported unchanged
ID_KEYWORD = "x-hookctl-id"  # replaces a schema's $id, under which the document's references would not resolve
_SOURCE_KEYWORD = "x-hookctl-source"  # the JSON text of a schema that was converted from an earlier draft


def build_document(types: Iterable[EventType]) -> dict[str, Any]:
    webhooks: dict[str, Any] = {}
    components: dict[str, Any] = {}
    for event_type in types:
        data_schema: dict[str, Any] = {}
        if event_type.schema != NULL:
            key = make_unique_name(event_type.name, components)
            data_schema = {"$ref": f"#/components/schemas/{key}"}
            components[key] = _relocate_schema(_convert_schema(event_type.schema), data_schema["$ref"])
        webhooks[event_type.name] = {"post": _build_operation(event_type, data_schema)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Webhooks", "version": "1"},
        EXPORT_MARKER: True,
        "webhooks": webhooks,
        "components": {"schemas": components},
    }


def restore_source(schema: Any) -> Any:
    """Undo the conversion of an exported `schema`, unless it has been edited since the export."""
    if source := as_string(as_mapping(schema).get(_SOURCE_KEYWORD)):
        with suppress(msgspec.DecodeError):
            if _convert_schema(msgspec.Raw(source)) == schema:
                return decode_lossless_json(source)
        return {keyword: value for keyword, value in schema.items() if keyword != _SOURCE_KEYWORD}
    return schema


def _convert_schema(text: msgspec.Raw) -> Any:
    """Convert to 2020-12, because OpenAPI 3.1 tools reject the syntax of earlier drafts even under `$schema`."""
    schema = SchemaDocument(decode_lossless_json(text))
    with suppress(InvalidInput):  # a stored schema that does not compile is exported unchanged
        if schema.has_earlier_dialect:
            return schema.normalize_schema() | {_SOURCE_KEYWORD: bytes(text).decode()}
    return schema.root


def _relocate_schema(schema: Any, base_reference: str) -> Any:
    def relocate_node(node: Node) -> Node:
        node = {ID_KEYWORD if keyword == "$id" else keyword: value for keyword, value in node.items()}
        return node | {"$ref": base_reference + node["$ref"][1:]} if "$ref" in node else node

    return rewrite_schema(schema, relocate_node)


def _build_operation(event_type: EventType, data_schema: dict[str, Any]) -> dict[str, Any]:
    properties = {
        "id": {"type": "string"},
        "type": {"type": "string", "const": event_type.name},
        "timestamp": {"type": "string", "format": "date-time"},
        "account": {"type": "string"},
        "sequence": {"type": "integer", "format": "int64"},
        "resource": {"type": "string"},
        "data": data_schema,
    }
    required = [name for name in properties if name != "resource"]
    media: dict[str, Any] = {"schema": {"type": "object", "required": required, "properties": properties}}
    if event_type.example != NULL:
        media["example"] = {
            "id": "evt_example",
            "type": event_type.name,
            "timestamp": "2027-01-01T00:00:00Z",
            "account": "default",
            "sequence": 1,
            "data": decode_lossless_json(event_type.example),
        }
    return {
        **({"description": event_type.description} if event_type.description else {}),
        "requestBody": {"required": True, "content": {"application/json": media}},
        "responses": {"2XX": {"description": "The webhook was received."}},
    }
