"""Routes under /webhooks/types."""

from hookctl.client.hookctl import Hookctl
from hookctl.core.catalogue.types import EventType
from hookctl.web.api.routing import Operation
from hookctl.web.api.schemas import Page, PageQuery, fetch_api_page


def list_types(hooks: Hookctl, query: PageQuery) -> Page[EventType]:
    """List the event types in the catalogue, ordered by name."""
    return fetch_api_page(hooks.types.list, query, "name")


def show_type(hooks: Hookctl, name: str) -> EventType:
    """Return the event type `name`. `schema` describes an event's `data`, and `example` is a sample; both nullable."""
    return hooks.types.show(name)


ROUTES = [
    Operation("GET", "/webhooks/types", list_types),
    Operation("GET", "/webhooks/types/{name:path}", show_type),  # a type name may contain a slash
]
