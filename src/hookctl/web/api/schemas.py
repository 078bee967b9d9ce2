"""Request and response types that several routes share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, UnsetType

from hookctl.core.search_filters import EventFilters, get_filter_specs
from hookctl.web.api.routing import Query
from hookctl.web.pagination import fetch_page

Duration = Annotated[float | str, Meta(description="Seconds, or text such as 1h30m.")]
Time = Annotated[str, Meta(description="A duration ago (2h), a date, or an RFC 3339 timestamp.")]


class PageQuery(Query, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50
    cursor: Annotated[str, Meta(description="The `next_cursor` of the previous page.")] | UnsetType = UNSET


class AccountQuery(PageQuery, kw_only=True):
    account: str | UnsetType = UNSET


def create_filter_fields(filters_type: type) -> list[tuple[str, Any, Any]]:
    """Return the `msgspec.defstruct` fields for the filters of `filters_type`. Each is optional, and rejects null."""
    fields: list[tuple[str, Any, Any]] = []
    for name, spec in get_filter_specs(filters_type).items():
        min_value = None if spec.max_value is None else 0
        value_type: Any = Annotated[
            spec.value_type, Meta(description=spec.description, ge=min_value, le=spec.max_value)
        ]
        fields.append((name, value_type, False) if spec.value_type is bool else (name, value_type | UnsetType, UNSET))
    return fields


EventQuery: Any = msgspec.defstruct("EventQuery", create_filter_fields(EventFilters), bases=(PageQuery,), kw_only=True)


class Page[T](msgspec.Struct):
    data: Sequence[T]
    next_cursor: str | None


def fetch_api_page[T](list_records: Callable[..., Sequence[T]], query: PageQuery, cursor_field: str = "id") -> Page[T]:
    """Call `list_records` with the filters in `query`, and return one page."""
    return Page(*fetch_page(list_records, cursor_field, **msgspec.to_builtins(query)))
