"""Parsing and validation of endpoint settings, shared by the CLI, files, the API and the portal's forms."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from hookctl.core import paths
from hookctl.core.errors import InvalidInput, UsageError
from hookctl.core.events.event import check_label
from hookctl.core.network import addresses, urls
from hookctl.core.times import Duration, parse_duration

MAX_CONCURRENCY = 1024
MAX_TIMEOUT_SECONDS = 3600
MAX_LIST_LENGTH = 1000
MAX_HEADER_BYTES = 16 * 1024

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_RESERVED_HEADERS = re.compile(
    r"webhook-(id|timestamp|signature|challenge)|content-(type|length|encoding)|transfer-encoding"
    r"|host|connection|keep-alive|expect|upgrade|te|trailer",
    re.IGNORECASE,
)


def check_header_name(name: str) -> None:
    if not _HEADER_NAME.fullmatch(name):
        raise InvalidInput("a header's name is empty, or has a space or another character that HTTP forbids")
    if _RESERVED_HEADERS.fullmatch(name):
        raise InvalidInput(f"the header {name} is set by hookctl", "leave it out")


def merge_headers(stored_headers: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """Apply `changes` to `stored_headers`: None removes a header, and a mask keeps it. Raises InvalidInput."""
    if not isinstance(changes, Mapping):
        raise InvalidInput("the headers must be a mapping of names to values")
    merged = {name.lower(): (name, value) for name, value in stored_headers.items()}
    for name, value in changes.items():
        check_header_name(name)
        if value is None or value == urls.MASK:
            if name.lower() not in merged:
                hint, code = (None, "header_not_found") if value is None else ("give the real value", None)
                raise InvalidInput(f"the endpoint has no stored header {name}", hint, code=code)
            if value is None:
                del merged[name.lower()]
        elif not isinstance(value, str) or not value.replace("\t", " ").isprintable():
            raise InvalidInput(f"the value of the header {name} must be text with no line break or control character")
        else:
            merged[name.lower()] = (name, value.strip())
    if sum(len(name) + len(value) for name, value in merged.values()) > MAX_HEADER_BYTES:
        raise InvalidInput("the custom headers are over the limit of 16 KiB")
    return dict(merged.values())


def parse_schedule(value: str | Iterable[Duration]) -> tuple[float, ...]:
    return tuple(map(parse_duration, parse_items(value)))


def parse_name(name: str) -> str:
    if "/" in check_label("name", name) or name.startswith("ep_"):
        raise InvalidInput(
            f"the name {name!r} has a slash or starts with ep_, so it is ambiguous with ACCOUNT/NAME or an id"
        )
    return name


def parse_items(value: str | Iterable[Any]) -> list[Any]:
    """Return the items of an iterable or of comma-separated text. `none` is the empty list."""
    items: list[Any] = []
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        items += filter(None, map(str.strip, item.split(","))) if isinstance(item, str) else [item]
    if len(items) > MAX_LIST_LENGTH:
        raise InvalidInput(f"a list is over the limit of {MAX_LIST_LENGTH} items")
    return [] if items == ["none"] else items


def parse_events(value: str | Iterable[str]) -> tuple[str, ...]:
    if not (patterns := parse_items(value)):
        raise InvalidInput("the endpoint would match no event", "give a pattern such as 'invoice.*' or '*'")
    return tuple(dict.fromkeys(check_label("event pattern", pattern, "events") for pattern in patterns))


def parse_flag(value: bool) -> bool:
    if value not in (True, False):  # the text "false" would count as true
        raise InvalidInput(f"expected true or false, not {value!r}")
    return bool(value)


def parse_timeout(value: Duration) -> float:
    if not 0.001 <= (seconds := parse_duration(value)) <= MAX_TIMEOUT_SECONDS:
        raise InvalidInput("the timeout must be between 1ms and 1h")
    return seconds


def parse_concurrency(value: int) -> int:
    if type(value) is not int or not 1 <= value <= MAX_CONCURRENCY:
        raise InvalidInput(f"the concurrency must be a whole number from 1 to {MAX_CONCURRENCY}")
    return value


def parse_rate_limit(value: float) -> float | None:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InvalidInput("the rate limit must be a positive number of requests a second, or 0 for none")
    return float(value) or None


def parse_networks(value: str | Iterable[str]) -> tuple[str, ...]:
    return addresses.parse_networks(parse_items(value))


def parse_path(value: str) -> str:
    """Return `value` as an absolute path, because workers may have another working directory."""
    return str(paths.expand_path(str(value)).absolute())


def merge_url(stored_url: str, url: str) -> str:
    url = urls.unmask_url(str(url), stored_url)
    if not stored_url or url != stored_url:
        urls.parse_input_url(url)
    return url


def mask_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return dict.fromkeys(headers, urls.MASK)


def parse_header_lines(lines: Iterable[str]) -> dict[str, str]:
    headers: dict[str, tuple[str, str]] = {}
    for line_number, line in enumerate(lines, 1):
        name, colon, value = line.partition(":")
        if not colon:  # the message omits the line, which may be a credential
            raise UsageError(f"header {line_number} has no colon", "write it as 'Name: value'", field="headers")
        if (name := name.strip()).lower() in headers:
            raise UsageError(f"the header {name} is given twice", field="headers")
        headers[name.lower()] = name, value.strip(" \t")
    return dict(headers.values())


def build_header_replacement(old_names: Iterable[str], new_headers: Mapping[str, str]) -> dict[str, str | None]:
    """Return the changes that replace `old_names` with `new_headers`, because an update merges headers by default."""
    new_names = {name.lower() for name in new_headers}
    return {**{name: None for name in old_names if name.lower() not in new_names}, **new_headers}
