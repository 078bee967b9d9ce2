"""Parse and load the `body` setting, which selects the format of the request body."""

from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from hookctl.core.cache import SizeBoundedCache
from hookctl.core.errors import InvalidInput
from hookctl.core.events import payload
from hookctl.core.events.event import extract_data, parse_envelope
from hookctl.core.formats import chat
from hookctl.core.formats.templates import BodyTemplate
from hookctl.core.limits import check_size

MAX_TEMPLATE_BYTES = 16 * 1024

_MAX_CACHE_BYTES = 64 * 1024 * 1024
_MAX_CHAT_OVERHEAD_BYTES = 12 * 1024
_MAX_CLOUDEVENT_OVERHEAD_BYTES = 4096  # the maximum overhead over the envelope, with a percent-encoded account


class BodyFormat(NamedTuple):
    render: Callable[[bytes], bytes]  # maps the envelope to the request body
    estimate_size: Callable[[int], int]  # maps the envelope size to the maximum bytes that rendering adds
    content_type: str = "application/json"


def _render_cloudevent(envelope: bytes) -> bytes:
    event = parse_envelope(envelope)
    attributes = {
        "specversion": "1.0",
        "id": event.id,
        "source": f"/accounts/{quote(event.account, safe='')}",
        "type": event.type,
        "time": event.timestamp,
        **({"subject": event.resource} if event.resource else {}),
        "sequence": f"{event.sequence:020}",  # zero-padded, because CloudEvents compares sequences as strings
        "datacontenttype": "application/json",
    }
    return msgspec.json.encode({**attributes, "data": event.data})


BUILT_IN_BODY_FORMATS = {
    "envelope": None,
    "data": BodyFormat(lambda envelope: bytes(extract_data(envelope)), lambda size: size),
    "slack": BodyFormat(chat.render_slack, lambda size: size + _MAX_CHAT_OVERHEAD_BYTES),
    "discord": BodyFormat(chat.render_discord, lambda size: size + _MAX_CHAT_OVERHEAD_BYTES),
    "cloudevents": BodyFormat(
        _render_cloudevent, lambda size: size + _MAX_CLOUDEVENT_OVERHEAD_BYTES, "application/cloudevents+json"
    ),
}


def parse_body_setting(value: object) -> str:
    """Validate `value`, and return a built-in format name or a template.

    A template is returned as compact JSON text, which preserves numeric precision.
    """
    if isinstance(value, str) and value in BUILT_IN_BODY_FORMATS:
        return value
    is_json_text = isinstance(value, str) and value.lstrip().startswith(("{", "[", '"'))
    if not (is_json_text or isinstance(value, dict | list | tuple | bytes)):
        hint = f"use {', '.join(BUILT_IN_BODY_FORMATS)}, or a template in JSON"
        raise InvalidInput(f"there is no body format {str(value)[:40]!r}", hint)
    text = payload.parse_json_setting("template", value)
    BodyTemplate(check_size("body", text, MAX_TEMPLATE_BYTES)).check_subscripts()
    return text.decode()


_template_cache = SizeBoundedCache[str, tuple[BodyFormat, int]](_MAX_CACHE_BYTES, lambda _, entry: entry[1])


def load_body_format(setting: str) -> BodyFormat | None:
    """Return the format for `setting`, or None if the envelope is sent unmodified."""
    if setting in BUILT_IN_BODY_FORMATS:
        return BUILT_IN_BODY_FORMATS[setting]
    if entry := _template_cache.get(setting):
        return entry[0]
    template = BodyTemplate(setting.encode())
    node_count = 1 + sum(len(path) for paths in template.paths.values() for path in paths)
    estimated_bytes = 2 * len(setting) + 1024 * node_count
    return _template_cache.put(setting, (BodyFormat(template.render_body, template.estimate_size), estimated_bytes))[0]
