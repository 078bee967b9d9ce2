"""`hookctl demo`: end-to-end checks of the real sender and listener on a temporary store."""

from typing import Annotated

import typer

from hookctl.cli import options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.console import CONSOLE_PORT, NoOpen, serve_console
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters, output
from hookctl.cli.options import declare_flag
from hookctl.core.errors import UsageError
from hookctl.core.formatting import format_count
lazy from hookctl.cli.sample import checks
lazy from hookctl.cli.sample.checks import CheckResult
lazy from hookctl.cli.sample.traffic import open_sample_store, serve_sample_portal

app = create_typer_app()


@register_command(app, "demo", "hookctl demo\nhookctl demo --ui")
def run_demo(
    context: CommandContext,
    ui: Annotated[bool, declare_flag("--ui", "Open the console on sample traffic, until Ctrl-C.")] = False,
    port: options.Port = CONSOLE_PORT,
    no_open: NoOpen = False,
) -> None:
    """Run an end-to-end demo on a temporary store."""
    if ui:
        _serve_sample_console(context, port, no_open=no_open)
    elif no_open or port != CONSOLE_PORT:
        raise UsageError("--port and --no-open apply only to the console", "add --ui")
    else:
        _run_checks(context)


def _serve_sample_console(context: CommandContext, port: int, *, no_open: bool) -> None:
    output.print_message("Sending a week of sample webhooks over loopback, on a temporary store...")
    with (
        context.trap_stop_signals() as stop,
        open_sample_store(stop) as hooks,
        serve_sample_portal(hooks, stop) as create_portal_link,
    ):
        if not stop.is_set():
            serve_console(context, hooks, port, stop, no_open=no_open, create_portal_link=create_portal_link)


def _run_checks(context: CommandContext) -> None:
    results = []
    if not context.json:
        output.print_line("The real sender and listener, over loopback, on a temporary store.")
        output.print_line()
    with checks.run_checks() as steps:
        for number, step in enumerate(steps, 1):
            results.append(
                {"step": step.title, "ok": step.ok, "webhook_ids": [request.webhook_id for request in step.requests]}
            )
            if not context.json:
                _print_step(number, step)
    ok = all(result["ok"] for result in results)
    message = "All five checks passed. Next: hookctl --help" if ok else "Some checks failed."
    context.print_result({"ok": ok, "steps": results}, message)
    raise typer.Exit(0 if ok else 1)


def _print_step(number: int, step: CheckResult) -> None:
    title, action, requests, ok = step
    output.print_line((f"{number}. {title:<62}", "bold"), ("ok", "green") if ok else ("FAILED", "red"))
    output.print_line((f"   hookctl {action}", "dim"))
    for request in requests:
        signatures = format_count(len(request.message.headers.get("webhook-signature", "").split()), "signature")
        line = f"  {request.webhook_id}  {request.status_code}  {signatures}"
        output.print_line("   ", formatters.format_status(request.verdict, 9), line)
    if not requests:
        output.print_line("   nothing was sent")
    output.print_line()
