"""`hookctl deliveries`."""

from typing import Annotated, Any

import typer

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display.deliveries import COLUMNS, print_batches, print_delivery
from hookctl.cli.display.output import print_json, print_message
from hookctl.cli.options import declare_flag
from hookctl.core.formatting import format_delivery_count
from hookctl.core.search_filters import DeliveryFilters
lazy from hookctl.client.deliveries import DeliveryVerb

app, group = create_command_group("deliveries", "hookctl deliveries list --dead")

FilterOptions: Any = options.create_filter_options(DeliveryFilters)


@register_command(group, "list", "hookctl deliveries list --endpoint billing --status failed --since 1h")
def list_deliveries(context: CommandContext, filters: FilterOptions, limit: options.Limit = 50) -> None:
    """List deliveries, newest first.

    --since and --until apply to the time of the last attempt, or to the creation time if there is no attempt.
    """
    deliveries = context.hooks.deliveries.stream(limit=options.get_fetch_limit(limit), **vars(filters))
    context.print_list("deliveries", deliveries, COLUMNS, limit)


@register_command(group, "show", "hookctl deliveries show msg_…")
def show_delivery(
    context: CommandContext,
    delivery_id: Annotated[str, typer.Argument(metavar="DELIVERY", help="The delivery's id (its webhook-id header).")],
) -> None:
    """Show a delivery and each of its attempts."""
    delivery = context.hooks.deliveries.show(delivery_id)
    if context.json:
        print_json(delivery)
    else:
        print_delivery(delivery)


def _register_bulk_command(verb: DeliveryVerb, progress_label: str, past_tense: str, help: str, example: str) -> None:
    def run_bulk_command(
        context: CommandContext,
        filters: FilterOptions,
        ids: Annotated[
            list[str] | None, typer.Argument(metavar="DELIVERY", help="Delivery ids. Omit them to use filters.")
        ] = None,
        all: Annotated[bool, declare_flag("--all", "Select every eligible delivery.")] = False,
        dry_run: options.DryRun = False,
    ) -> None:
        batches = context.hooks.deliveries.in_batches(verb, ids or (), all=all, dry_run=dry_run, **vars(filters))
        count = print_batches(context, batches, progress_label)
        print_message(f"{f'Would {verb}' if dry_run else past_tense} {format_delivery_count(count)}.")

    run_bulk_command.__doc__ = help
    register_command(group, verb, example)(run_bulk_command)


_register_bulk_command(
    "replay",
    "Replaying",
    "Replayed",
    "Resend as new deliveries with new ids.\n\n"
    "Each gets a full retry schedule. With filters, an event is replayed once per endpoint, and is skipped "
    "if a delivery to that endpoint is waiting. With --dead, the command is idempotent.",
    "hookctl deliveries replay --dead --endpoint billing",
)
_register_bulk_command(
    "retry",
    "Retrying",
    "Made due",
    "Retry pending deliveries now, with the same ids, skipping their backoff.",
    "hookctl deliveries retry --endpoint billing",
)
_register_bulk_command(
    "cancel",
    "Cancelling",
    "Cancelled",
    "Cancel pending and held deliveries, or with --dead, dead letters.\n\nThey keep their history.",
    "hookctl deliveries cancel --type invoice.draft --dry-run\nhookctl deliveries cancel --dead --endpoint billing",
)
