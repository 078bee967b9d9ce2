"""The form that creates or edits an endpoint. It has every setting that the customer role may set."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hookctl.core import ids
from hookctl.core.endpoints import setting_values
from hookctl.core.endpoints.setting_values import parse_items
from hookctl.core.endpoints.settings import RESET, SETTINGS, Setting
from hookctl.core.errors import InvalidInput, parse_field
from hookctl.core.events import payload
from hookctl.core.events.event import DEFAULT_ACCOUNT
from hookctl.core.formats.bodies import BUILT_IN_BODY_FORMATS
from hookctl.core.formats.oauth2 import KEYS
from hookctl.core.network import urls
from hookctl.core.records import Endpoint
from hookctl.core.roles import CUSTOMER, WRITERS
from hookctl.core.times import as_datetime
from hookctl.web.portal.page_context import PageContext, PageRoute, TemplateResponse
from hookctl.web.portal.pages.endpoints import list_type_options, show_action_result

_CUSTOMER_SETTINGS = {name: setting for name, setting in SETTINGS.items() if CUSTOMER in setting.roles}
_PREVIEW_EVENT_COUNT = 10


def show_create_form(context: PageContext) -> TemplateResponse:
    return _build_form_page(context, None)


def show_edit_form(context: PageContext, id: str) -> TemplateResponse:
    revision = context.hooks.endpoints.get_revision(id)
    endpoint = context.hooks.endpoints.show(id)
    page = _build_form_page(context, endpoint)
    page.values |= {"base_revision": revision, "digests": _digest_initial_values(endpoint)}
    return page


def create_endpoint(context: PageContext) -> TemplateResponse:
    settings = {name: value for name, value in _read_settings(context).items() if value is not RESET}
    endpoint = context.hooks.endpoints.create(
        settings.pop("url", ""), **settings, **context.get_filled_fields("account", "secret")
    )
    return show_action_result(context, endpoint.id, "The endpoint was created.", endpoint_with_secret=endpoint)


def update_endpoint(context: PageContext, id: str) -> TemplateResponse:
    endpoint = context.hooks.endpoints.show(id)
    base_revision = parse_field("base_revision", _parse_revision, context.get_field("base_revision"))
    context.hooks.endpoints.update(endpoint.id, base_revision=base_revision, **_read_changes(context, endpoint))
    return show_action_result(context, endpoint.id, "Your changes were saved.")


def preview_filter(context: PageContext) -> TemplateResponse:
    """List the account's recent events, marking those that match the form's filter."""
    hooks = context.hooks
    account = context.get_filled_fields("account")
    recent_events = hooks.events.list(limit=_PREVIEW_EVENT_COUNT, **account)
    matching_events = recent_events
    if text := context.get_field("filter"):
        # Without `since`, the search would scan far past the oldest of these events.
        since = as_datetime(ids.get_id_timestamp(recent_events[-1].id) - 0.001) if recent_events else None
        # The limit allows for 5 events emitted between the two queries.
        matching_events = hooks.events.preview(text, limit=_PREVIEW_EVENT_COUNT + 5, since=since, **account).events
    return TemplateResponse(
        "preview.html", recent_events=recent_events, matching_ids={event.id for event in matching_events}
    )


def _build_form_page(context: PageContext, endpoint: Endpoint | None) -> TemplateResponse:
    context.actor.require_role(WRITERS, "change endpoints")
    defaults = {name: setting.default for name, setting in _CUSTOMER_SETTINGS.items()} | dict(context.actor.defaults)
    return TemplateResponse(
        "endpoint_form.html",
        endpoint=endpoint,
        settings=_CUSTOMER_SETTINGS,
        value={name: getattr(endpoint, name, defaults[name]) for name in _CUSTOMER_SETTINGS},
        oauth2_inputs=_format_oauth2(endpoint.oauth2 if endpoint else None),
        account=context.get_field("account") or DEFAULT_ACCOUNT,
        locked=endpoint.locked if endpoint and context.actor.has_restricted_role else (),
        types=context.hooks.types.list(limit=len(type_options)) if (type_options := list_type_options(context)) else [],
        bodies=BUILT_IN_BODY_FORMATS,
    )


def _parse_revision(text: str) -> int | None:
    try:
        return int(text) if text else None
    except ValueError:
        raise InvalidInput("base_revision must be an integer") from None


def _read_changes(context: PageContext, endpoint: Endpoint) -> dict[str, Any]:
    """Return the submitted settings that differ from both the form's initial values and `endpoint`'s current values."""
    submitted = _read_settings(context)
    current_digests = _digest_initial_values(endpoint)
    changes = {
        name: value
        for name, value in submitted.items()
        if _digest_value(_CUSTOMER_SETTINGS[name], value)
        not in (context.get_field(f"digest_{name}"), current_digests[name])
    }
    if (
        "url" in changes
        and parse_field("url", urls.parse_url, changes["url"]).origin != urls.parse_url(endpoint.url).origin
    ):
        # Changing the origin can clear the credentials, so the user must enter them again or clear them.
        changes |= {name: value for name, value in submitted.items() if _CUSTOMER_SETTINGS[name].credential}
    if "headers" in changes:
        changes["headers"] = setting_values.build_header_replacement(endpoint.headers, changes["headers"])
    return changes


def _digest_initial_values(endpoint: Endpoint) -> dict[str, str]:
    """Hash each initial form value. Credentials are masked in `endpoint`, so the digests leak nothing."""
    values = {name: getattr(endpoint, name) for name in _CUSTOMER_SETTINGS}
    values["oauth2"] = _parse_oauth2(_format_oauth2(endpoint.oauth2))
    return {name: _digest_value(_CUSTOMER_SETTINGS[name], value) for name, value in values.items()}


def _digest_value(setting: Setting, value: Any) -> str:
    """Hash `value`, normalized so that a stored value and its unmodified form control give the same digest."""
    value = setting.default if value is RESET else value
    if setting.form == "list":
        value = sorted({value} if isinstance(value, str) else set(value))
    elif isinstance(value, str):
        value = value.strip()
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _format_oauth2(client: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the text of each OAuth2 input for `client`."""
    inputs = dict(client or {})
    if isinstance(inputs.get("resource"), list):
        inputs["resource"] = " ".join(inputs["resource"])
    if "params" in inputs:
        inputs["params"] = json.dumps(inputs["params"], ensure_ascii=False)
    return inputs


def _parse_oauth2(inputs: Mapping[str, str]) -> Any:
    client: dict[str, Any] = {key: text.strip() for key, text in inputs.items()}
    if len(resources := client.get("resource", "").split()) > 1:
        client["resource"] = resources
    if "params" in client:
        client["params"] = json.loads(payload.parse_json_setting("params field", client["params"]), parse_int=str)
    return client or RESET


def _read_settings(context: PageContext) -> dict[str, Any]:
    """Parse the submitted settings. Locked settings have disabled controls, which the browser omits."""
    return {
        name: _read_setting(context, setting) for name, setting in _CUSTOMER_SETTINGS.items() if name in context.form
    }


def _read_setting(context: PageContext, setting: Setting) -> Any:
    text = context.get_field(setting.name)
    if setting.name == "url":
        return text
    if setting.name == "events" and text == "some":
        return parse_field("events", parse_items, [*context.form.getlist("types"), context.get_field("patterns")])
    if setting.name == "body" and text == "template":
        return context.get_field("template")
    if setting.name == "oauth2":
        return parse_field("oauth2", _parse_oauth2, context.get_filled_fields(*KEYS))
    if setting.form == "headers":
        return setting_values.parse_header_lines(filter(str.strip, text.split("\n")))
    if setting.form == "flag":
        return "on" in context.form.getlist(setting.name)
    if setting.form in ("number", "integer"):
        with suppress(ValueError):  # the setting's parser reports the invalid text later
            return (float if setting.form == "number" else int)(text)
    return text or RESET


ROUTES = [
    PageRoute("GET", "/endpoints/new", show_create_form),
    PageRoute("GET", "/endpoints/{id}/edit", show_edit_form),
    PageRoute("POST", "/endpoints", create_endpoint),
    PageRoute("POST", "/endpoints/preview", preview_filter),
    PageRoute("POST", "/endpoints/{id}", update_endpoint),
]
