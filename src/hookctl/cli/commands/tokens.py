"""`hookctl tokens`."""

from typing import Annotated

import typer

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters
from hookctl.cli.display.output import Column, print_message
from hookctl.cli.options import declare_flag, declare_option
lazy from hookctl.core.records import Token

app, group = create_command_group("tokens", "hookctl tokens create --all-accounts")

_ALL_ACCOUNTS_LABEL = "(all)"
_COLUMNS: list[Column[Token]] = [
    Column("id", lambda token: token.id),
    Column("account", lambda token: token.account or _ALL_ACCOUNTS_LABEL, min_width=10),
    Column("name", lambda token: token.name or "", min_width=10),
    Column(
        "created",
        lambda token: formatters.format_timestamp(token.created_at),
        lambda token: formatters.format_relative_time(token.created_at),
    ),
    Column("access", lambda token: "read-only" if token.read_only else "full"),
    Column("expires", lambda token: formatters.format_timestamp(token.expires_at)),
]


@register_command(group, "create", "hookctl tokens create --account acme")
def create_token(
    context: CommandContext,
    account: Annotated[
        str | None,
        declare_option("ACCOUNT", "Create a customer token, which is limited to this account and cannot emit."),
    ] = None,
    all_accounts: Annotated[
        bool, declare_flag("--all-accounts", "Create an application token, which can access all accounts and emit.")
    ] = False,
    name: Annotated[str | None, declare_option("NAME", "A label for the token.")] = None,
    read_only: Annotated[bool, declare_flag("--read-only", "Allow only read access.")] = False,
    expires: Annotated[str | None, declare_option("DURATION", "The token's lifetime.")] = None,
) -> None:
    """Create a token, and show it once."""
    token = context.hooks.tokens.create(
        account=account, all_accounts=all_accounts, name=name, read_only=read_only, expires=expires
    )
    restrictions = [
        ("Access", "read-only" if token.read_only else None),
        ("Expires", formatters.format_time_with_age(token.expires_at)),
    ]
    context.print_record(
        token,
        [
            ("Id", token.id),
            ("Account", token.account or _ALL_ACCOUNTS_LABEL),
            *restrictions,
            ("Token", (token.token, "bold")),
        ],
    )
    if not context.json:
        print_message("Save the token now: it is not shown again.")


@register_command(group, "list", "hookctl tokens list")
def list_tokens(context: CommandContext, account: options.Account = None) -> None:
    """List the valid tokens."""
    context.print_list("tokens", iter(context.hooks.tokens.list(account=account)), _COLUMNS)


@register_command(group, "revoke", "hookctl tokens revoke tok_…")
def revoke_token(
    context: CommandContext, token_id: Annotated[str, typer.Argument(metavar="ID", help="The token's id.")]
) -> None:
    """Revoke a token and every credential created with it."""
    revoked = context.hooks.tokens.revoke(token_id)
    context.print_result(revoked, f"Revoked {revoked.id}.")
