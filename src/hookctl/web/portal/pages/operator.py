"""The overview and inbox pages. The client restricts their data to the operator role."""

from hookctl.core.roles import OPERATOR
from hookctl.web.portal.page_context import PageContext, PageRoute, TemplateResponse, fetch_page_variables
from hookctl.web.portal.pages import endpoints


def show_home(context: PageContext) -> TemplateResponse:
    return show_overview(context) if context.actor.role is OPERATOR else endpoints.list_endpoints(context)


def show_overview(context: PageContext) -> TemplateResponse:
    status = context.hooks.status()
    return TemplateResponse("overview.html", status=status, problems=[problem.cause for problem in status.problems()])


def list_inbox_requests(context: PageContext) -> TemplateResponse:
    search = context.get_filled_fields("status")
    return TemplateResponse(
        "inbox.html", search=search, **fetch_page_variables(context, context.hooks.inbox.list, **search)
    )


def show_inbox_request(context: PageContext, id: str) -> TemplateResponse:
    return TemplateResponse("inbox_request.html", inbox_request=context.hooks.inbox.show(id))


def replay_inbox_request(context: PageContext, id: str) -> TemplateResponse:
    inbox_request = context.hooks.inbox.show(id)
    context.hooks.inbox.replay(inbox_request.id)
    return show_inbox_request(context, inbox_request.id).set_post_result(
        f"/inbox/{inbox_request.id}", "Queued for the listener that forwards on this port."
    )


def replay_edited_request(context: PageContext, id: str) -> TemplateResponse:
    copy = context.hooks.inbox.replay_edited(id, context.form.get("body", "").replace("\r\n", "\n").encode())
    return show_inbox_request(context, copy.id).set_post_result(
        f"/inbox/{copy.id}", "This is the copy, under a fresh id."
    )


ROUTES = [
    PageRoute("GET", "/", show_home),
    PageRoute("GET", "/overview", show_overview),
    PageRoute("GET", "/inbox", list_inbox_requests),
    PageRoute("GET", "/inbox/{id}", show_inbox_request),
    PageRoute("POST", "/inbox/{id}/replay", replay_inbox_request),
    PageRoute("POST", "/inbox/{id}/edit", replay_edited_request),
]
