"""Options that several commands share, and functions that read their values."""

import codecs
import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import make_dataclass
from typing import Annotated, Any

import typer

from hookctl.core.errors import HookctlError, InvalidInput
from hookctl.core.search_filters import EventFilters, FilterSpec, get_filter_specs
lazy from hookctl.client.files.reading import File, open_text, read_file
lazy from hookctl.client.files.scheme_file import load_scheme
lazy from hookctl.client.hookctl import Hookctl
lazy from hookctl.core.events import payload
lazy from hookctl.core.formats.schemes import SCHEMES

MAX_INPUT_BYTES = 32 * 1024 * 1024


def declare_option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **settings)


def declare_flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def complete_endpoint(ctx: typer.Context, incomplete: str) -> list[str]:
    return _complete_names(ctx, lambda hooks: hooks.endpoints.names(incomplete))


def complete_type(ctx: typer.Context, incomplete: str) -> list[str]:
    return _complete_names(ctx, lambda hooks: [name for name in hooks.types.names() if name.startswith(incomplete)])


def _annotate_filter(name: str, spec: FilterSpec) -> Any:
    """Return the Typer annotation of the option for the filter `name`."""
    option_name = f"--{name.replace('_', '-')}"
    if spec.value_type is bool:
        return Annotated[bool, declare_flag(option_name, spec.description)]
    complete = {"type": complete_type, "endpoint": complete_endpoint}.get(name)
    option = declare_option(spec.metavar, spec.description, option_name, autocompletion=complete)
    return Annotated[spec.value_type | None, option]


def _complete_names(ctx: typer.Context, list_names: Callable[[Hookctl], list[str]]) -> list[str]:
    db = None
    current_ctx = ctx
    while current_ctx and not db:
        db = current_ctx.params.get("db")
        current_ctx = current_ctx.parent  # type: ignore[assignment]
    with suppress(HookctlError), Hookctl(db) as hooks:
        # Customers choose these names, and a shell would interpret a space or a $ in one.
        return [name for name in list_names(hooks) if re.fullmatch(r"\w[\w./@+-]*", name)]
    return []


Endpoint = Annotated[
    str,
    typer.Argument(
        metavar="ENDPOINT", help="The endpoint's id, name or account/name.", autocompletion=complete_endpoint
    ),
]
_EVENT_FILTER_SPECS = get_filter_specs(EventFilters)
Account: Any = _annotate_filter("account", _EVENT_FILTER_SPECS["account"])
Since: Any = _annotate_filter("since", _EVENT_FILTER_SPECS["since"])
Until: Any = _annotate_filter("until", _EVENT_FILTER_SPECS["until"])
Limit = Annotated[int, declare_option("N", "The maximum number of results; 0 for all.", min=0, max=10**9)]
DryRun = Annotated[bool, declare_flag("--dry-run", "Show what would be done, without changing anything.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
Headers = Annotated[
    list[str] | None, declare_option("'NAME: VALUE'", "An HTTP header. Repeat the option for more.", "--header", "-H")
]
Proxy = Annotated[str | None, declare_option("URL", "Send through this HTTP or SOCKS5 proxy.", envvar="HOOKCTL_PROXY")]
CaFile = Annotated[str | None, declare_option("FILE", "Trust these certificate authorities, and no others.")]
Host = Annotated[str, declare_option("HOST", "The address to listen on.")]
Port = Annotated[int, declare_option("PORT", "The port to listen on; 0 for any free one.", min=0, max=65535)]
PublicUrl = Annotated[
    str | None,
    declare_option("URL", "The public URL of `serve`. [env var: HOOKCTL_PUBLIC_URL; default: http://localhost:8070]"),
]
Scheme = Annotated[
    str,
    declare_option(
        "NAME|FILE",
        "The signature scheme: standard, stripe, github, shopify, slack, paddle, svix, twilio, or a scheme file.",
    ),
]
Secrets = Annotated[
    list[str] | None,
    declare_option(
        "SECRET", "A signing secret, or - for stdin. Repeat the option for more. [env var: HOOKCTL_SECRET]", "--secret"
    ),
]
EndpointId = Annotated[str | None, declare_option("ID", "The endpoint's id, which Ed25519 signatures cover.")]
Tolerance = Annotated[
    str, declare_option("DURATION", "The maximum difference between a request's timestamp and the current time.")
]


def create_filter_options(filters_type: type) -> Any:
    """Return a dataclass with one option for each filter of `filters_type`."""
    fields = [
        (name, _annotate_filter(name, spec), False if spec.value_type is bool else None)
        for name, spec in get_filter_specs(filters_type).items()
    ]
    return make_dataclass(filters_type.__name__, fields)


def get_fetch_limit(limit: int) -> int:
    """Return `limit` + 1, which reveals whether a list is truncated, or 0 for no limit."""
    return limit and limit + 1


def resolve_input(source: str) -> File:
    return sys.stdin.buffer if source == "-" else source


def read_bytes(source: str) -> bytes:
    """Read the file `source`, or stdin for `-`, without decoding it."""
    return read_file(resolve_input(source), MAX_INPUT_BYTES)


def read_text(source: str) -> str:
    content = read_bytes(source)
    try:
        return open_text(io.BytesIO(content)).read()
    except UnicodeDecodeError:
        raise InvalidInput(f"{'the input' if source == '-' else source} is not UTF-8", "save it as UTF-8") from None


def read_data(data: str, name: str = "data") -> bytes:
    """Read and validate `JSON`, `@FILE` or `-`. Errors refer to the option `--name`."""
    if data == "-" or (data.startswith("@") and data != "@"):
        return payload.compact_json(read_text(data.removeprefix("@")).encode(), noun=name)
    hint = f"""put the {name} in single quotes, as in --{name} '{{"total": 4200}}', or in a file: --{name} @FILE"""
    return payload.compact_json(data.encode(errors="surrogateescape").removeprefix(codecs.BOM_UTF8), hint, name)


def read_scheme(scheme: str) -> str | dict[str, Any]:
    if scheme in SCHEMES:  # without loading a YAML parser
        return scheme

    return load_scheme(scheme)


def read_secret(secret: str | None) -> str | None:
    """Read an option that takes exactly one secret. `-` is stdin."""
    text = read_text("-").strip("\r\n") if secret == "-" else secret
    if text and (line_count := len(_split_secrets(text))) > 1:
        raise InvalidInput(f"expected one secret, but the value has {line_count} lines", "give only one line")
    return text


def read_secrets(secrets: list[str] | None) -> list[str]:
    """Read one secret per line, for the receiving commands, which alone read HOOKCTL_SECRET."""
    if not secrets and "HOOKCTL_SECRET" in os.environ:
        return _split_secrets(os.environ["HOOKCTL_SECRET"])
    return [line for value in secrets or () for line in _split_secrets(read_text("-") if value == "-" else value)]


def _split_secrets(text: str) -> list[str]:
    """Return the non-blank lines. Blank text is one empty secret, so that it is rejected instead of ignored."""
    return [line for line in re.split(r"[\r\n]", text) if line.strip()] or [""]
