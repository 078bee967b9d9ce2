"""Paginate the store's queries by cursor."""

from collections.abc import Callable, Iterator
from typing import Protocol

from hookctl.core.errors import UsageError
from hookctl.core.limits import MAX_ID_LENGTH, check_size

_MAX_PAGE_SIZE = 1000


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


def check_page_arguments(limit: int, cursor: str | None, max_cursor_length: int = MAX_ID_LENGTH) -> None:
    if limit < 0:
        raise UsageError("the limit cannot be negative", "use 0 for no limit")
    check_size("cursor", cursor, max_cursor_length)


def paginate[T: _HasId](
    fetch_page: Callable[[str | None, int], list[T]],
    limit: int,
    cursor: str | None,
    max_cursor_length: int = MAX_ID_LENGTH,
) -> Iterator[T]:
    """Yield up to `limit` records after the id `cursor`, or all of them if `limit` is 0."""
    check_page_arguments(limit, cursor, max_cursor_length)
    record_count = 0
    while page_size := min(_MAX_PAGE_SIZE, limit - record_count) if limit else _MAX_PAGE_SIZE:
        records = fetch_page(cursor, page_size)
        yield from records
        if len(records) < page_size:
            return
        record_count += page_size
        cursor = records[-1].id
