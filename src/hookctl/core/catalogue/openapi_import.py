"""Import event types from an OpenAPI document, each with a self-contained schema."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from hookctl.core.catalogue import schemas
from hookctl.core.catalogue.dialect import convert_exclusive_bounds, convert_tuple, get_openapi_dialect, parse_dialect
from hookctl.core.catalogue.documents import (
    Node,
    as_list,
    as_mapping,
    as_string,
    decode_lossless_json,
    make_unique_name,
    resolve_pointer,
    rewrite_schema,
)
from hookctl.core.catalogue.openapi_export import EXPORT_MARKER, ID_KEYWORD, restore_source
from hookctl.core.catalogue.schema_document import SchemaDocument
from hookctl.core.catalogue.types import MAX_DESCRIPTION_LENGTH, NULL, EventType
from hookctl.core.errors import HookctlError, InvalidInput
from hookctl.core.events import payload
from hookctl.core.events.event import check_label

_METHODS = ("post", "put", "patch", "get", "delete", "query")
_ENVELOPE_FIELDS = {
    *("data", "id", "timestamp", "account", "sequence", "resource"),
    *("event_id", "object", "created", "created_at", "createdAt", "occurred_at", "api_version", "livemode"),
    "environment",
}
_TYPE_FIELD = re.compile(r"type|topic|event|(event|webhook|notification|webhookevent)(type|name|code|topic)")
_QUALIFIED_NAME = re.compile(r"[^\W\d][\w-]*([.:][\w-]+)+")
_PATH_PREFIX = re.compile(r"api|v\d+|(web)?hooks?|events?|callbacks?", re.IGNORECASE)


class ImportedWebhook(NamedTuple):
    type: EventType
    is_envelope: bool
    warnings: list[str]


def read_webhooks(document: Any) -> list[ImportedWebhook]:
    section = next((key for key in ("webhooks", "x-webhooks") if key in as_mapping(document)), None)
    if section is None or not isinstance(document[section], dict):
        raise InvalidInput("the file has no `webhooks` or `x-webhooks` mapping", "give an OpenAPI 3 document")
    schema_document = SchemaDocument(document, get_openapi_dialect(document))
    webhooks: dict[str, ImportedWebhook] = {}
    for key, item in document[section].items():
        with _locate_errors(key):
            webhooks[key] = _WebhookReader(schema_document).read_webhook(key, item)
    for key, name in _resolve_collisions({key: webhook.type.name for key, webhook in webhooks.items()}).items():
        with _locate_errors(key):
            webhooks[key].type.name = check_label("type", name)
    return list(webhooks.values())


@contextmanager
def _locate_errors(key: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InvalidInput("it is nested too deep").with_location(f"webhook {key[:255]!r}") from None
    except HookctlError as error:
        raise error.with_location(f"webhook {key[:255]!r}") from None


class _WebhookReader:
    """Reads one webhook of a document."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document.root
        self._is_hookctl_export = EXPORT_MARKER in document.root
        self._get_keywords: Callable[[Node], Node] = dict if self._is_hookctl_export else document.get_keywords
        self._warnings: list[str] = []
        self._fields_cache: dict[int, dict[str, list[Any]]] = {}

    def read_webhook(self, key: str, item: Any) -> ImportedWebhook:
        """Return the event type that the path `item` under `key` describes. Raises `InvalidInput`."""
        item = self._dereference_node(item)
        operations = [item[method] for method in _METHODS if method in item]
        operation = next(iter([*operations, *as_mapping(item.get("additionalOperations")).values()]), None)
        if not isinstance(operation, dict):
            raise InvalidInput("it has no operation, such as `post`")
        media = self._get_media_type(operation)
        schema = media.get("schema")
        examples = [*self._collect_media_examples(media), *self._iterate_schema_examples(schema)]
        fields = self._collect_fields(schema) or {
            field: [] for example in examples[:1] for field in as_mapping(example)
        }
        values = {field: self._get_field_values(field, parts, examples) for field, parts in fields.items()}
        is_envelope = _is_envelope(values, key)
        name = key if self._is_hookctl_export else _choose_name(key, values, is_envelope=is_envelope)
        if is_envelope:
            parts = [part for part in fields["data"] if part != {}]
            schema = {"allOf": parts} if len(parts) > 1 else next(iter(parts), None)
            examples = [example["data"] for example in examples if "data" in as_mapping(example)]
            examples += self._iterate_schema_examples(schema)
        texts = (node.get(field) for node in (operation, item) for field in ("description", "summary"))
        description = next((text for text in texts if isinstance(text, str) and text), "")
        description = description.replace("\0", "")[:MAX_DESCRIPTION_LENGTH]
        event_type = EventType(name, description or None, _encode_json(self._bundle_schema(schema)), NULL)
        schemas.check_event_type(event_type)
        event_type.example = self._select_valid_example(event_type.schema, examples)
        self._check_dialect(self._document.get("jsonSchemaDialect"))
        if schema is None and not self._is_hookctl_export:
            self._warnings.append("no schema was found for its data, so the data will not be checked")
        return ImportedWebhook(event_type, is_envelope, list(dict.fromkeys(self._warnings)))

    def _get_media_type(self, operation: Node) -> Node:
        """Prefer a JSON media type, and then one that has a schema."""
        content = as_mapping(self._dereference_node(operation.get("requestBody")).get("content"))
        if "$ref" in content and "schema" in (content := self._dereference_node(content)):
            return content
        media_types = {name: self._dereference_node(media_type) for name, media_type in content.items()}
        name = max(media_types, key=lambda name: ("json" in name.lower(), "schema" in media_types[name]), default="")
        return media_types.get(name, {})

    def _check_dialect(self, uri: object) -> None:
        if uri is not None and parse_dialect(uri) is None:
            self._warnings.append(f"the dialect {str(uri)[:255]!r} is not supported, and is read as 2020-12")

    def _resolve_reference(self, reference: object) -> Any:
        try:
            return resolve_pointer(self._document, schemas.check_reference(reference))
        except LookupError:
            raise InvalidInput(f"the $ref {reference!r} does not resolve inside the file") from None

    def _dereference_node(self, node: Any) -> Node:
        """Merge the non-schema `node` with the objects that it references."""
        parts = [*self._iterate_included_nodes(node, set(), is_schema=False)]
        return {key: value for part in reversed(parts) for key, value in part.items() if key != "$ref"}

    def _iterate_included_nodes(self, node: Any, visited_ids: set[int], *, is_schema: bool = True) -> Iterator[Node]:
        """Yield `node` and every node that it includes through `$ref` and `allOf`."""
        if isinstance(node, dict) and id(node) not in visited_ids:
            visited_ids.add(id(node))
            node = self._get_keywords(node) if is_schema else node
            yield node
            for part in [
                *([self._resolve_reference(node["$ref"])] if "$ref" in node else []),
                *as_list(node.get("allOf")),
            ]:
                yield from self._iterate_included_nodes(part, visited_ids, is_schema=is_schema)

    def _collect_fields(self, schema: Any) -> dict[str, list[Any]]:
        """Map each property of `schema` to the schemas that it must satisfy."""
        if id(schema) in self._fields_cache:
            return self._fields_cache[id(schema)]
        self._fields_cache[id(schema)] = {}  # an alternative often inherits from the schema that lists it
        fields: dict[str, list[Any]] = {}
        for part in self._iterate_included_nodes(schema, set()):
            for name, field_schema in as_mapping(part.get("properties")).items():
                fields.setdefault(name, []).append(field_schema)
            # If every alternative is an envelope, merge them into one envelope with alternatives for `data`.
            options = [self._collect_fields(option) for option in as_list(part.get("oneOf") or part.get("anyOf"))]
            for name in set.intersection(*map(set, options)) if options else ():
                fields.setdefault(name, []).append({"anyOf": [{"allOf": option[name]} for option in options]})
        self._fields_cache[id(schema)] = fields
        return fields

    def _get_field_values(self, field: str, field_schemas: list[Any], examples: list[Any]) -> _FieldValues:
        enums = []
        samples = [as_mapping(example).get(field) for example in examples]
        for part in (part for schema in field_schemas for part in self._iterate_included_nodes(schema, set())):
            enums.append(_filter_strings([part["const"]] if "const" in part else as_list(part.get("enum"))))
            samples += [part.get("default"), part.get("example"), *as_list(part.get("examples"))]
        # The shortest enum is this webhook's own, where several webhooks share one envelope.
        return _FieldValues(min(filter(None, enums), key=len, default=[]), _filter_strings(samples))

    def _collect_media_examples(self, media: Node) -> list[Any]:
        examples = [media["example"]] if "example" in media else []
        for example in map(self._dereference_node, as_mapping(media.get("examples")).values()):
            examples += [example[key] for key in ("dataValue", "value") if key in example]
            with suppress(msgspec.DecodeError):
                examples.append(decode_lossless_json(as_string(example.get("serializedValue"))))
        return examples

    def _iterate_schema_examples(self, schema: Any) -> Iterator[Any]:
        for part in () if self._is_hookctl_export else self._iterate_included_nodes(schema, set()):
            yield from [part["example"]] if "example" in part else as_list(part.get("examples"))

    def _select_valid_example(self, schema: msgspec.Raw, examples: list[Any]) -> msgspec.Raw:
        validator = None if schema == NULL else schemas.Schema(schema)
        violations = []
        for example in examples:
            if isinstance(example, str) and example.lstrip().startswith("{") and not self._is_hookctl_export:
                with suppress(msgspec.DecodeError):  # the example is JSON inside a string
                    example = decode_lossless_json(example)
            if not (violation := validator and validator.find_violation(bytes(_encode_json(example)))):
                return _encode_json(example)
            violations.append(violation.message)
        self._warnings += [
            f"its example is omitted, because it does not fit the schema: {violation}" for violation in violations[:1]
        ]
        return NULL

    def _bundle_schema(self, schema: Any) -> Any:
        """Return a copy of `schema` with every referenced schema under `$defs`."""
        root_reference = schemas.check_reference(schema["$ref"]) if as_mapping(schema).keys() == {"$ref"} else None
        schema = self._resolve_reference(root_reference) if root_reference else schema
        used_names = dict.fromkeys(as_mapping(as_mapping(schema).get("$defs")))
        names: dict[str, str] = {}
        pending_references: list[str] = []

        def relocate_node(node: Node) -> Node:
            if "$ref" in node:
                reference = schemas.check_reference(node["$ref"])
                if (
                    root_reference
                    and f"{reference}/".startswith(f"{root_reference}/")
                    and (self._is_hookctl_export or reference == root_reference)
                ):
                    node["$ref"] = "#" + reference.removeprefix(root_reference)
                elif reference.removeprefix("#/$defs/") not in as_mapping(as_mapping(schema).get("$defs")):
                    if reference not in names:
                        names[reference] = make_unique_name(reference.rpartition("/")[2], used_names)
                        used_names[names[reference]] = None
                        pending_references.append(reference)
                    node["$ref"] = f"#/$defs/{names[reference]}"
            if self._is_hookctl_export:
                return {"$id" if keyword == ID_KEYWORD else keyword: value for keyword, value in node.items()}
            self._check_dialect(node.get("$schema"))
            return _convert_openapi_keywords(node, self._warnings)

        bundled = rewrite_schema(schema, relocate_node, self._get_keywords)
        # `pending_references` grows during the iteration.
        definitions = {
            names[reference]: rewrite_schema(self._resolve_reference(reference), relocate_node, self._get_keywords)
            for reference in pending_references
        }
        if definitions and isinstance(bundled, dict):
            bundled["$defs"] = as_mapping(bundled.get("$defs")) | definitions
        return restore_source(bundled) if self._is_hookctl_export else bundled


def _is_envelope(fields: dict[str, _FieldValues], key: str) -> bool:
    """Return whether `fields` describe an envelope. A `data` field is not sufficient: a payload may have one too."""
    if "data" not in fields:
        return False
    type_fields = set(filter(_is_type_field, fields))
    for allowed in (fields[field].allowed for field in type_fields):
        if key in allowed or (len(allowed) == 1 and "." in allowed[0]):
            return True
    others = fields.keys() - {"data"}
    return bool(type_fields or "timestamp" in others) and 2 * len(others & _ENVELOPE_FIELDS | type_fields) > len(others)


def _filter_strings(values: list[Any]) -> list[str]:
    return [value for value in values if isinstance(value, str)]


def _encode_json(value: Any) -> msgspec.Raw:
    return msgspec.Raw(payload.compact_json(msgspec.json.encode(value)))


class _FieldValues(NamedTuple):
    """Holds the strings that a document specifies for one top-level payload field."""

    allowed: list[str]  # from `const` or `enum`
    samples: list[str]  # examples and defaults


def _is_type_field(field: str) -> bool:
    return _TYPE_FIELD.fullmatch(_remove_punctuation(field)) is not None


def _choose_name(key: str, fields: dict[str, _FieldValues], *, is_envelope: bool) -> str:
    """Return the event type name that the payload `fields` specify, or else one derived from the webhook's `key`."""
    key_name = _remove_path_syntax(key)
    type_fields = {field: values for field, values in fields.items() if _is_type_field(field)}
    candidates = [name for values in type_fields.values() for name in values.allowed or values.samples]
    candidates += [values.allowed[0] for values in fields.values() if len(values.allowed) == 1]
    if key_name in candidates:
        return key_name
    spellings = {_remove_punctuation(key_name), re.sub(r"(webhook|event)+$", "", _remove_punctuation(key_name))}
    if respelled_name := next((name for name in candidates if name and _remove_punctuation(name) in spellings), None):
        return respelled_name
    constants = [
        values.allowed[0]
        for field, values in type_fields.items()
        if len(values.allowed) == 1 and _is_event_name(values.allowed[0], field, key_name, is_envelope=is_envelope)
    ]
    return max(constants, key=lambda name: bool(_QUALIFIED_NAME.fullmatch(name)), default=key_name)


def _resolve_collisions(names_by_key: dict[str, str]) -> dict[str, str]:
    """Replace each name that several webhooks share, and that is therefore a category, with their unique keys."""
    names = dict(names_by_key)
    while True:
        counts = Counter(names.values())
        colliding_keys = [key for key, name in names.items() if counts[name] > 1 and name != key]
        if not colliding_keys:
            return names
        for key in colliding_keys:
            key_name = _remove_path_syntax(key)
            names[key] = key if names[key] == key_name else key_name


def _is_event_name(constant: str, field: str, key_name: str, *, is_envelope: bool) -> bool:
    if not constant or _remove_punctuation(key_name).startswith(_remove_punctuation(constant)):
        return False  # a category, such as `invoice` for the key `invoice.created`
    if _QUALIFIED_NAME.fullmatch(constant):
        return True
    # Outside an envelope, `type` usually describes the resource and not the event.
    return not _QUALIFIED_NAME.fullmatch(key_name) and (is_envelope or field.lower() != "type")


def _remove_path_syntax(key: str) -> str:
    """Convert `key` to a dotted name if it is a path or URL. Other slashes remain, as in `orders/create`."""
    if not (match := re.fullmatch(r"(?:https?://[^/]*|(?:[A-Z]+ )?(?=[/{]))(.*)", key)):
        return key
    path = re.split(r"[?#]", re.sub(r"\{[^{}]*\}", "", match[1]))[0]
    segments = [segment for segment in path.split("/") if segment]
    while len(segments) > 1 and _PATH_PREFIX.fullmatch(segments[0]):
        del segments[0]
    return ".".join(segments) or key


def _remove_punctuation(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold()


def _convert_openapi_keywords(node: Node, warnings: list[str]) -> Node:
    """Convert the OpenAPI 3.0 keywords of `node`, which 3.1 documents often use too, to JSON Schema 2020-12.

    Its subschemas must already be converted. Each omitted pattern is reported in `warnings`.
    """
    if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")  # without the discriminator, a value may match several alternatives
    convert_tuple(node)
    for keyword in ("$id", "$schema", "discriminator"):  # these refer to the source document
        node.pop(keyword, None)
    for keyword in ("required", "examples"):
        if not isinstance(node.get(keyword, []), list):
            del node[keyword]
    convert_exclusive_bounds(node)
    if "pattern" in node and _warn_if_nonlinear(warnings, node["pattern"]):
        del node["pattern"]
    for pattern in filter(partial(_warn_if_nonlinear, warnings), [*as_mapping(node.get("patternProperties"))]):
        del node["patternProperties"][pattern]
        for keyword in ("additionalProperties", "unevaluatedProperties"):  # they would reject what the pattern allowed
            node.pop(keyword, None)
    if node.pop("nullable", False) is not True:
        return node
    if node.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const"}:
        return {"anyOf": [node, {"type": "null"}]}
    if isinstance(node.get("type"), str) and node["type"] != "null":
        node["type"] = [node["type"], "null"]
    if None not in as_list(node.get("enum", [None])):
        node["enum"] = [*as_list(node["enum"]), None]
    return node


def _warn_if_nonlinear(warnings: list[str], pattern: object) -> bool:
    if is_nonlinear := not schemas.is_linear(pattern):
        warnings.append(f"the pattern {pattern!r} is omitted: it cannot be evaluated in linear time")
    return is_nonlinear
