"""The event type list and detail pages."""

from hookctl.core.catalogue.types import NULL
from hookctl.web.portal.page_context import PageContext, PageRoute, TemplateResponse, fetch_page_variables
lazy from hookctl.core.catalogue.schema_fields import list_schema_fields


def list_event_types(context: PageContext) -> TemplateResponse:
    return TemplateResponse(
        "catalogue.html", **fetch_page_variables(context, context.hooks.types.list, page_size=50, cursor_field="name")
    )


def show_event_type(context: PageContext) -> TemplateResponse:
    event_type = context.hooks.types.show(context.get_field("name"))
    example = None if event_type.example == NULL else bytes(event_type.example).decode()
    return TemplateResponse("type.html", type=event_type, fields=list_schema_fields(event_type.schema), example=example)


ROUTES = [PageRoute("GET", "/catalogue", list_event_types), PageRoute("GET", "/catalogue/type", show_event_type)]
