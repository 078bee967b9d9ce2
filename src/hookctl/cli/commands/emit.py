"""`hookctl emit`."""

from typing import Annotated

import typer

from hookctl.cli import options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display.output import print_message, print_warnings
from hookctl.cli.display.progress import show_progress
from hookctl.cli.options import declare_flag, declare_option
from hookctl.core.errors import UsageError
from hookctl.core.formatting import format_count, format_delivery_count

app = create_typer_app()


@register_command(
    app,
    "emit",
    """hookctl emit invoice.paid --data '{"total": 4200}' --key inv_7:paid\nhookctl emit --file events.jsonl""",
)
def emit_event(
    context: CommandContext,
    type: Annotated[
        str | None,
        typer.Argument(
            metavar="TYPE", help="The event type, such as invoice.paid.", autocompletion=options.complete_type
        ),
    ] = None,
    data: Annotated[str | None, declare_option("JSON|@FILE|-", "The event's data. [default: {}]")] = None,
    example: Annotated[
        bool, declare_flag("--example", "Take the data from the type's example in the catalogue.")
    ] = False,
    account: Annotated[
        str | None, declare_option("ACCOUNT", "The account (tenant) of the event. [default: default]")
    ] = None,
    resource: Annotated[
        str | None,
        declare_option(
            "ID", "The id of the resource that the event is about, so that receivers can detect stale events."
        ),
    ] = None,
    key: Annotated[
        str | None, declare_option("KEY", "The idempotency key. Emitting the same key again records no new event.")
    ] = None,
    at: Annotated[
        str | None, declare_option("TIME", "When the event occurred: a timestamp, or an age such as 2h. [default: now]")
    ] = None,
    file: Annotated[
        str | None,
        declare_option(
            "FILE|-",
            "Emit the events in this file: JSON Lines or an array of {type, data, account, resource, key, at}.",
        ),
    ] = None,
) -> None:
    """Record an event, and queue it for each matching endpoint.

    The command returns after the event and its deliveries are committed. A file is emitted atomically.
    """
    if file is not None and (type, data, resource, key, at) == (None,) * 5 and not example:
        _emit_file(context, file, account)
        return
    if file is not None:
        raise UsageError(
            "--file can be combined only with --account", "in a file, each event has its own type, data and time"
        )
    if type is None:
        raise UsageError("there is nothing to emit", "give a TYPE, as in: hookctl emit invoice.paid; or --file")
    if example and data is not None:
        raise UsageError("--example and --data are mutually exclusive", "use one of them")
    event_data = context.hooks.types.example(type) if example else options.read_data("{}" if data is None else data)
    event = context.hooks.emit(type, event_data, account=account, resource=resource, key=key, at=at)
    outcome = (
        "was emitted before; nothing new"
        if event.duplicate
        else f"emitted, with {format_delivery_count(len(event.deliveries))}"
    )
    context.print_result(event, f"{event.id} {outcome} (sequence {event.sequence})")
    if not event.deliveries and not event.duplicate:
        print_message(
            f"No endpoint of the account {event.account!r} matches this event, so it is sent nowhere.", "yellow"
        )
    print_warnings(event.warnings)
    _warn_about_held(event.held)


def _emit_file(context: CommandContext, file: str, account: str | None) -> None:
    with show_progress() as progress:
        imported = context.hooks.emit_file(options.resolve_input(file), account=account, progress=progress)
    emitted = format_count(imported.emitted, "event")
    duplicates = format_count(imported.duplicates, "duplicate")
    context.print_result(
        imported, f"Emitted {emitted}, with {format_delivery_count(imported.deliveries)}; {duplicates} ignored."
    )
    if imported.unmatched:
        print_message(f"No endpoint matches {imported.unmatched:,} of the events, so they are sent nowhere.", "yellow")
    if imported.mismatched:
        print_message(
            f"The catalogue does not match {imported.mismatched:,} of the events, which were emitted anyway.", "yellow"
        )
    print_warnings(imported.warnings)
    _warn_about_held(imported.held)


def _warn_about_held(held_count: int) -> None:
    if held_count:
        cause = "A matching endpoint is disabled, or awaits its challenge"
        print_message(f"{cause}: {format_delivery_count(held_count)} held. See: hookctl endpoints list", "yellow")
