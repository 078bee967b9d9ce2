"""SQL as template strings, written once for both databases.

- `{value}` is a bound parameter, and a nested template is spliced in with its parameters.
- `IN ({values:list})` binds a collection of text as one parameter.
- `{TEXT:raw}` inserts trusted SQL, such as a constant list of columns. Never use it for input.
- `IN ({template:subquery})` runs a subquery for each row of an outer table, and then looks up its results.
- `FOR UPDATE` locks rows on PostgreSQL, and is dropped on SQLite, where a writer locks the whole file.
- `INDEXED BY name` forces an index on SQLite, and is dropped on PostgreSQL.

A template compiles to an intermediate text that only this module and the adapters read: `?` is a parameter, `??` is a
list parameter, and `{{ }}` encloses a subquery. Each adapter translates that text to its dialect once, and caches it.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from string.templatelib import Template
from typing import Any

type Query = Template | str  # A `str` has no parameters.

# A template without its parameter values: its strings, and each interpolation's text, shape, or None for a list.
type _Shape = tuple[tuple[str, ...], tuple[str | _Shape | None, ...]]

_SUBQUERY_DELIMITERS = ("{{", "}}")


def flatten_query(query: Query) -> tuple[str, Sequence[object]]:
    """Return the intermediate text and the parameters of `query`.

    If each list has one item, the lists are bound as scalars, which is much faster on both databases.
    """
    if isinstance(query, str):
        return query, ()
    parameters: list[Any] = []
    list_indexes: list[int] = []
    shape = _extract_shape(query, parameters, list_indexes)
    for index in list_indexes:
        if len(parameters[index]) != 1:
            return _compile_shape(shape), parameters
    for index in list_indexes:
        [parameters[index]] = parameters[index]
    return _compile_shape(shape, "?"), parameters


def join_templates(separator: str, templates: Iterable[Template]) -> Template:
    joined = t""
    for index, template in enumerate(templates):
        joined += Template(separator) + template if index else template
    return joined


@lru_cache(maxsize=256)
def build_placeholders(column_count: int, row_count: int) -> str:
    """Return the intermediate text of a VALUES list."""
    return ",".join(["(" + ",".join("?" * column_count) + ")"] * row_count)


def _extract_shape(template: Template, parameters: list[Any], list_indexes: list[int]) -> _Shape:
    """Return the shape of `template`, and append its parameter values to `parameters` and `list_indexes`."""
    fields: list[str | _Shape | None] = []
    for interpolation in template.interpolations:
        value = interpolation.value
        match interpolation.format_spec:
            case "" if type(value) is Template:
                fields.append(_extract_shape(value, parameters, list_indexes))
            case "":
                fields.append("?")
                parameters.append(value)
            case "raw":
                fields.append(str(value))
            case "list":
                fields.append(None)
                list_indexes.append(len(parameters))
                parameters.append(list(value))
            case "subquery":
                fields.append((_SUBQUERY_DELIMITERS, (_extract_shape(value, parameters, list_indexes),)))
            case format_spec:
                raise ValueError(f"unknown format {format_spec!r} for {interpolation.expression} in a query")
    return template.strings, tuple(fields)


@lru_cache(maxsize=1024)
def _compile_shape(shape: _Shape, list_marker: str = "??") -> str:
    strings, fields = shape
    texts = (
        list_marker if field is None else field if isinstance(field, str) else _compile_shape(field, list_marker)
        for field in fields
    )
    return "".join(itertools.chain.from_iterable(itertools.zip_longest(strings, texts, fillvalue="")))
