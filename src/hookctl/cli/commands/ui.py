"""`hookctl ui`."""

from hookctl.cli import options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.console import CONSOLE_PORT, NoOpen, serve_console
from hookctl.cli.context import CommandContext

app = create_typer_app()


@register_command(app, "ui", "hookctl ui")
def open_console(context: CommandContext, port: options.Port = CONSOLE_PORT, no_open: NoOpen = False) -> None:
    """Open the operator's console in a browser.

    It listens only on loopback. The printed sign-in link works once; in a terminal, press Enter for a new one.
    """
    with context.trap_stop_signals() as stop, context.open_for_server() as hooks:
        serve_console(context, hooks, port, stop, no_open=no_open)
