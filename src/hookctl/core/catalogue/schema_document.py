"""Read the schemas of a document as JSON Schema 2020-12, whichever dialect each declares."""

from contextlib import suppress
from typing import Any

from hookctl.core.catalogue.dialect import Dialect, convert_keywords, parse_dialect
from hookctl.core.catalogue.documents import (
    Node,
    as_list,
    as_mapping,
    as_string,
    make_unique_name,
    resolve_pointer,
    rewrite_schema,
)
from hookctl.core.errors import InvalidInput

JSON_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})

_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef")
_ANCHOR_KEYWORDS = ("$anchor", "$dynamicAnchor")
_STRUCTURAL_KEYWORDS = {"$schema", "$id", "$defs", "definitions", *_ANCHOR_KEYWORDS}
_JSON_TYPE_BY_CLASS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class SchemaDocument:
    """Caches results by the `id()` of each node, so `root` must not be modified."""

    def __init__(self, root: Any, default_dialect: Dialect = Dialect.DRAFT_2020) -> None:
        self.root = root
        self._dialects: dict[int, Dialect] = {}  # only for the nodes that need conversion
        self._anchors: dict[str, Node] = {}
        self._converted: dict[int, Node] = {}
        self._types: dict[int, frozenset[str]] = {}
        stack = [(root, default_dialect)]
        while stack:
            node, dialect = stack.pop()
            if isinstance(node, dict):
                if isinstance(node.get("$schema"), str):
                    dialect = parse_dialect(node["$schema"]) or Dialect.DRAFT_2020
                if dialect is not Dialect.DRAFT_2020:
                    self._dialects[id(node)] = dialect
                for keyword in _ANCHOR_KEYWORDS:
                    if isinstance(node.get(keyword), str):
                        self._anchors.setdefault(f"#{node[keyword]}", node)
            children = node.values() if isinstance(node, dict) else as_list(node)
            stack += [(child, dialect) for child in children if isinstance(child, dict | list)]

    @property
    def has_earlier_dialect(self) -> bool:
        return bool(self._dialects)

    def get_keywords(self, node: Node) -> Node:
        """Return the keywords of `node` in 2020-12. The result is cached, and must not be modified."""
        if id(node) not in self._dialects:
            return node
        if id(node) not in self._converted:
            self._converted[id(node)] = convert_keywords(node, self._dialects[id(node)])
        return self._converted[id(node)]

    def get_targets(self, keywords: Node) -> list[Any]:
        """Return the schemas that the references in `keywords` resolve to."""
        with suppress(InvalidInput):
            return [
                self._resolve_reference(keywords[keyword]) for keyword in _REFERENCE_KEYWORDS if keyword in keywords
            ]
        return []

    def get_types(self, schema: Any) -> frozenset[str]:
        """Return a superset of the `JSON_TYPES` of the values that are valid under `schema`."""
        if not isinstance(schema, dict):
            return frozenset() if schema is False else JSON_TYPES
        if id(schema) in self._types:
            return self._types[id(schema)]
        types = self._types[id(schema)] = JSON_TYPES  # the result for a reference cycle
        keywords = self.get_keywords(schema)
        if declared := keywords.get("type"):
            types &= {"number" if name == "integer" else str(name) for name in as_list(declared) or [declared]}
        if values := [keywords["const"]] if "const" in keywords else as_list(keywords.get("enum")):
            types &= {_JSON_TYPE_BY_CLASS.get(type(value), "number") for value in values}
        for subschema in [*self.get_targets(keywords), *as_list(keywords.get("allOf"))]:
            types &= self.get_types(subschema)
        for alternatives in filter(None, (as_list(keywords.get(keyword)) for keyword in ("anyOf", "oneOf"))):
            types &= frozenset().union(*map(self.get_types, alternatives))
        self._types[id(schema)] = types
        return types

    def normalize_schema(self) -> Any:
        """Return an equivalent 2020-12 schema in which every reference is a `$ref` to `#` or to `#/$defs/NAME`.

        Subschemas of the result can be moved without breaking a reference.
        """
        references = {id(self.root): "#"}
        targets: dict[str, Any] = {}
        pending_names: list[str] = []

        def relocate_reference(reference: Any) -> str:
            target = self._resolve_reference(reference)
            if id(target) not in references:
                name = make_unique_name(reference.rpartition("/")[2] or "schema", targets)
                targets[name] = target
                pending_names.append(name)
                references[id(target)] = f"#/$defs/{name}"
            return references[id(target)]

        def remove_structural_keywords(node: Node) -> Node:
            keywords = self.get_keywords(node)
            return {keyword: value for keyword, value in keywords.items() if keyword not in _STRUCTURAL_KEYWORDS}

        def relocate_references(node: Node) -> Node:
            if "$ref" in node:
                node["$ref"] = relocate_reference(node["$ref"])
            if "$dynamicRef" in node:  # with one schema resource, it resolves statically
                node["allOf"] = [*as_list(node.get("allOf")), {"$ref": relocate_reference(node.pop("$dynamicRef"))}]
            return node

        root = rewrite_schema(self.root, relocate_references, remove_structural_keywords)
        # `pending_names` grows during the iteration.
        definitions = {
            name: rewrite_schema(targets[name], relocate_references, remove_structural_keywords)
            for name in pending_names
        }
        return as_mapping(root) | {"$defs": definitions} if definitions else root

    def _resolve_reference(self, reference: Any) -> Any:
        with suppress(LookupError):
            if reference == "#" or as_string(reference).startswith("#/"):
                return resolve_pointer(self.root, reference)
            return self._anchors[as_string(reference)]
        cause = f"the schema is not valid: the reference {str(reference)[:300]!r} does not resolve inside it"
        raise InvalidInput(cause, field="schema")
