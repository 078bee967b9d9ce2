"""Compile JSON Schemas and validate data, with no remote references and only linear-time regular expressions."""

import json
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import jsonschema_rs
import msgspec

from hookctl.core.catalogue.dialect import parse_dialect
from hookctl.core.catalogue.documents import (
    SAME_INSTANCE_KEYWORDS,
    Node,
    as_mapping,
    as_string,
    resolve_pointer,
    rewrite_schema,
)
from hookctl.core.catalogue.schema_document import JSON_TYPES, SchemaDocument
from hookctl.core.catalogue.types import MAX_SCHEMA_BYTES, NULL, EventType
from hookctl.core.errors import InvalidInput, TooLarge

# The validator's messages for these ignore the mask, quote the rewritten schema, or cannot follow a path.
_UNUSABLE_MESSAGE_KEYWORDS = {"propertyNames", "additionalItems", "unevaluatedItems", "not", "contains"}
_MAX_MESSAGE_LENGTH = 300

_decode = msgspec.json.Decoder().decode
_MAX_EVALUATIONS = 100_000
_ALTERNATIVE_KEYWORDS = ("anyOf", "oneOf")
_GUARDS_KEYWORD = "x-hookctl-guards"  # a temporary keyword, which `rewrite_schema` does not descend into


class Violation(NamedTuple):
    path: str
    message: str
    summary: str  # contains no keys or values from the data


class Schema:
    def __init__(self, text: msgspec.Raw) -> None:
        """Raise `InvalidInput` if `text` does not compile, or exceeds the evaluation limit."""
        self._text = bytes(text)
        try:
            normalized = self._normalize_schema()
            _check_evaluation_cost(normalized)
        except RecursionError:
            raise InvalidInput("the schema's references are nested too deep", field="schema") from None
        self._validator = _compile_or_raise(normalized)

    def find_violation(self, data: bytes) -> Violation | None:
        """Return the first violation in the JSON text `data`, or None if it is valid."""
        value = _parse_json(data)
        try:
            if self._validator.is_valid(value):
                return None
            self._explainer.validate(value)
        except jsonschema_rs.ValidationError as error:
            return _describe_error(error)
        except ValueError:
            return Violation("data", *["data has a value that cannot be checked"] * 2)
        return Violation("data", *["data violates the schema"] * 2)

    def _normalize_schema(self) -> Any:
        return SchemaDocument(_parse_json(self._text)).normalize_schema()

    @cached_property
    def _explainer(self) -> jsonschema_rs.Validator:
        try:
            return _compile_validator(_build_explainer_schema(self._normalize_schema()))
        except ValueError, RecursionError:  # the explainer is nested deeper than the original schema
            return _compile_validator(True)


def check_event_type(event_type: EventType) -> None:
    """Raise `InvalidInput` unless the schema of `event_type` is valid and its example satisfies it."""
    if event_type.schema == NULL:
        return
    if len(event_type.schema) > MAX_SCHEMA_BYTES:
        raise TooLarge("the schema is over the limit of 1 MiB", field="schema")
    if not isinstance(root := _parse_json(bytes(event_type.schema)), dict | bool):
        raise InvalidInput("the schema must be a JSON object", field="schema")
    # Compiling in the original layout covers unreferenced definitions, and reports the author's own paths.
    root = {keyword: value for keyword, value in root.items() if keyword != "$id"} if isinstance(root, dict) else root
    _compile_or_raise(rewrite_schema(root, _check_node, SchemaDocument(root).get_keywords))
    schema = Schema(event_type.schema)
    if event_type.example != NULL and (violation := schema.find_violation(bytes(event_type.example))):
        raise InvalidInput(f"the example does not fit the schema: {violation.message}", field="example")


def is_linear(pattern: object) -> bool:
    try:
        _compile_validator({"pattern": pattern})
    except ValueError:
        return False
    return True


def check_reference(reference: object) -> str:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        cause = (
            f"the $ref {str(reference)[:_MAX_MESSAGE_LENGTH]!r} is not a path inside the file, and nothing is fetched"
        )
        raise InvalidInput(cause, "bundle the referenced schema, and refer to it as #/…", field="schema")
    return reference


def _check_node(node: Node) -> Node:
    """Check the restrictions that hookctl adds to JSON Schema, and return `node` without its references."""
    check_reference(node.pop("$ref", "#"))
    node.pop("$dynamicRef", None)
    if "$schema" in node and parse_dialect(uri := node.pop("$schema")) is None:
        cause = f"the $schema {str(uri)[:_MAX_MESSAGE_LENGTH]!r} is not valid"
        raise InvalidInput(cause, "declare draft 4, 6, 7, 2019-09 or 2020-12, or omit it", field="schema")
    if not as_string(node.pop("$id", "#")).startswith("#"):  # a fragment does not change the base URI
        raise InvalidInput("only the root of a schema may have an $id", "refer to its parts as #/…", field="schema")
    if isinstance(node.get("items"), list):
        cause = "the schema is not valid: in JSON Schema 2020-12, a tuple is `prefixItems`, not an array in `items`"
        raise InvalidInput(cause, "rename it, or declare an earlier draft in $schema", field="schema")
    if "pattern" in node and not is_linear(node["pattern"]):
        cause = f"the pattern {str(node['pattern'])[:_MAX_MESSAGE_LENGTH]!r} cannot be used"
        raise InvalidInput(cause, "write a regular expression with no look-around or back-reference", field="schema")
    return node


def _compile_or_raise(schema: Any) -> jsonschema_rs.Validator:
    try:
        return _compile_validator(schema)
    except ValueError as error:
        cause = _describe_error(error, "schema").message if isinstance(error, jsonschema_rs.ValidationError) else error
        raise InvalidInput(f"the schema is not valid: {cause}", field="schema") from None


def _compile_validator(schema: Any) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator(
        schema, offline=True, pattern_options=jsonschema_rs.RegexOptions(), validate_formats=False, mask="the value"
    )


def _parse_json(text: bytes) -> Any:
    try:
        return _decode(text)
    except msgspec.DecodeError:  # a number too large for a float
        return json.loads(text, parse_float=Decimal, parse_int=Decimal)


def _describe_error(error: jsonschema_rs.ValidationError, root: str = "data") -> Violation:
    segments = list(error.instance_path)
    rule = error.kind.name
    kinds = jsonschema_rs.ValidationErrorKind
    declared_segments = [
        segment if segment in error.evaluation_path and isinstance(segment, str) else "*" for segment in segments
    ]
    message = f"breaks the rule {rule}" if rule in _UNUSABLE_MESSAGE_KEYWORDS else error.message[:_MAX_MESSAGE_LENGTH]
    if isinstance(error.kind, kinds.Required):
        segments = [*segments, error.kind.property]
        declared_segments = [*declared_segments, error.kind.property]
        message = "is required"
    elif isinstance(error.kind, kinds.AdditionalProperties | kinds.UnevaluatedProperties):
        segments = [*segments, *error.kind.unexpected[:1]]
        message = "is not allowed"
    elif isinstance(error.kind, kinds.OneOfNotValid | kinds.OneOfMultipleValid):
        message = "must fit exactly one of the schemas in its oneOf"
    elif isinstance(error.kind, kinds.Constant):
        message = f"must be {message.removesuffix(' was expected')}"
    path = _format_path(root, segments)
    message = message.removeprefix("the value ")
    return Violation(path, f"{path} {message}", f"{_format_path(root, declared_segments)} breaks the rule {rule}")


def _format_path(root: str, segments: Iterable[str | int]) -> str:
    path = root + "".join(f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in segments)
    return path[:_MAX_MESSAGE_LENGTH] if path.isprintable() else ascii(path)[1:-1][:_MAX_MESSAGE_LENGTH]


def _check_evaluation_cost(normalized: Any) -> None:
    """Raise `TooLarge` if more than `_MAX_EVALUATIONS` subschemas of `normalized` can apply to one value.

    `normalized` is a result of `SchemaDocument.normalize_schema`. References can make the count exponential in its
    size.
    """
    nodes: list[Node] = []

    def collect_node(node: Node) -> Node:
        nodes.append(node)
        return node

    rewrite_schema(normalized, dict, collect_node)
    counter = _EvaluationCounter(normalized, counts_cycles=any(map(_evaluates_twice, nodes)))
    for node in nodes:
        counter.count_evaluations(node)


class _EvaluationCounter:
    def __init__(self, root: Any, *, counts_cycles: bool) -> None:
        """Set `counts_cycles` if the schema uses `unevaluated*`.

        The validator caches results within a reference cycle, except for those keywords, which traverse every path.
        """
        self._root = root
        self._counts_cycles = counts_cycles
        self._counts: dict[str, int] = {}
        self._active_references: set[str] = set()
        self._cycle_count = 0

    def count_evaluations(self, schema: Any) -> int:
        """Return the number of schemas that `schema` evaluates on one value. Raises `TooLarge` over the limit."""
        if not isinstance(schema, dict):
            return 0
        subschemas = [*as_mapping(schema.get("dependentSchemas")).values()]
        subschemas += as_mapping(schema.get("dependencies")).values()
        for keyword in SAME_INSTANCE_KEYWORDS:
            if keyword in schema:
                subschemas += schema[keyword] if isinstance(schema[keyword], list) else [schema[keyword]]
        initial_cycle_count = self._cycle_count
        total = self._count_reference(schema["$ref"]) if "$ref" in schema else 0
        for subschema in subschemas:
            total = _check_count(total + self.count_evaluations(subschema))
        if _evaluates_twice(schema):
            # The second pass has a cycle guard of its own, so it enters a cycle again.
            total *= 4 if self._cycle_count > initial_cycle_count else 2
        return _check_count(1 + total)

    def _count_reference(self, reference: str) -> int:
        if reference in self._counts:
            return self._counts[reference]
        if reference in self._active_references:  # an alternative often inherits from the schema that lists it
            self._cycle_count += self._counts_cycles
            return 0
        initial_cycle_count = self._cycle_count
        self._active_references.add(reference)
        count = self.count_evaluations(resolve_pointer(self._root, reference))
        self._active_references.remove(reference)
        if self._cycle_count == initial_cycle_count:  # otherwise it depends on the path to `reference`
            self._counts[reference] = count
        return count


def _evaluates_twice(node: Node) -> bool:
    return "unevaluatedProperties" in node or "unevaluatedItems" in node


def _check_count(count: int) -> int:
    if count > _MAX_EVALUATIONS:
        cause = f"the schema could check one value against more than the limit of {_MAX_EVALUATIONS:,} schemas"
        raise TooLarge(cause, "use fewer layers of alternatives that refer to the same parts", field="schema")
    return count


def _build_explainer_schema(normalized: Any) -> Any:
    """Return an equivalent of `normalized` that reports one violation, in memory proportional to the data.

    `normalized` is a result of `SchemaDocument.normalize_schema`. The error of a failed `anyOf` or `oneOf` holds every
    error of every alternative. `if` collects none, so each of those keywords is moved under an `if`, whose `else`
    produces the single error to report.
    """
    if not isinstance(normalized, dict):
        return normalized
    document = SchemaDocument(normalized)
    extracted: list[Any] = []  # each alternative is used twice, so it is referenced and not copied

    def extract_alternatives(node: Node) -> Node:
        guards = [build_guard(keyword, node[keyword]) for keyword in _ALTERNATIVE_KEYWORDS if keyword in node]
        node = {keyword: value for keyword, value in node.items() if keyword not in _ALTERNATIVE_KEYWORDS}
        return node | {_GUARDS_KEYWORD: guards} if guards else node

    def attach_guards(node: Node) -> Node:
        if _GUARDS_KEYWORD in node:
            node["allOf"] = [*node.get("allOf", ()), *node.pop(_GUARDS_KEYWORD)]
        return node

    def build_guard(keyword: str, alternatives: list[Any]) -> Node:
        references = [{"$ref": f"#/$defs/:{len(extracted) + index}"} for index in range(len(alternatives))]
        extracted.extend(alternatives)
        explanations: list[Node] = []
        # If only one alternative admits the value's type, as in "this or null", its own error is more precise.
        for json_type in sorted(JSON_TYPES):
            indexes = [index for index, schema in enumerate(alternatives) if json_type in document.get_types(schema)]
            if len(indexes) == 1:
                explanations.append({"if": {"type": json_type}, "then": references[indexes[0]]})
        return {"if": {keyword: references}, "else": {"allOf": [*explanations, {keyword: [False, False]}]}}

    root = rewrite_schema(normalized, attach_guards, extract_alternatives)
    # `extracted` grows during the iteration. No normalized definition has a colon in its name.
    definitions = {
        f":{index}": rewrite_schema(schema, attach_guards, extract_alternatives)
        for index, schema in enumerate(extracted)
    }
    return root | {"$defs": root.get("$defs", {}) | definitions}
