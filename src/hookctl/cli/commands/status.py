"""`hookctl status`."""

import sys
from typing import Annotated

import typer
lazy import msgspec

from hookctl.cli import hints
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import dashboard, output
from hookctl.cli.options import declare_flag, declare_option
from hookctl.core.errors import UsageError
from hookctl.core.limits import MAX_LAG_SECONDS
from hookctl.core.times import format_duration, parse_duration

app = create_typer_app()

_MAX_LAG = format_duration(MAX_LAG_SECONDS)


@register_command(app, "status", "hookctl status --check --max-lag 10m")
def show_status(
    context: CommandContext,
    watch: Annotated[
        bool, declare_flag("--watch", "Show a live dashboard, or print one line per second in a pipe.")
    ] = False,
    check: Annotated[
        bool, declare_flag("--check", "Print each problem that needs attention, and exit 1 if there is any.")
    ] = False,
    service: Annotated[bool, declare_flag("--service", "Ignore problems that customers' endpoints cause.")] = False,
    max_lag: Annotated[
        str, declare_option("DURATION", "The maximum lag of a delivery, forward, outbox row or relay.")
    ] = _MAX_LAG,
) -> None:
    """Show the backlog, workers and failing endpoints.

    --check fails on a missing, locked or full store, dead workers, an overdue delivery, a failed or overdue
    forward, or an unhealthy outbox. Without --service, it also fails on an endpoint that was disabled automatically
    or failed every challenge, and on a dead letter from the last day.
    """
    max_lag_seconds = parse_duration(max_lag)
    if watch and check:
        raise UsageError("--check and --watch are mutually exclusive", "choose one")
    if watch:
        with context.trap_stop_signals() as stop:
            dashboard.watch_status(context, max_lag_seconds, stop, service=service)
        return

    status = context.hooks.status(quiet=check)
    problems = hints.append_hints(status.problems(max_lag_seconds, service=service))
    if context.json:
        output.print_json(msgspec.structs.asdict(status) | {"problems": problems})
    elif not check:
        output.print_fields(dashboard.build_status_fields(status, max_lag_seconds))
        if status.worst_endpoints:
            output.print_line()
            output.print_table(status.worst_endpoints, dashboard.ENDPOINT_COLUMNS)
        if problems and status.exists:
            output.print_line()
            for problem in problems:
                output.print_line(("Attention: ", "red"), problem)
    elif not problems:
        output.print_line("ok")
    if check and problems:
        sys.stdout.flush()
        for problem in problems:
            output.print_message(f"error: {problem}", "red")
        raise typer.Exit(1)
