"""Routes under /webhooks/deliveries."""

from typing import Any

import msgspec

from hookctl.client.deliveries import Deliveries
from hookctl.client.hookctl import Hookctl
from hookctl.core.errors import NotFound
from hookctl.core.records import Delivery, DeliveryDetail
from hookctl.core.search_filters import DeliveryFilters
from hookctl.web.api.routing import Operation
from hookctl.web.api.schemas import Page, PageQuery, create_filter_fields, fetch_api_page

_FILTER_FIELDS = create_filter_fields(DeliveryFilters)

DeliveryQuery: Any = msgspec.defstruct("DeliveryQuery", _FILTER_FIELDS, bases=(PageQuery,), kw_only=True)
BulkReplay: Any = msgspec.defstruct(
    "BulkReplay",
    [*_FILTER_FIELDS, ("all", bool, False), ("dry_run", bool, False)],
    namespace={"__doc__": "Filters must not be null, since ignoring one would replay more deliveries than intended."},
    forbid_unknown_fields=True,
)


class Replayed(msgspec.Struct):
    replayed: int
    dry_run: bool


def list_deliveries(hooks: Hookctl, query: DeliveryQuery) -> Page[Delivery]:
    """List deliveries, newest first."""
    return fetch_api_page(hooks.deliveries.list, query)


def show_delivery(hooks: Hookctl, id: str) -> DeliveryDetail:
    """Return the delivery `id` with its attempts."""
    return hooks.deliveries.show(id)


def replay_delivery(hooks: Hookctl, id: str) -> Delivery:
    """Replay the delivery `id`. Return the new delivery, which has a new id and a full retry schedule."""
    return _get_single_delivery(hooks.deliveries.replay(id), id)


def retry_delivery(hooks: Hookctl, id: str) -> Delivery:
    """Make the pending delivery `id` due now. It keeps its id."""
    return _get_single_delivery(hooks.deliveries.retry(id), id)


def cancel_delivery(hooks: Hookctl, id: str) -> Delivery:
    """Cancel the delivery `id`, which must be pending or held."""
    return _get_single_delivery(hooks.deliveries.cancel(id), id)


def replay_deliveries(hooks: Hookctl, body: BulkReplay) -> Replayed:
    """Replay the deliveries that match the filters, or `all`, and return the count. Idempotent with `dead`."""
    return Replayed(sum(map(len, hooks.deliveries.in_batches("replay", **msgspec.to_builtins(body)))), body.dry_run)


def _get_single_delivery(deliveries: list[Delivery], id: str) -> Delivery:
    for delivery in deliveries:
        return delivery
    raise NotFound(f"the delivery {id!r} has just been pruned", code="delivery_not_found")


ROUTES = [
    Operation("GET", "/webhooks/deliveries", list_deliveries),
    Operation("GET", "/webhooks/deliveries/{id}", show_delivery),
    Operation("POST", "/webhooks/deliveries/{id}/replay", replay_delivery, 201, calls=Deliveries.replay),
    Operation("POST", "/webhooks/deliveries/{id}/retry", retry_delivery, calls=Deliveries.retry),
    Operation("POST", "/webhooks/deliveries/{id}/cancel", cancel_delivery, calls=Deliveries.cancel),
    Operation("POST", "/webhooks/deliveries/replay", replay_deliveries, calls=Deliveries.in_batches),
]
