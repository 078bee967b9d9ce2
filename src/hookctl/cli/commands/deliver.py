"""`hookctl deliver`."""

from contextlib import ExitStack, closing
from typing import Annotated

import typer

from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters, output
from hookctl.cli.display.output import print_message
from hookctl.cli.display.progress import show_progress
from hookctl.cli.options import declare_flag
from hookctl.cli.sender import SenderOptions, run_sender
from hookctl.core.formatting import format_count
lazy from hookctl.cli.display import worker_log
lazy from hookctl.core.records import Summary
lazy from hookctl.net.loop import tune_garbage_collector

app = create_typer_app()


@register_command(app, "deliver", "hookctl deliver --watch --workers 2 --keep 30d")
def deliver_webhooks(
    context: CommandContext,
    drain: Annotated[
        bool, declare_flag("--drain", "Keep running, through retries and their backoff, until no delivery is pending.")
    ] = False,
    watch: Annotated[bool, declare_flag("--watch", "Run until stopped.")] = False,
    *,
    sender: SenderOptions,
) -> None:
    """Send the deliveries that are due.

    Any number of these processes can share one store. With --json, each attempt is logged as one line: on stdout
    with --watch, and otherwise on stderr, with one summary on stdout. The exit code is 1 if --timeout expires while
    deliveries are pending.
    """
    with ExitStack() as stack:
        stop = stack.enter_context(context.trap_stop_signals())
        log: worker_log.WorkerLog
        if context.json:
            log = worker_log.JsonLog(stderr=not watch)
        elif watch:
            log = worker_log.WatchLog()
        else:
            log = worker_log.ProgressLog(stack.enter_context(show_progress()), context.hooks.deliveries.backlog)
        stack.enter_context(closing(log))
        stack.enter_context(tune_garbage_collector())
        summary = run_sender(context, sender, log.report_events, stop, drain=drain, watch=watch)
    if context.json:
        output.print_json_lines([worker_log.build_summary_entry(summary)])
    else:
        output.print_wrapped(_format_summary(summary))
    if (summary.failed or summary.abandoned) and not context.json:  # with --json, stderr must contain only JSON lines
        print_message("To list the dead letters: hookctl deliveries list --dead")
    if summary.timed_out:
        print_message(f"error: --timeout expired with {summary.pending:,} still pending", "red")
        raise typer.Exit(1)


def _format_summary(summary: Summary) -> str:
    results = {"delivered": summary.delivered, "failed": summary.failed, "abandoned": summary.abandoned}
    results["led to a retry"] = summary.attempts - sum(results.values())
    counts = ", ".join(f"{count:,} {result}" for result, count in results.items() if count)
    sentences = [f"{format_count(summary.attempts, 'attempt')}: {counts}." if counts else "Nothing was sent."]
    if summary.pending:
        next_attempt = formatters.format_time_with_age(summary.next_attempt_at)
        sentences.append(f"{summary.pending:,} pending; the next is due at {next_attempt}.")
    if summary.held:
        sentences.append(f"{summary.held:,} held for disabled endpoints.")
    return " ".join(sentences if summary.pending or summary.held else [*sentences, "Nothing is waiting."])
