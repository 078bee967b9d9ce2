"""The delivery search page, and the delivery detail page with its actions."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from hookctl.client.deliveries import Deliveries
from hookctl.core import advice, formatting, ids
from hookctl.core.errors import Conflict, NotFound
from hookctl.core.records import Delivery
from hookctl.web.portal.page_context import PageContext, PageRoute, TemplateResponse, fetch_page_variables

_SEARCH_FIELDS = ("q", "account", "endpoint", "type", "status", "since", "until")
_MAX_SELECT_OPTIONS = 100  # per endpoint or type drop-down
_MAX_BODY_BYTES = 40_000


def list_deliveries(context: PageContext) -> TemplateResponse:
    hooks = context.hooks
    search = context.get_filled_fields(*_SEARCH_FIELDS)
    try:
        if ids.get_id_type(search_term := context.get_field("q")) == "msg":
            page_variables: dict[str, Any] = {"rows": [hooks.deliveries.show(search_term)], "is_id_lookup": True}
        else:
            page_variables = fetch_page_variables(context, hooks.deliveries.list, **_build_filters(context))
    except NotFound:
        page_variables = {"rows": []}
    endpoints = hooks.endpoints.list(limit=_MAX_SELECT_OPTIONS, **context.get_filled_fields("account"))
    return TemplateResponse(
        "deliveries.html",
        search=search,
        endpoints=endpoints,
        types=hooks.types.names()[:_MAX_SELECT_OPTIONS],
        **page_variables,
    )


def count_replay_matches(context: PageContext) -> TemplateResponse:
    """Count the matches, and set `until` to the latest one, to exclude deliveries that finish before confirmation."""
    search = context.get_filled_fields(*_SEARCH_FIELDS)
    count = 0
    latest_times = []
    for batch in filter(None, _replay_in_batches(context, dry_run=True)):
        count += len(batch)
        latest_times.append(max(delivery.last_attempt_at or delivery.created_at for delivery in batch))
    if latest_times:
        # Add 1 microsecond, because the timestamp may have been rounded down.
        search["until"] = (max(latest_times) + timedelta(microseconds=1)).isoformat()
    return TemplateResponse("replay_count.html", search=search, count=count)


def replay_matches(context: PageContext) -> TemplateResponse:
    confirmed_count = context.get_field("count")
    if confirmed_count.isdecimal():
        current_count = sum(map(len, _replay_in_batches(context, dry_run=True)))
        if current_count > float(confirmed_count):
            raise Conflict(f"nothing was replayed, because {current_count:,} match by now", "count them again")
    notice = f"Replaying {formatting.format_delivery_count(sum(map(len, _replay_in_batches(context, dry_run=False))))}."
    return list_deliveries(context._replace(form=type(context.form)())).set_post_result("/deliveries", notice)


def show_delivery(context: PageContext, id: str) -> TemplateResponse:
    delivery = context.hooks.deliveries.show(id)
    return TemplateResponse(
        "delivery.html",
        delivery=delivery,
        request=context.hooks.deliveries.request(id, max_bytes=_MAX_BODY_BYTES),
        max_body_bytes=_MAX_BODY_BYTES,
        advice=advice.get_attempt_advice(delivery.last_status_code, delivery.last_error_kind),
    )


def download_body(context: PageContext, id: str) -> bytes:
    return context.hooks.deliveries.request(id).body.encode()


def replay_delivery(context: PageContext, id: str) -> TemplateResponse:
    replay_id = next((delivery.id for delivery in context.hooks.deliveries.replay(id)), id)
    return show_delivery(context, replay_id).set_post_result(
        f"/deliveries/{replay_id}", "This is the replay, with an id of its own."
    )


def retry_delivery(context: PageContext, id: str) -> TemplateResponse:
    context.hooks.deliveries.retry(id)
    return show_delivery(context, id).set_post_result(f"/deliveries/{id}", "It will be tried again now.")


def cancel_delivery(context: PageContext, id: str) -> TemplateResponse:
    context.hooks.deliveries.cancel(id)
    return show_delivery(context, id).set_post_result(f"/deliveries/{id}", "It will not be tried again.")


def _build_filters(context: PageContext) -> dict[str, Any]:
    filters = context.get_filled_fields(*_SEARCH_FIELDS)
    if search_term := filters.pop("q", None):
        filters[{"evt": "event", "ep": "endpoint"}.get(ids.get_id_type(search_term), "resource")] = search_term
    if filters.get("status") == "dead":
        filters["dead"] = bool(filters.pop("status"))
    return filters


def _replay_in_batches(context: PageContext, *, dry_run: bool) -> Iterator[list[Delivery]]:
    filters = _build_filters(context)
    return context.hooks.deliveries.in_batches("replay", all=not filters, dry_run=dry_run, **filters)


ROUTES = [
    PageRoute("GET", "/deliveries", list_deliveries),
    PageRoute("GET", "/deliveries/{id}", show_delivery),
    PageRoute("GET", "/deliveries/{id}/body", download_body),
    PageRoute("POST", "/deliveries/count", count_replay_matches, calls=Deliveries.in_batches),
    PageRoute("POST", "/deliveries/replay", replay_matches, calls=Deliveries.in_batches),
    PageRoute("POST", "/deliveries/{id}/replay", replay_delivery, calls=Deliveries.replay),
    PageRoute("POST", "/deliveries/{id}/retry", retry_delivery, calls=Deliveries.retry),
    PageRoute("POST", "/deliveries/{id}/cancel", cancel_delivery, calls=Deliveries.cancel),
]
