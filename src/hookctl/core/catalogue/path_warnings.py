"""Warn about filter and template paths that the schema of no subscribed event type allows."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from hookctl.core.catalogue.documents import Node, as_list, as_mapping
from hookctl.core.catalogue.schema_document import SchemaDocument
from hookctl.core.catalogue.validation import Catalogue
from hookctl.core.events.patterns import get_literal_prefix, matches_any
from hookctl.core.filters.conditions import join_path
from hookctl.core.formats import bodies
from hookctl.core.formats.templates import BodyTemplate

type Path = tuple[str, ...]

_MAX_STEPS = 50_000  # tens of milliseconds; paths are untrusted input
_INDEX = re.compile(r"-?[0-9]{1,9}")
_OBJECT_KEYWORDS = {"properties", "additionalProperties", "patternProperties", "unevaluatedProperties"}
_ARRAY_KEYWORDS = {"items", "prefixItems"}
_PATH_SEPARATOR = re.compile(r"\[(?:-?\d*|\*)\]|\.")
_SUBSCRIBED_TYPES = "any type that the endpoint subscribes to"


def get_path_warnings(catalogue: Catalogue, patterns: Sequence[str], filter_text: str | None, body: str) -> list[str]:
    """Return warnings for the paths in `filter_text` and `body`, for the types that match `patterns`.

    Paths that remain unchecked after `_MAX_STEPS` get no warning.
    """
    warnings: list[str] = []
    with suppress(_StepLimitError, RecursionError):
        # `extend` keeps the items that precede an exception.
        warnings.extend(_PathChecker(catalogue, patterns).generate_warnings(filter_text, body))
    return warnings


class _PathChecker:
    def __init__(self, catalogue: Catalogue, patterns: Sequence[str]) -> None:
        self._catalogue = catalogue
        self._counter = _StepCounter()
        self._type_names: dict[str, None] = {}
        for pattern in patterns:
            prefix = get_literal_prefix(pattern)
            self._counter.add_steps(len(catalogue.names) // 50)
            for name in (name for name in catalogue.names if name.startswith(prefix)):
                self._counter.add_steps(len(pattern) // 4 + 1)
                if matches_any(name, [pattern]):
                    self._type_names[name] = None

    def generate_warnings(self, filter_text: str | None, body: str) -> Iterator[str]:
        if not self._type_names:
            return
        if filter_text:
            condition = json.loads(filter_text, parse_int=str)  # an operand may exceed the digit limit of `int`
            for path in dict.fromkeys(_list_filter_paths(condition, ())):
                if path[0] == "data" and (warning := self._check_filter_path(path[1:])):
                    yield warning
        if body not in bodies.BUILT_IN_BODY_FORMATS:
            for placeholder, paths in BodyTemplate(body.encode()).paths.items():
                if paths[0][0] == "data" and paths[0][1:] and not self._is_selectable(paths):
                    yield f"the template path {placeholder} is not allowed by the schema of {_SUBSCRIBED_TYPES}"

    def _check_filter_path(self, path: Path) -> str | None:
        if not path:
            return None
        subject = f"the filter path {reduce(join_path, path, 'data')}"
        # Even where a schema allows other keys, a key that spells out a declared nested path is a mistake.
        if any(map(_PATH_SEPARATOR.search, path)) and not self._is_declared(path):
            nested_path = tuple(name for name in _PATH_SEPARATOR.split(".".join(path)) if name and not name.isdigit())
            if nested_path and self._is_declared(nested_path):
                hint = f"a key is one field name, so nest objects to reach {reduce(join_path, nested_path, 'data')}"
                return f"{subject} is not in the schema of {_SUBSCRIBED_TYPES}: {hint}"
        if not any(lookup.is_allowed(path) for lookup in self._create_lookups(is_filter=True)):
            return f"{subject} is not allowed by the schema of {_SUBSCRIBED_TYPES}"
        return None

    def _is_declared(self, path: Path) -> bool:
        return any(lookup.is_declared(path) for lookup in self._create_lookups(is_filter=True))

    def _is_selectable(self, paths: list[Path]) -> bool:
        """Return whether a schema allows `paths[0]`, or declares `paths[1]`, a key that is spelled like a subscript."""
        return any(
            lookup.is_allowed(paths[0][1:]) or any(lookup.is_declared(path[1:]) for path in paths[1:])
            for lookup in self._create_lookups(is_filter=False)
        )

    def _create_lookups(self, *, is_filter: bool) -> Iterator[_PathLookup]:
        """Yield a lookup per type lazily, so that a schema is parsed only if the earlier ones reject the path."""
        for name in self._type_names:
            yield _PathLookup(self._catalogue.get_schema_document(name), self._counter, is_filter=is_filter)


def _list_filter_paths(condition: Any, path: Path) -> Iterator[Path]:
    """Yield the path of each field that `condition` tests."""
    if condition and isinstance(condition, list):
        for item in condition:
            yield from _list_filter_paths(item, path)
    elif isinstance(condition, dict):
        for key, operand in condition.items():
            yield from _list_filter_paths(operand, path if key.startswith("$") else (*path, key))
    else:
        yield path


class _StepLimitError(Exception):
    pass


class _StepCounter:
    def __init__(self) -> None:
        self._step_count = 0

    def add_steps(self, step_count: int) -> None:
        """Add `step_count` to the total, and raise `_StepLimitError` if it exceeds `_MAX_STEPS`."""
        self._step_count += step_count
        if self._step_count > _MAX_STEPS:
            raise _StepLimitError


class _PathLookup:
    """Determines whether valid data can have a value at a path. An undecidable path counts as allowed."""

    def __init__(self, document: SchemaDocument, counter: _StepCounter, *, is_filter: bool) -> None:
        """Set `is_filter` to descend into every array element implicitly. A template selects one by its index."""
        self._document = document
        self._counter = counter
        self._is_filter = is_filter
        self._results: dict[tuple[int, Path], bool] = {}

    def is_allowed(self, path: Path) -> bool:
        """Return whether the schema allows a value at `path`. Raises `_StepLimitError`."""
        return self._allows_path(self._document.root, path)

    def is_declared(self, path: Path) -> bool:
        """Return whether each name in `path` is listed in `properties`. Raises `_StepLimitError`."""
        schemas = [self._document.root]
        for name in path:
            members = (as_mapping(node.get("properties")) for node in self._collect_subschemas(schemas, "items"))
            schemas = [properties[name] for properties in members if name in properties]
        return bool(schemas)

    def _allows_path(self, schema: Any, path: Path) -> bool:
        self._counter.add_steps(1)
        if not path or not isinstance(schema, dict):
            return schema is not False
        if (key := (id(schema), path)) not in self._results:
            self._results[key] = True  # the result for a reference cycle
            node = self._document.get_keywords(schema)
            conjuncts = [*self._document.get_targets(node), *as_list(node.get("allOf"))]
            disjunctions = filter(None, (as_list(node.get(keyword)) for keyword in ("anyOf", "oneOf")))
            self._results[key] = (
                self._allows_child(schema, node, path)
                and all(self._allows_path(conjunct, path) for conjunct in conjuncts)
                and all(any(self._allows_path(option, path) for option in options) for options in disjunctions)
            )
        return self._results[key]

    def _allows_child(self, schema: Node, node: Node, path: Path) -> bool:
        types = self._document.get_types(schema)
        # Authors often omit `type` where the other keywords imply it.
        implied_types = {"object"} if node.keys() & _OBJECT_KEYWORDS else set()
        implied_types |= {"array"} if node.keys() & _ARRAY_KEYWORDS else set()
        if implied_types and "type" not in node:
            types &= implied_types
        if "object" in types and self._allows_path(self._get_member_schema(schema, node, path[0]), path[1:]):
            return True
        if "array" not in types:
            return False
        elements = [*as_list(node.get("prefixItems")), node.get("items", True)]
        if self._is_filter:
            return any(self._allows_path(element, path) for element in elements)
        if not _INDEX.fullmatch(path[0]):
            return False
        if (index := int(path[0])) >= 0:
            elements = [elements[min(index, len(elements) - 1)]]
        return any(self._allows_path(element, path[1:]) for element in elements)

    def _get_member_schema(self, schema: Node, node: Node, name: str) -> Any:
        if name in as_mapping(node.get("properties")):
            return node["properties"][name]
        if node.get("patternProperties"):
            return True
        if "additionalProperties" in node or "unevaluatedProperties" not in node:
            return node.get("additionalProperties", True)
        for subschema in self._collect_subschemas([schema])[1:]:
            has_wildcard = any(
                subschema.get(keyword, False) is not False for keyword in _OBJECT_KEYWORDS - {"properties"}
            )
            if has_wildcard or name in as_mapping(subschema.get("properties")):
                return True
        return node["unevaluatedProperties"]

    def _collect_subschemas(self, schemas: list[Any], *extra_keywords: str) -> list[Node]:
        """Return the keywords of `schemas`, followed by those of the subschemas that can apply to the same value."""
        nodes: dict[int, Node] = {}
        queue = list(schemas)
        for schema in queue:  # it grows during the iteration
            self._counter.add_steps(1)
            if isinstance(schema, dict) and id(schema) not in nodes:
                node = nodes[id(schema)] = self._document.get_keywords(schema)
                queue += self._document.get_targets(node)
                queue += [option for keyword in ("allOf", "anyOf", "oneOf") for option in as_list(node.get(keyword))]
                queue += [node[keyword] for keyword in ("if", "then", "else", *extra_keywords) if keyword in node]
                for keyword in "dependentSchemas", "dependencies":
                    queue += as_mapping(node.get(keyword)).values()
        return list(nodes.values())
