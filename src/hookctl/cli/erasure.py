"""Confirmation, progress and output for `accounts erase` and `events erase`."""

from collections.abc import Callable

from hookctl.cli.context import CommandContext
from hookctl.cli.display.progress import show_progress
from hookctl.core.formatting import format_count, format_delivery_count
lazy from hookctl.core.records import Erased


def run_erasure(context: CommandContext, erase: Callable[..., Erased], *, dry_run: bool, yes: bool) -> None:
    if not (dry_run or yes):
        context.require_confirmation(f"Erase {_describe_erasure(erase(dry_run=True))}, permanently?", yes=False)
    with show_progress() as progress:
        erased = erase(dry_run=dry_run, progress=progress)
    context.print_result(erased, f"{'Would erase' if dry_run else 'Erased'} {_describe_erasure(erased)}.")


def _describe_erasure(erased: Erased) -> str:
    events = format_count(erased.events, "event")
    deliveries = f"{format_delivery_count(erased.deliveries)} ({erased.cancelled:,} waiting)"
    copies = ""
    if erased.copies:
        copies = f", and its data in {erased.copies} {'copy' if erased.copies == 1 else 'copies'} of the store"
    if erased.resource is not None:
        return f"{events} and {deliveries} of {erased.resource} in {erased.account}{copies}"
    endpoints_and_tokens = f"{format_count(erased.endpoints, 'endpoint')} and {format_count(erased.tokens, 'token')}"
    return f"{events}, {deliveries}, {endpoints_and_tokens} of {erased.account}{copies}"
