"""The endpoint list page, and the endpoint detail page with its actions."""

from itertools import accumulate

from hookctl.client.endpoints import Endpoints
from hookctl.core import advice, formatting
from hookctl.core.endpoints.endpoint import may_enable
from hookctl.web.portal.page_context import PageContext, PageRoute, TemplateResponse, fetch_page_variables

_MAX_TYPE_OPTIONS = 500
_MAX_TYPE_OPTION_BYTES = 12_000  # total size of the type names listed in a form; others can be entered as text
_MAX_DELIVERY_COUNT = 1000
_RECENT_DELIVERY_COUNT = 8


def list_endpoints(context: PageContext) -> TemplateResponse:
    search = context.get_filled_fields("account")
    return TemplateResponse(
        "endpoints.html", search=search, **fetch_page_variables(context, context.hooks.endpoints.list, **search)
    )


def show_endpoint(context: PageContext, id: str) -> TemplateResponse:
    hooks = context.hooks
    endpoint = context.hooks.endpoints.show(id)
    queued_status = "pending" if endpoint.status == "enabled" else "held"
    return TemplateResponse(
        "endpoint.html",
        endpoint=endpoint,
        advice=advice.get_endpoint_advice(endpoint),
        may_enable=may_enable(endpoint.disabled_reason, context.actor),
        activity=hooks.endpoints.activity(endpoint.id),
        recent_deliveries=hooks.deliveries.list(endpoint=endpoint.id, limit=_RECENT_DELIVERY_COUNT),
        queued_count=hooks.deliveries.count(max_count=_MAX_DELIVERY_COUNT, endpoint=endpoint.id, status=queued_status),  # type: ignore[arg-type]
        dead_letter_count=hooks.deliveries.count(max_count=_MAX_DELIVERY_COUNT, endpoint=endpoint.id, dead=True),
        max_count=_MAX_DELIVERY_COUNT,
        types=list_type_options(context),
    )


def list_type_options(context: PageContext) -> list[str]:
    names = context.hooks.types.names()[:_MAX_TYPE_OPTIONS]
    return names[: sum(size <= _MAX_TYPE_OPTION_BYTES for size in accumulate(len(name.encode()) for name in names))]


def show_action_result(context: PageContext, id: str, notice: str, **values: object) -> TemplateResponse:
    return show_endpoint(context, id).set_post_result(f"/endpoints/{id}", notice, **values)


def send_test_event(context: PageContext, id: str) -> TemplateResponse:
    result = context.hooks.endpoints.test(id, **context.get_filled_fields("type"))
    return TemplateResponse(
        "test_result.html", result=result, advice=advice.get_attempt_advice(result.status_code, result.error_kind)
    )


def verify_endpoint(context: PageContext, id: str) -> TemplateResponse:
    return show_action_result(context, context.hooks.endpoints.verify(id).id, "The endpoint passed its challenge.")


def recover_endpoint(context: PageContext, id: str) -> TemplateResponse:
    recovery = context.hooks.endpoints.recover(id)
    retried = formatting.format_count(recovery.retried, "waiting delivery", "waiting deliveries")
    replayed = f"{recovery.replayed:,}"
    return show_action_result(
        context, recovery.endpoint, f"Retrying {retried} now, and replaying {replayed} that had failed."
    )


def enable_endpoint(context: PageContext, id: str) -> TemplateResponse:
    return show_action_result(context, context.hooks.endpoints.enable(id).id, "Enabled. What was held is on its way.")


def disable_endpoint(context: PageContext, id: str) -> TemplateResponse:
    return show_action_result(
        context, context.hooks.endpoints.disable(id).id, "Disabled. Its events are held, not lost."
    )


def rotate_secret(context: PageContext, id: str) -> TemplateResponse:
    rotated = context.hooks.endpoints.rotate_secret(id, **context.get_filled_fields("overlap", "secret"))
    return show_action_result(context, rotated.id, "The secret was rotated.", endpoint_with_secret=rotated)


def expire_secrets(context: PageContext, id: str) -> TemplateResponse:
    return show_action_result(
        context, context.hooks.endpoints.expire_secrets(id).id, "Only the newest secret signs now."
    )


def delete_endpoint(context: PageContext, id: str) -> TemplateResponse:
    context.hooks.endpoints.delete(id)
    return list_endpoints(context).set_post_result("/endpoints", "The endpoint was deleted.")


ROUTES = [
    PageRoute("GET", "/endpoints", list_endpoints),
    PageRoute("GET", "/endpoints/{id}", show_endpoint),
    PageRoute("POST", "/endpoints/{id}/test", send_test_event, calls=Endpoints.test),
    PageRoute("POST", "/endpoints/{id}/verify", verify_endpoint, calls=Endpoints.verify),
    PageRoute("POST", "/endpoints/{id}/recover", recover_endpoint, calls=Endpoints.recover),
    PageRoute("POST", "/endpoints/{id}/delete", delete_endpoint, calls=Endpoints.delete),
    PageRoute("POST", "/endpoints/{id}/enable", enable_endpoint, calls=Endpoints.enable),
    PageRoute("POST", "/endpoints/{id}/disable", disable_endpoint, calls=Endpoints.disable),
    PageRoute("POST", "/endpoints/{id}/rotate", rotate_secret, calls=Endpoints.rotate_secret),
    PageRoute("POST", "/endpoints/{id}/expire", expire_secrets, calls=Endpoints.expire_secrets),
]
