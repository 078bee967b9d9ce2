"""Cursor pagination over the client's list methods."""

from collections.abc import Callable, Sequence


def fetch_page[T](
    list_records: Callable[..., Sequence[T]], cursor_field: str, *, limit: int, **filters: object
) -> tuple[Sequence[T], str | None]:
    """Return up to `limit` records and the next cursor: the last record's `cursor_field`, or None on the last page."""
    records = list_records(limit=limit + 1, **filters)
    return records[:limit], getattr(records[limit - 1], cursor_field) if len(records) > limit else None
