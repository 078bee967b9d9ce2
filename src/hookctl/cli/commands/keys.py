"""`hookctl keys`."""

from typing import Annotated

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display.output import print_message
from hookctl.cli.options import declare_option
from hookctl.core.formatting import format_count

app, group = create_command_group("keys", "export HOOKCTL_KEY=$(hookctl keys generate)")


@register_command(group, "generate", "export HOOKCTL_KEY=$(hookctl keys generate)")
def generate_key(context: CommandContext) -> None:
    """Print a new encryption key."""
    key = context.hooks.generate_key()
    context.print_result({"key": key}, key)
    print_message(
        "Keep the key separate from the store and its backups. Without it, their secrets cannot be decrypted."
    )


@register_command(group, "encrypt", "HOOKCTL_OLD_KEY=$HOOKCTL_KEY HOOKCTL_KEY=$NEW_KEY hookctl keys encrypt")
def encrypt_store(
    context: CommandContext,
    old_key: Annotated[
        str | None,
        declare_option("KEY", "The store's current key, if it has one, or - for stdin.", envvar="HOOKCTL_OLD_KEY"),
    ] = None,
) -> None:
    """Encrypt a store with HOOKCTL_KEY, or rotate its key.

    It also erases the previous values from the database's files. If it cannot, it fails and reports the cause.
    """
    counts = context.hooks.encrypt(old_key=options.read_secret(old_key))
    summary = f"{format_count(counts['endpoints'], 'endpoint')} and {format_count(counts['inbox'], 'inbox request')}"
    context.print_result(counts, f"Encrypted the credentials of {summary}.")
    print_message("Restart the workers and servers with this key.")
    print_message("Earlier backups and PostgreSQL's write-ahead log are unchanged.")
