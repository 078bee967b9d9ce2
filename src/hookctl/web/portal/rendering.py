"""The Jinja environment, with autoescaping, and its custom filters."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
lazy import jinja2

from hookctl.core import formatting

_MULTIBYTE_IN_HTML = re.compile("""[<>&"'\x80-\U0010ffff]""")


class Excerpt(NamedTuple):
    text: str
    is_truncated: bool


def render_template(template: str, values: Mapping[str, Any]) -> bytes:
    return _get_environment().get_template(template).render(values).encode(errors="replace")


def make_excerpt(text: str, max_bytes: int) -> Excerpt:
    """Indent `text` if it is JSON, and truncate it to at most `max_bytes` of escaped HTML."""
    if len(text) <= max_bytes:
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            text = indented if len(indented := msgspec.json.format(text, indent=2)) <= max_bytes else text
    prefix = text[:max_bytes]
    while (escaped_size := len(prefix) + 4 * len(_MULTIBYTE_IN_HTML.findall(prefix))) > max_bytes:
        prefix = prefix[: len(prefix) * max_bytes // escaped_size]
    return Excerpt(prefix, len(prefix) < len(text))


def _truncate_bytes(text: str, max_bytes: int) -> str:
    """Truncate a value that a page repeats. Jinja's `truncate` counts characters, and an escaped one takes 5 bytes."""
    prefix, is_truncated = make_excerpt(text, max_bytes)
    return prefix + "…" * is_truncated


def _build_link(path: str, *queries: Mapping[str, object], **parameters: object) -> str:
    fields = {name: value for query in (*queries, parameters) for name, value in query.items() if value}
    return f"#{path}?{urlencode(fields)}" if fields else f"#{path}"


def _format_sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (not text.endswith("."))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"build_link": _build_link}
    environment.filters |= {
        "truncate_bytes": _truncate_bytes,
        "format_count": formatting.format_count,
        "make_excerpt": make_excerpt,
        "format_headers": lambda headers: "\n".join(f"{name}: {value}" for name, value in headers.items()),
        "format_milliseconds": formatting.format_milliseconds,
        "format_number": "{:,}".format,
        "format_percent": formatting.format_percent,
        "format_sentence": _format_sentence,
        "format_duration": formatting.format_span,
    }
    return environment
