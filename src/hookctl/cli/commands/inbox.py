"""`hookctl inbox`."""

import base64
import os
from typing import Annotated, Literal

import typer

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters, output
from hookctl.cli.display.output import Column, print_message
from hookctl.cli.options import declare_flag, declare_option
from hookctl.core.errors import UsageError
from hookctl.core.formatting import format_count
lazy from hookctl.core.inbox import InboxItem

app, group = create_command_group("inbox", "hookctl inbox list")

_COLUMNS: list[Column[InboxItem]] = [
    Column("id", lambda item: item.id),
    Column("status", lambda item: formatters.format_status(item.status)),
    Column("path", lambda item: item.path, min_width=8),
    Column("result", lambda item: _describe_result(item) or item.verdict, min_width=10),
    Column(
        "when",
        lambda item: formatters.format_timestamp(item.received_at),
        lambda item: formatters.format_relative_time(item.received_at),
    ),
    Column("webhook id", lambda item: item.webhook_id, min_width=0),
]


def _describe_result(item: InboxItem) -> str | None:
    if item.status == "stale":
        return "not forwarded"
    return item.last_error or (str(item.last_status_code) if item.last_status_code else None)


@register_command(group, "list", "hookctl inbox list --status failed")
def list_requests(
    context: CommandContext,
    status: Annotated[
        Literal["pending", "processed", "failed", "stale"] | None, typer.Option(help="Select only this status.")
    ] = None,
    limit: options.Limit = 50,
) -> None:
    """List accepted requests, newest first."""
    context.print_list(
        "requests", context.hooks.inbox.stream(status=status, limit=options.get_fetch_limit(limit)), _COLUMNS, limit
    )


@register_command(group, "show", "hookctl inbox show msg_…")
def show_request(
    context: CommandContext,
    reference: Annotated[str, typer.Argument(metavar="ID", help="The request's id or webhook id.")],
) -> None:
    """Show a request's headers and body, and the application's response."""
    item = context.hooks.inbox.show(reference)
    fields: list[output.Field] = [
        ("Request", item.id),
        ("Webhook id", item.webhook_id),
        ("Also in", ", ".join(item.same_webhook_id) or None),
        ("Copy of", item.copy_of),
        ("Status", formatters.format_status(item.status)),
        ("Verdict", formatters.format_status(item.verdict)),
        ("Received", f"{formatters.format_time_with_age(item.received_at)} on port {item.port}, {item.path}"),
        ("Forwarding", format_count(item.attempt_count, "attempt") if item.attempt_count else None),
        ("Last result", _describe_result(item)),
        ("Took", f"{item.duration_ms:,.0f} ms" if item.duration_ms else None),
        ("Next attempt", formatters.format_time_with_age(item.next_attempt_at)),
        *(("" if index else "Headers", f"{name}: {value}") for index, (name, value) in enumerate(item.headers.items())),
    ]
    context.print_record(item, fields)
    if not context.json:
        output.print_line()
        output.print_body(base64.b64decode(item.body_base64) if item.body_base64 else item.body.encode())
        if item.response:
            output.print_line()
            output.print_line("The application's reply:")
            output.print_body(item.response.encode())


@register_command(group, "replay", "hookctl inbox replay --failed")
def replay_requests(
    context: CommandContext,
    references: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Request ids or webhook ids.")] = None,
    failed: Annotated[bool, declare_flag("--failed", "Replay every request whose forwarding failed.")] = False,
    body: Annotated[str | None, declare_option("JSON|@FILE|-", "Forward a copy with this body and a new id.")] = None,
) -> None:
    """Forward requests again, with a full retry schedule."""
    if body is None:
        items = context.hooks.inbox.replay(*references or (), failed=failed)
    elif failed or not references or len(references) > 1:
        raise UsageError("--body takes the id of one request")
    else:
        is_file = body == "-" or body.startswith("@")
        edited_body = options.read_bytes(body.removeprefix("@")) if is_file else os.fsencode(body)
        items = [context.hooks.inbox.replay_edited(references[0], edited_body)]
    count = context.print_table(items, _COLUMNS)
    message = f"{format_count(count, 'request')} queued for `hookctl listen --forward` on the same port."
    print_message(message if count else "No request has failed.")
