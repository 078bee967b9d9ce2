"""`hookctl accounts`."""

from functools import partial
from typing import Annotated

import typer

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters
from hookctl.cli.display.output import Column, Field
from hookctl.cli.erasure import run_erasure
lazy from hookctl.core.records import AccountSummary

app, group = create_command_group("accounts", "hookctl accounts show acme")

Account = Annotated[str, typer.Argument(metavar="ACCOUNT", help="The account's name.")]

_COLUMNS: list[Column[AccountSummary]] = [
    Column("account", lambda account: account.name, min_width=12),
    Column("endpoints", lambda account: str(account.endpoints)),
    Column("failing", lambda account: str(account.failing)),
    Column("disabled", lambda account: str(account.disabled)),
    Column("seq", lambda account: str(account.sequence)),
    Column(
        "last event",
        lambda account: formatters.format_timestamp(account.last_event_at),
        lambda account: formatters.format_relative_time(account.last_event_at),
    ),
]


@register_command(group, "list", "hookctl accounts list")
def list_accounts(context: CommandContext, limit: options.Limit = 0) -> None:
    """List the accounts that have an endpoint, an event or a token."""
    context.print_list(
        "accounts", context.hooks.accounts.stream(limit=options.get_fetch_limit(limit)), _COLUMNS, limit, "first"
    )


@register_command(group, "show", "hookctl accounts show acme")
def show_account(context: CommandContext, account: Account) -> None:
    """Show an account's record counts."""
    detail = context.hooks.accounts.show(account)
    fields: list[Field] = [
        ("Account", detail.name),
        ("Endpoints", f"{detail.endpoints:,} ({detail.failing:,} failing, {detail.disabled:,} disabled)"),
        ("Events", f"{detail.events:,}"),
        ("Deliveries", f"{detail.deliveries:,} ({detail.waiting:,} waiting)"),
        ("Tokens", f"{detail.tokens:,}"),
        ("Sequence", str(detail.sequence)),
        ("Last event", formatters.format_time_with_age(detail.last_event_at)),
    ]
    context.print_record(detail, fields)


@register_command(group, "erase", "hookctl accounts erase acme --dry-run")
def erase_account(
    context: CommandContext, account: Account, dry_run: options.DryRun = False, yes: options.Yes = False
) -> None:
    """Erase an account's events, deliveries, endpoints and tokens.

    It can run while workers are running, and is safe to interrupt and repeat. It cannot be undone.
    """
    run_erasure(context, partial(context.hooks.accounts.erase, account), dry_run=dry_run, yes=yes)
