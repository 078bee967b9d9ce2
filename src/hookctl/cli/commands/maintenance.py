"""`hookctl prune`, `backup`, `restore` and `migrate`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from hookctl.cli import options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display.output import print_message
from hookctl.cli.display.progress import show_progress
from hookctl.cli.options import declare_flag, declare_option
from hookctl.core.errors import UsageError
from hookctl.core.formatting import format_count, format_delivery_count
lazy from hookctl.core.restoring import Reapplied

app = create_typer_app()


@register_command(app, "prune", "hookctl prune --older-than 30d")
def prune_history(
    context: CommandContext,
    older_than: Annotated[str, declare_option("AGE", "The retention period, such as 30d.")],
    include_dead: Annotated[
        bool, declare_flag("--include-dead", "Also delete dead letters and failed forwards.")
    ] = False,
    dry_run: options.DryRun = False,
) -> None:
    """Delete history that is older than a retention period.

    It can run while workers are running. It keeps waiting deliveries, dead letters, idempotency keys, sequence
    numbers and the records that a queued outbox row depends on. It removes expired tokens, and deleted endpoints
    that have no history left.
    """
    with show_progress() as progress:
        pruned = context.hooks.prune(older_than, include_dead=include_dead, dry_run=dry_run, progress=progress)
    counts = f"{format_count(pruned.events, 'event')}, {format_delivery_count(pruned.deliveries)}"
    if pruned.endpoints:
        counts += f", {format_count(pruned.endpoints, 'deleted endpoint')}"
    context.print_result(
        pruned,
        f"{'Would prune' if dry_run else 'Pruned'} {counts} and {format_count(pruned.inbox, 'inbox request')}.",
    )


@register_command(app, "backup", "hookctl backup /var/backups/hookctl-$(date +%F).db")
def create_backup(
    context: CommandContext,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The backup file to create.")],
    force: Annotated[bool, declare_flag("--force", "Replace the file if it exists.")] = False,
) -> None:
    """Back up a SQLite store while it is in use."""
    with _exit_on_sigterm():
        path = context.hooks.backup(file, force=force)
    size = path.stat().st_size
    context.print_result({"file": str(path), "bytes": size}, f"Backed up to {path} ({size / 1e6:,.1f} MB).")


@register_command(app, "restore", "hookctl restore /var/backups/hookctl-2027-01-31.db")
def restore_backup(
    context: CommandContext,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="A file created by `backup`.")] = None,
    lift_sequences: Annotated[
        bool, declare_flag("--lift-sequences", "Only advance the sequence numbers, as needed after pg_restore.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Replace the existing store; a copy of it is kept.")] = False,
    old_key: Annotated[
        str | None,
        declare_option(
            "KEY", "The backup's encryption key if it has changed, or - for stdin.", envvar="HOOKCTL_OLD_KEY"
        ),
    ] = None,
) -> None:
    """Restore a backup, and advance its sequence numbers.

    Sequence numbers advance past any that were used, so that receivers do not discard new events as stale. The
    erasures and revocations that the replaced store recorded after the backup are applied again.
    """
    if (file is not None) == lift_sequences:
        raise UsageError("restore takes either a file or --lift-sequences")
    with _exit_on_sigterm():
        if file is None:
            restored = context.hooks.lift_sequences()
        else:
            restored = context.hooks.restore(file, replace=yes, old_key=options.read_secret(old_key))
    sequence_message = f"Sequences now continue above {restored.sequences_above}."
    context.print_result(
        restored, sequence_message if file is None else f"Restored {restored.store}. {sequence_message}"
    )
    if restored.previous:
        print_message(f"The previous store is kept as {restored.previous}")
    print_message("Events emitted since the backup are not in it, and what was pending then will be sent again.")
    _print_reapplied(restored.reapplied)
    for warning in restored.warnings:
        print_message(warning)


def _print_reapplied(reapplied: Reapplied) -> None:
    if reapplied.erasures:
        erasures = format_count(reapplied.erasures, "erasure")
        print_message(f"Applied {erasures} again, which removed {format_count(reapplied.erased_events, 'event')}.")
    if reapplied.revoked_tokens:
        print_message(f"Tokens, portal links and sessions revoked again: {reapplied.revoked_tokens:,}.")
    if reapplied.rotated_endpoints:
        print_message(f"These endpoints keep their rotated secrets: {', '.join(reapplied.rotated_endpoints)}")
    if reapplied.disabled_endpoints:
        endpoint_ids = ", ".join(reapplied.disabled_endpoints)
        print_message(
            f"These endpoints were deleted, disabled or rotated after the backup, and are disabled: {endpoint_ids}"
        )
        print_message("To resume one: hookctl endpoints enable ENDPOINT")


@register_command(app, "migrate", "hookctl migrate --to postgresql://hookctl@db.example.com/app")
def migrate_store(
    context: CommandContext, to: Annotated[str, declare_option("URL", "A PostgreSQL database with no store in use.")]
) -> None:
    """Migrate a SQLite store to PostgreSQL.

    Stop the workers first. Afterwards, the SQLite file is read-only.
    """
    with show_progress() as progress:
        counts = context.hooks.migrate(to, progress=progress)
    summary = f"{format_count(counts['endpoints'], 'endpoint')}, {format_count(counts['events'], 'event')}"
    context.print_result(
        counts, f"Moved {summary} and {format_delivery_count(counts['deliveries'])}; the counts match."
    )
    print_message("Now point --db or HOOKCTL_DB at the new store, and start the workers.")


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Convert SIGTERM to SystemExit, so that the partial file is deleted before the process exits.

    The cleanup subprocess is not enough, because a container's shutdown kills it too.
    """
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
