"""Traverse JSON Schema and OpenAPI documents, in which any node may have an unexpected type."""

import re
from collections.abc import Callable, Container
from itertools import chain, count
from typing import Any
from urllib.parse import unquote

import msgspec

type Node = dict[str, Any]

# The subschemas of these keywords apply to the same value as their parent.
SAME_INSTANCE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_MAPPING_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_SUBSCHEMA_KEYWORDS = {
    *(*SAME_INSTANCE_KEYWORDS, "items", "prefixItems", "additionalItems", "contains"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties", "contentSchema"),
}

decode_lossless_json = msgspec.json.Decoder(float_hook=msgspec.Raw).decode  # preserves the digits of floats


def resolve_pointer(root: Any, reference: str) -> Any:
    """Return the node of `root` that `reference`, such as `#/$defs/a`, points to. Raises `LookupError`."""
    try:
        for segment in unquote(reference).split("/")[1:]:
            root = root[int(segment) if isinstance(root, list) else segment.replace("~1", "/").replace("~0", "~")]
    except TypeError, ValueError:
        raise LookupError(reference) from None
    return root


def rewrite_schema(schema: Any, post_visit: Callable[[Node], Node], pre_visit: Callable[[Node], Node] = dict) -> Any:
    """Copy `schema`, applying `pre_visit` to each subschema in pre-order and `post_visit` in post-order.

    Values that only resemble a schema, such as that of `const`, are not visited.
    """
    if isinstance(schema, list):
        return [rewrite_schema(subschema, post_visit, pre_visit) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(pre_visit(schema))
    for keyword, value in node.items():
        if keyword in _SUBSCHEMA_KEYWORDS:
            node[keyword] = rewrite_schema(value, post_visit, pre_visit)
        elif keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            node[keyword] = {
                name: rewrite_schema(subschema, post_visit, pre_visit) for name, subschema in value.items()
            }
    return post_visit(node)


def make_unique_name(preferred_name: str, used_names: Container[str]) -> str:
    """Return a variant of `preferred_name` that is not in `used_names`.

    The result is a valid OpenAPI component name, and needs no escaping in a reference.
    """
    name = re.sub(r"[^A-Za-z0-9._-]", "_", preferred_name)
    return next(
        candidate
        for candidate in chain([name], (f"{name}_{suffix}" for suffix in count(2)))
        if candidate not in used_names
    )


def as_mapping(value: Any) -> Node:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_string(value: Any) -> str:
    return value if isinstance(value, str) else ""
