"""`hookctl apply` and `hookctl export`."""

import sys
from typing import Annotated

import typer

from hookctl.cli import options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import output
from hookctl.cli.options import declare_flag
lazy from hookctl.client.configuring import Change
lazy from hookctl.client.files.yaml_text import load_dumped_yaml

app = create_typer_app()


@register_command(app, "apply", "hookctl apply endpoints.yaml --dry-run")
def apply_config(
    context: CommandContext,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A YAML file with a list under `endpoints:`, or - for stdin.")
    ],
    dry_run: options.DryRun = False,
    prune: Annotated[
        bool, declare_flag("--prune", "Delete endpoints that `apply` created and that the file no longer lists.")
    ] = False,
) -> None:
    """Create and update endpoints from a YAML file.

    The change is atomic and idempotent. Endpoints are matched by account and name. ${VAR} is read from the
    environment.
    """
    changes = context.hooks.apply(options.resolve_input(file), dry_run=dry_run, prune=prune)
    output.print_warnings(
        f"{change.account}/{change.name}: {warning}" for change in changes for warning in change.warnings
    )
    if context.json:
        output.print_json_array(changes)
        return
    for change in changes:
        if change.action != "unchanged":
            _print_change(change)
    output.print_change_counts([change.action for change in changes], dry_run=dry_run)
    if any(change.secret for change in changes):
        output.print_message("Save the new secrets now: they are not shown again.")


@register_command(app, "export", "hookctl export > endpoints.yaml")
def export_config(
    context: CommandContext,
    reveal: Annotated[
        bool, declare_flag("--reveal", "Print URLs and headers unmasked, with their credentials.")
    ] = False,
) -> None:
    """Print the endpoints as YAML for `apply`, without secrets."""
    text = context.hooks.export(reveal=reveal)
    if context.json:
        output.print_json(load_dumped_yaml(text))
    else:
        sys.stdout.buffer.write(text.encode())  # YAML already escapes control characters


def _print_change(change: Change) -> None:
    output.print_change(change.action, f"{change.account}/{change.name or change.id}", f"  {change.url}")
    for field, values in change.changes.items():
        old_value, new_value = (_format_value(value) for value in values)
        output.print_line(
            f"    {field}: {old_value} -> {new_value}", " (the hidden part differs)" * (old_value == new_value)
        )
    if change.public_key:
        output.print_line(f"    public key: {change.public_key} (for the endpoint {change.id})")
    if change.secret:
        output.print_line("    secret: ", (change.secret, "bold"))


def _format_value(value: object) -> str:
    return "(none)" if value is None or value == [] else ", ".join(value) if isinstance(value, list) else str(value)
