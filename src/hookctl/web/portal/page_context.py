"""The argument and result types of page handlers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from starlette.datastructures import ImmutableMultiDict

from hookctl.client.hookctl import Hookctl
from hookctl.client.operation import is_retry_safe
from hookctl.core.roles import Actor
from hookctl.web.pagination import fetch_page


class PageContext(NamedTuple):
    hooks: Hookctl  # restricted to the user's role
    actor: Actor
    form: ImmutableMultiDict[str, str]  # the query parameters of a GET, or the form fields of a POST

    def get_field(self, name: str) -> str:
        """Return the field `name`, stripped and with LF line endings, or an empty string if it is absent."""
        return self.form.get(name, "").replace("\r\n", "\n").strip()

    def get_filled_fields(self, *names: str) -> dict[str, Any]:
        """Return the non-empty fields among `names`."""
        return {name: value for name in names if (value := self.get_field(name))}


class TemplateResponse:
    def __init__(self, template: str, **values: object) -> None:
        self.template = template
        self.values = values
        self.location = ""

    def set_post_result(self, location: str, notice: str, **values: object) -> TemplateResponse:
        """Mark this page as the result of a POST: show `notice`, and set the browser's URL to `location`."""
        self.location = location
        self.values |= {"notice": notice, **values}
        return self


class PageRoute(NamedTuple):
    method: str
    path: str
    handler: Callable[..., TemplateResponse | bytes]  # bytes are sent as a file download
    calls: Callable[..., Any] | None = None  # the client operation that the handler runs; reads may omit it

    @property
    def is_slow(self) -> bool:
        return self.calls is not None and not is_retry_safe(self.calls, has_ids="{id}" in self.path)


def fetch_page_variables(
    context: PageContext,
    list_records: Callable[..., Sequence[Any]],
    *,
    page_size: int = 25,
    cursor_field: str = "id",
    **filters: object,
) -> dict[str, object]:
    """Fetch one page, and return the template variables `rows`, `cursor` and `next_cursor`."""
    rows, next_cursor = fetch_page(
        list_records, cursor_field, limit=page_size, **context.get_filled_fields("cursor"), **filters
    )
    return {"rows": rows, "next_cursor": next_cursor, "cursor": context.get_field("cursor")}
