"""`hookctl sign` and `hookctl verify`, which need no store and no network."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from hookctl.cli import hints, options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import output
from hookctl.cli.options import declare_option
from hookctl.core.errors import HookctlError, InvalidInput, UsageError, VerificationError
lazy from hookctl.core.endpoints.setting_values import parse_header_lines
lazy from hookctl.core.events import payload
lazy from hookctl.receiver import verification
lazy from hookctl.receiver.verification import iterate_header_pairs, normalize_headers

app = create_typer_app()

Body = Annotated[str, typer.Argument(metavar="FILE", help="The file with the exact request body, or - for stdin.")]
Url = Annotated[
    str,
    declare_option(
        "URL", "The public URL, which Twilio signatures cover.", "--url", "--public-url", show_default=False
    ),
]

# Also matches JSON after a comment or a code fence, so that the parse error identifies those.
# A leading [ alone is not enough, because log lines can start with one.
_JSON_START = re.compile(r"""(\s*+(//|/\*|#|```).*+)*+\s*+(\{|\[\s*[]["'{])""")


@register_command(app, "sign", "hookctl sign body.json --secret whsec_… > headers.txt")
def sign_body(
    context: CommandContext,
    file: Body = "-",
    secret: options.Secrets = None,
    scheme: options.Scheme = "standard",
    id: Annotated[str | None, declare_option("ID", "The webhook's id. [default: a new one]", "--id")] = None,
    type: Annotated[
        str | None,
        declare_option("TYPE", "The event type, for a scheme that uses {type}. [default: the body's type]", "--type"),
    ] = None,
    timestamp: Annotated[
        int | None, declare_option("SECONDS", "The Unix time of the signature. [default: now]", min=0)
    ] = None,
    url: Url = "",
    endpoint_id: options.EndpointId = None,
) -> None:
    """Print the signature headers for a body."""
    secrets = _read_secrets(secret, file)
    signed = verification.sign_request(
        options.read_bytes(file),
        secrets,
        scheme=options.read_scheme(scheme),
        webhook_id=id,
        event_type=type,
        at=timestamp,
        url=url,
        endpoint_id=endpoint_id,
    )
    if context.json:
        output.print_json(signed.headers)
    else:
        for name, value in signed.headers.items():
            output.print_line(f"{name}: {value}")
    if signed.url != url:
        output.print_message(f"Send it to {signed.url}")


@register_command(app, "verify", "hookctl verify body.json --headers headers.txt --secret whsec_…")
def verify_body(
    context: CommandContext,
    file: Body = "-",
    secret: options.Secrets = None,
    scheme: options.Scheme = "standard",
    header: options.Headers = None,
    headers: Annotated[
        str | None, declare_option("FILE", "A file of headers, as JSON or one per line.", "--headers")
    ] = None,
    tolerance: options.Tolerance = "5m",
    url: Url = "",
    endpoint_id: options.EndpointId = None,
) -> None:
    """Verify a body's signature, and explain any failure."""
    secrets = _read_secrets(secret, file, headers)
    file_headers = _normalize_raw_headers(_read_header_file(headers) if headers else ())
    all_headers = file_headers | _normalize_raw_headers(parse_header_lines(header or ()).items())
    try:
        verification.verify(
            options.read_bytes(file),
            all_headers,
            secrets,
            scheme=options.read_scheme(scheme),
            tolerance=tolerance,
            url=url,
            endpoint_id=endpoint_id,
        )
    except VerificationError as error:
        if context.json:
            output.print_json(
                {"verified": False, "reason": hints.join_clauses(error.cause, hints.get_error_hint(error))}
            )
        raise
    context.print_result({"verified": True, "reason": None}, "Verified.")


def _read_secrets(secret: list[str] | None, *files: str | None) -> list[str]:
    if [*files, *(secret or ())].count("-") > 1:
        raise UsageError("only one of the body, the headers and the secret can come from stdin", "use a file")
    return options.read_secrets(secret)


def _normalize_raw_headers(headers: Iterable[tuple[object, object]]) -> dict[str, str]:
    return normalize_headers([[str(part).strip().encode(errors="replace") for part in pair] for pair in headers])


def _read_header_file(source: str) -> list[tuple[object, object]]:
    """Read headers from the output of `sign` (text or JSON), a raw request, a log or `curl -v`."""
    text = options.read_text(source)
    source_name = "the input" if source == "-" else source
    lines = (line.lstrip("> \t").split(":", 1) for line in text.splitlines() if ":" in line)
    try:
        headers = list(iterate_header_pairs(_parse_json_headers(text) if _JSON_START.match(text) else lines))
    except HookctlError as error:
        raise error.with_location(source_name) from None
    if not headers:
        raise InvalidInput(f"there are no headers in {source_name}", "write one header per line, as Name: value")
    return headers


def _parse_json_headers(text: str) -> Any:
    document = json.loads(payload.compact_json(text.encode()), parse_int=str, parse_float=str)
    for wrapper in ("request", "headers"):  # unwrap a request object from a log or a HAR entry
        if isinstance(document, dict) and isinstance(document.get(wrapper), dict | list):
            document = document[wrapper]
    return document
