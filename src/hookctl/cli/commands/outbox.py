"""`hookctl outbox`. The relay itself is `deliver --outbox`."""

from typing import Annotated, Literal

import typer

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import output
from hookctl.cli.options import declare_option
from hookctl.core.formatting import format_count

app, group = create_command_group("outbox", "hookctl outbox schema")


@register_command(group, "schema", "hookctl outbox schema --dialect postgresql | psql app")
def print_outbox_schema(
    context: CommandContext,
    dialect: Annotated[Literal["sqlite", "postgresql"], typer.Option(help="The application's database.")] = "sqlite",
    table: Annotated[str, declare_option("TABLE", "The table's name.")] = "webhook_outbox",
) -> None:
    """Print the SQL that creates the outbox table."""
    sql = context.hooks.outbox_schema(dialect, table)
    if context.json:
        output.print_json({"dialect": dialect, "sql": sql})
    else:
        print(sql, end="")


@register_command(group, "forget", "hookctl outbox forget postgresql://localhost/app")
def forget_outbox(
    context: CommandContext,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The database's path or URL, as `status` shows it.")],
    table: Annotated[str | None, declare_option("TABLE", "Deregister only this table.")] = None,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
) -> None:
    """Stop monitoring an outbox that is no longer used.

    Its table is not changed. The command asks for confirmation if rows are still waiting for their results.
    """
    outboxes = context.hooks.outbox_forget(source, table=table, dry_run=True)
    if not dry_run:
        if queued_count := sum(outbox.queued_rows for outbox in outboxes):
            context.require_confirmation(
                f"Forget it, and leave {format_count(queued_count, 'row')} marked as queued?", yes=yes
            )
        outboxes = context.hooks.outbox_forget(source, table=table)
    tables = ", ".join(outbox.table for outbox in outboxes)
    context.print_result(outboxes, f"{'Would forget' if dry_run else 'Forgot'} {tables} in {outboxes[0].source}.")
