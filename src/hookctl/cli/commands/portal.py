"""`hookctl portal`."""

from typing import Annotated

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters
from hookctl.cli.display.output import print_message
from hookctl.cli.options import declare_flag, declare_option

app, group = create_command_group("portal", "hookctl portal link --account acme")

Account = Annotated[str, declare_option("ACCOUNT", "The customer's account.")]


@register_command(group, "link", "hookctl portal link --account acme --return-url https://app.example.com/settings")
def create_link(
    context: CommandContext,
    account: Account,
    read_only: Annotated[bool, declare_flag("--read-only", "Allow only read access.")] = False,
    expires: Annotated[str, declare_option("DURATION", "How long the unused link remains valid.")] = "1h",
    return_url: Annotated[
        str | None, declare_option("URL", "The URL of the portal's link back to your application.")
    ] = None,
    public_url: options.PublicUrl = None,
) -> None:
    """Create a single-use link to an eight-hour session."""
    link = context.hooks.portal.link(
        account=account, read_only=read_only, expires=expires, return_url=return_url, public_url=public_url
    )
    context.print_result(link, link.url)
    if not context.json:
        print_message(f"It works once, until {formatters.format_timestamp(link.expires_at)}.")


@register_command(group, "revoke", "hookctl portal revoke --account acme")
def revoke_access(context: CommandContext, account: Account) -> None:
    """Revoke all of an account's links and sessions."""
    revoked_count = context.hooks.portal.revoke(account=account)
    context.print_result(
        {"account": account, "revoked": revoked_count}, f"Revoked {revoked_count:,} of {account}'s links and sessions."
    )
