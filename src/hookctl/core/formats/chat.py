"""Render an event as a short chat message with mentions, links and markup disabled."""

import html
from itertools import islice

import msgspec

from hookctl.core.events.event import ALERTS_ACCOUNT, parse_envelope

_MAX_UTF16_UNITS = 1900  # Discord accepts 2,000 characters, and a Slack section 3,000
_MAX_FIELD_COUNT = 10
_MAX_NAME_LENGTH = 40
_MAX_VALUE_LENGTH = 120
_MAX_ALERT_LENGTH = 800
_MAX_PARSED_BYTES = 64 * 1024  # larger data is not parsed, and only its prefix is shown
_SUPPRESS_EMBEDS = 4


def render_slack(envelope: bytes) -> bytes:
    """Render `envelope` for Slack, which displays `blocks` in the channel and `text` in notifications."""
    text = _truncate_message(html.escape(_summarize_event(envelope), quote=False))
    block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
    plain_text_options = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
    return msgspec.json.encode({"text": text, "blocks": [block], **plain_text_options})


def render_discord(envelope: bytes) -> bytes:
    """Render `envelope` in a code block, the only way to stop Discord from linking URLs.

    Backticks are replaced, because a code block has no escape for them.
    """
    text = _truncate_message(_summarize_event(envelope).replace("`", "\N{MODIFIER LETTER GRAVE ACCENT}"))
    message = {"content": f"```\n{text}\n```", "allowed_mentions": {"parse": []}, "flags": _SUPPRESS_EMBEDS}
    return msgspec.json.encode(message)


def _summarize_event(envelope: bytes) -> str:
    event = parse_envelope(envelope)
    data = bytes(event.data)
    is_object = len(data) <= _MAX_PARSED_BYTES and data.startswith(b"{")
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw]) if is_object else {}
    if event.account == ALERTS_ACCOUNT and "message" in fields:
        lines = [f"hookctl: {event.type}", _format_value(fields["message"], _MAX_ALERT_LENGTH)]
        lines += [f"{name}: {_format_value(fields[name])}" for name in ("endpoint", "url") if name in fields]
    else:
        lines = [f"{event.type} ({', '.join(filter(None, (event.account, event.resource)))})"]
        for name, value in islice(fields.items(), _MAX_FIELD_COUNT):
            lines.append(f"{_truncate_text(name, _MAX_NAME_LENGTH)}: {_format_value(value)}")
        if len(fields) > _MAX_FIELD_COUNT:
            lines.append(f"and {len(fields) - _MAX_FIELD_COUNT:,} more")
        if not is_object:
            lines.append(_format_value(event.data))
    return "\n".join(map(_replace_unprintable, lines))


def _format_value(value: msgspec.Raw, max_length: int = _MAX_VALUE_LENGTH) -> str:
    view = memoryview(value)
    if bytes(view[:1]) == b'"' and len(view) <= _MAX_PARSED_BYTES:
        return _truncate_text(msgspec.json.decode(value), max_length)
    return _truncate_text(bytes(view[: 4 * max_length + 4]).decode(errors="ignore"), max_length)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _replace_unprintable(line: str) -> str:
    """Replace non-printable characters, so that a value cannot inject a line or a bidirectional override."""
    return (
        line if line.isprintable() else "".join([character if character.isprintable() else " " for character in line])
    )


def _truncate_message(text: str) -> str:
    if len(encoded_text := text.encode("utf-16-le")) <= 2 * _MAX_UTF16_UNITS:
        return text
    text = encoded_text[: 2 * _MAX_UTF16_UNITS].decode("utf-16-le", errors="ignore")
    return text[:-4] + text[-4:].partition("&")[0] + "…"  # do not truncate inside an HTML entity
