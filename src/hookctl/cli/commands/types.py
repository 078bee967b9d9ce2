"""`hookctl types`."""

import sys
from typing import Annotated, Literal

import typer
lazy import msgspec
lazy from msgspec import Raw

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import output
from hookctl.cli.display.output import Column, print_message
from hookctl.cli.options import declare_flag, declare_option
from hookctl.core.errors import InvalidInput
lazy from hookctl.core.catalogue.types import EventType

app, group = create_command_group("types", "hookctl types list")

Name = Annotated[
    str,
    typer.Argument(metavar="NAME", help="The event type, such as invoice.paid.", autocompletion=options.complete_type),
]

_COLUMNS: list[Column[EventType]] = [
    Column("name", lambda event_type: event_type.name),
    Column("schema", lambda event_type: "yes" if _is_present(event_type.schema) else "no"),
    Column("example", lambda event_type: "yes" if _is_present(event_type.example) else "no"),
    Column("description", lambda event_type: (event_type.description or "").strip().partition("\n")[0], min_width=12),
]


@register_command(group, "add", "hookctl types add invoice.paid --schema @invoice.json")
def add_type(
    context: CommandContext,
    name: Name,
    description: Annotated[str | None, declare_option("TEXT", "A description of when the event is sent.")] = None,
    schema: Annotated[str | None, declare_option("JSON|@FILE", "A JSON Schema for its data; null for none.")] = None,
    example: Annotated[
        str | None, declare_option("JSON|@FILE", "Example data that matches the schema; null for none.")
    ] = None,
) -> None:
    """Add an event type, or update the given fields of one."""
    event_type = context.hooks.types.add(
        name,
        description=description,
        schema=_read_json_option("schema", schema),
        example=_read_json_option("example", example),
    )
    context.print_result(event_type, f"{event_type.name} is in the catalogue.")


@register_command(group, "list", "hookctl types list")
def list_types(context: CommandContext) -> None:
    """List the event types."""
    context.print_list("types", iter(context.hooks.types.list()), _COLUMNS)


@register_command(group, "show", "hookctl types show invoice.paid")
def show_type(context: CommandContext, name: Name) -> None:
    """Show a type, with its schema and example."""
    event_type = context.hooks.types.show(name)
    lines = (event_type.description or "").splitlines()
    context.print_record(
        event_type,
        [("Type", event_type.name), *(("" if index else "Description", line) for index, line in enumerate(lines))],
    )
    for label, text in ("Schema", event_type.schema), ("Example", event_type.example):
        if _is_present(text) and not context.json:
            output.print_line((label, "dim"))
            output.print_body(bytes(text), indent="  ")


@register_command(group, "remove", "hookctl types remove invoice.paid")
def remove_type(context: CommandContext, name: Name, dry_run: options.DryRun = False, yes: options.Yes = False) -> None:
    """Remove a type from the catalogue. Its events are kept.

    The command asks for confirmation in strict mode, because new events of the type are then rejected.
    """
    context.hooks.types.show(name)
    if not dry_run and context.hooks.types.strict():
        context.require_confirmation(f"Remove {name}, and reject its events from now on?", yes=yes)
    context.print_result(
        context.hooks.types.remove(name, dry_run=dry_run), f"{'Would remove' if dry_run else 'Removed'} {name}."
    )


@register_command(group, "strict", "hookctl types strict on")
def set_strict_mode(
    context: CommandContext,
    state: Annotated[
        Literal["on", "off"] | None, typer.Argument(metavar="on|off", help="Omit this to print the current mode.")
    ] = None,
) -> None:
    """Set whether invalid events are rejected or only warned about."""
    is_strict = context.hooks.types.strict(None if state is None else state == "on")
    mode = (
        "on: an event that does not match the catalogue is rejected"
        if is_strict
        else "off: an event that does not match the catalogue gets a warning"
    )
    context.print_result({"strict": is_strict}, f"Strict is {mode}.")
    if is_strict and not context.hooks.types.names():
        print_message("There are no types yet, so nothing is checked until one is added.", "yellow")


@register_command(group, "import", "hookctl types import openapi.yaml --dry-run")
def import_types(
    context: CommandContext,
    file: Annotated[str, typer.Argument(metavar="FILE", help="OpenAPI 3.0 to 3.2, as JSON or YAML; - is stdin.")],
    dry_run: options.DryRun = False,
    prune: Annotated[bool, declare_flag("--prune", "Remove the types that the file does not have.")] = False,
) -> None:
    """Import event types from an OpenAPI file's webhooks.

    The import is atomic and idempotent.
    """
    changes = context.hooks.types.import_(options.resolve_input(file), dry_run=dry_run, prune=prune)
    output.print_warnings(f"{change.name}: {warning}" for change in changes for warning in change.warnings)
    if context.json:
        output.print_json_array(changes)
        return
    for change in changes:
        if change.action != "unchanged":
            output.print_change(change.action, change.name, "  (the data of its envelope)" * change.envelope)
    output.print_change_counts([change.action for change in changes], dry_run=dry_run)


@register_command(group, "export", "hookctl types export > webhooks.yaml")
def export_types(context: CommandContext) -> None:
    """Print the catalogue as OpenAPI 3.1, in YAML or JSON."""
    text = context.hooks.types.export(as_json=context.json).encode()
    if context.json:
        output.print_json(Raw(text.rstrip()))
    else:
        sys.stdout.buffer.write(text)  # YAML already escapes control characters


def _is_present(text: msgspec.Raw) -> bool:
    return bytes(text) != b"null"


def _read_json_option(name: str, value: str | None) -> bytes | None:
    try:
        return None if value is None else options.read_data(value, name)
    except InvalidInput as error:
        raise error.with_location(f"--{name}") from None
