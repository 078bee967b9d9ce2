"""Flatten a schema into a list of fields for display."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from hookctl.core.catalogue.documents import Node, as_list, as_mapping, as_string, decode_lossless_json
from hookctl.core.catalogue.schema_document import SchemaDocument

MAX_FIELD_COUNT = 200
_MAX_DEPTH = 8
_MAX_STEPS = 20_000  # references can expand a small schema without bound
_MAX_ENUM_VALUES = 12
_MAX_VALUE_LENGTH = 60


class SchemaField(NamedTuple):
    path: str  # such as lines[].amount
    type: str
    required: bool  # whenever its parent is present
    description: str | None


class _Subschema(NamedTuple):
    node: Node
    is_unconditional: bool  # false if `node` is one of several alternatives


def list_schema_fields(schema: msgspec.Raw) -> list[SchemaField]:
    """Return the fields of `schema` in pre-order. A recursive type is expanded once."""
    root = decode_lossless_json(bytes(schema) or b"null")
    return list(islice(_FieldCollector(root).iterate_fields([root], "", ()), MAX_FIELD_COUNT))


class _FieldCollector:
    def __init__(self, root: Any) -> None:
        self._document = SchemaDocument(root)
        self._step_count = 0

    def iterate_fields(self, schemas: list[Any], path: str, ancestors: tuple[set[int], ...]) -> Iterator[SchemaField]:
        """Yield the fields of `schemas` under `path`. `ancestors` has the ids of each enclosing level's containers."""
        subschemas = [
            subschema
            for subschema in self._expand_schemas(schemas)
            if not any(id(subschema.node) in level for level in ancestors)
        ]
        if len(ancestors) >= _MAX_DEPTH or not subschemas:
            return
        ancestors = (*ancestors, {id(node) for node, _ in subschemas if "properties" in node or "items" in node})
        schemas_by_name: dict[str, list[Any]] = {}
        for node, _ in subschemas:
            for name, schema in as_mapping(node.get("properties")).items():
                schemas_by_name.setdefault(name, []).append(schema)
        required = {
            str(name)
            for node, is_unconditional in subschemas
            if is_unconditional
            for name in as_list(node.get("required"))
        }
        for name, field_schemas in schemas_by_name.items():
            if self._step_count >= _MAX_STEPS:
                return
            nodes = [node for node, _ in self._expand_schemas(field_schemas)]
            field_path = f"{path}.{name}" if path else name
            description = next(filter(None, (as_string(node.get("description")) for node in nodes)), None)
            if False not in field_schemas:
                yield SchemaField(field_path, self._format_type(nodes), name in required, description)
                yield from self.iterate_fields(field_schemas, field_path, ancestors)
        nodes = [node for node, _ in subschemas]
        yield from self.iterate_fields(_get_subschemas(nodes, "items"), f"{path}[]", ancestors)
        yield from self.iterate_fields(
            _get_subschemas(nodes, "additionalProperties"), f"{path}.*" if path else "*", ancestors
        )

    def _expand_schemas(self, schemas: list[Any]) -> list[_Subschema]:
        """Return `schemas` and all the schemas that they reference or are composed of."""
        subschemas_by_id: dict[int, _Subschema] = {}
        stack = [(schema, True) for schema in reversed(schemas)]
        while stack and self._step_count < _MAX_STEPS:
            self._step_count += 1
            node, is_unconditional = stack.pop()
            if isinstance(node, dict) and id(node) not in subschemas_by_id:
                node_id = id(node)
                node = self._document.get_keywords(node)
                subschemas_by_id[node_id] = _Subschema(node, is_unconditional)
                options = [*as_list(node.get("anyOf")), *as_list(node.get("oneOf"))]
                is_only_option = sum(option != {"type": "null"} for option in options) == 1
                stack += [(option, is_unconditional and is_only_option) for option in reversed(options)]
                stack += [
                    (conjunct, is_unconditional)
                    for conjunct in reversed([*self._document.get_targets(node), *as_list(node.get("allOf"))])
                    if conjunct
                ]
        return list(subschemas_by_id.values())

    def _format_type(self, nodes: list[Node], depth: int = 0) -> str:
        names = [name for node in nodes for name in _get_type_names(node)]
        values = [
            value for node in nodes for value in ([node["const"]] if "const" in node else as_list(node.get("enum")))
        ]
        if values:  # the values are more specific than the type of the schema that lists them
            enum_type_names = {
                name for node in nodes if "const" in node or "enum" in node for name in _get_type_names(node)
            }
            texts = [_format_literal(value) for value in values[:_MAX_ENUM_VALUES]] + ["…"] * (
                len(values) > _MAX_ENUM_VALUES
            )
            names = texts + [name for name in names if name not in enum_type_names]
        labels = {}
        if (
            "array" in names
            and depth < 2
            and (items := [node for node, _ in self._expand_schemas(_get_subschemas(nodes, "items"))])
        ):
            item_type = self._format_type(items, depth + 1)
            labels["array"] = f"array of ({item_type})" if " | " in item_type else f"array of {item_type}"
        if string_format := next(filter(None, (as_string(node.get("format")) for node in nodes)), None):
            labels["string"] = f"string ({string_format[:_MAX_VALUE_LENGTH]})"
        return " | ".join(dict.fromkeys(labels.get(name, name) for name in names)) or "any"


def _get_type_names(node: Node) -> list[str]:
    if declared_type := node.get("type"):
        return [str(name) for name in (declared_type if isinstance(declared_type, list) else [declared_type])]
    return ["object"] if "properties" in node else ["array"] if "items" in node else []


def _get_subschemas(nodes: list[Node], keyword: str) -> list[Node]:
    return [node[keyword] for node in nodes if isinstance(node.get(keyword), dict)]


def _format_literal(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"
