"""Identify JSON Schema dialects, and convert their keywords to 2020-12."""

import re
from enum import IntEnum

import msgspec

from hookctl.core.catalogue.documents import Node, as_list, as_string


class Dialect(IntEnum):
    """Enumerates the dialects in chronological order."""

    DRAFT_4 = 1
    OPENAPI_3_0 = 2
    DRAFT_6 = 3
    DRAFT_7 = 4
    DRAFT_2019 = 5
    DRAFT_2020 = 6


_DIALECT_BY_URI = {
    r"json-schema\.org/draft-04/(hyper-)?schema": Dialect.DRAFT_4,
    r"json-schema\.org/draft-06/(hyper-)?schema": Dialect.DRAFT_6,
    r"json-schema\.org/draft-07/(hyper-)?schema": Dialect.DRAFT_7,
    r"json-schema\.org/draft/2019-09/(hyper-)?schema": Dialect.DRAFT_2019,
    r"json-schema\.org/(draft/2020-12/)?(hyper-)?schema": Dialect.DRAFT_2020,
    r"spec\.openapis\.org/oas/3\.[12]/dialect/.+": Dialect.DRAFT_2020,
}
_KEYWORDS_BY_FIRST_DIALECT = {
    Dialect.DRAFT_6: {"const", "contains", "propertyNames"},
    Dialect.DRAFT_7: {"if", "then", "else"},
    Dialect.DRAFT_2019: {
        *("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
        *("unevaluatedItems", "unevaluatedProperties"),
    },
    Dialect.DRAFT_2020: {"prefixItems", "$dynamicRef", "$dynamicAnchor"},
}
_CONTAINS_KEYWORDS = ("contains", "minContains", "maxContains")
# These reject no value, so they are preserved as siblings of `$ref` in every dialect.
_REF_SIBLING_KEYWORDS = {
    *("$ref", "$schema", "$defs", "definitions", "nullable"),
    *("title", "description", "default", "deprecated", "example", "examples"),
}


def parse_dialect(uri: object) -> Dialect | None:
    """Return the dialect that the `$schema` value `uri` identifies, or None if it is not supported."""
    matches = (
        dialect
        for pattern, dialect in _DIALECT_BY_URI.items()
        if re.fullmatch(f"https?://{pattern}/?#?", as_string(uri))
    )
    return next(matches, None)


def get_openapi_dialect(document: Node) -> Dialect:
    """Return the dialect of the schemas in `document` that have no `$schema`."""
    version = document.get("openapi", "")
    if isinstance(version, msgspec.Raw):  # unquoted in YAML, 3.0 is a number
        version = bytes(version).decode()
    if "swagger" in document or as_string(version).startswith("3.0"):
        return Dialect.OPENAPI_3_0
    return parse_dialect(document.get("jsonSchemaDialect")) or Dialect.DRAFT_2020


def convert_keywords(node: Node, dialect: Dialect) -> Node:
    """Return the 2020-12 equivalent of the keywords of `node`. Its subschemas are not converted."""
    if dialect is Dialect.DRAFT_2020:
        return node
    if "$ref" in node and dialect <= Dialect.DRAFT_7:
        return {keyword: value for keyword, value in node.items() if keyword in _REF_SIBLING_KEYWORDS}
    node = dict(node)
    # OpenAPI 3.0 does not define unknown keywords as ignored, and its authors use later ones such as `const`.
    for first_dialect, keywords in _KEYWORDS_BY_FIRST_DIALECT.items():
        if dialect < first_dialect and dialect is not Dialect.OPENAPI_3_0:
            for keyword in keywords & node.keys():
                del node[keyword]
    convert_tuple(node)
    if dialect <= Dialect.OPENAPI_3_0:
        convert_exclusive_bounds(node)
    if dialect is Dialect.DRAFT_2019:
        node.pop("$recursiveAnchor", None)
        if "$recursiveRef" in node:  # equivalent, because only the root may have an `$id`
            node["$dynamicRef"] = node.pop("$recursiveRef")
        if "contains" in node:  # `not` discards the annotation, which only 2020-12 passes to `unevaluatedItems`
            contains = {keyword: node.pop(keyword) for keyword in _CONTAINS_KEYWORDS if keyword in node}
            node["allOf"] = [*as_list(node.get("allOf")), {"not": {"not": contains}}]
    return node


def convert_tuple(node: Node) -> None:
    if isinstance(node.get("items"), list):
        if items := node.pop("items"):
            node["prefixItems"] = items
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")


def convert_exclusive_bounds(node: Node) -> None:
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
