"""`hookctl events`."""

from functools import partial
from typing import Annotated, Any

import typer

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters, output
from hookctl.cli.display.deliveries import COLUMNS as DELIVERY_COLUMNS
from hookctl.cli.display.deliveries import print_batches
from hookctl.cli.display.output import Column
from hookctl.cli.erasure import run_erasure
from hookctl.cli.options import declare_option
from hookctl.cli.settings import read_json_option
from hookctl.core.errors import UsageError
from hookctl.core.formatting import format_delivery_count
from hookctl.core.search_filters import EventFilters
lazy from hookctl.core import ids, times
lazy from hookctl.core.records import Delivery, Event, Match

app, group = create_command_group("events", "hookctl events list --since 1h")

FilterOptions: Any = options.create_filter_options(EventFilters)

_COLUMNS: list[Column[Event]] = [
    Column("id", lambda event: event.id),
    Column("type", lambda event: event.type, min_width=14),
    Column("account", lambda event: event.account, min_width=8),
    Column("seq", lambda event: str(event.sequence)),
    Column(
        "when",
        lambda event: formatters.format_timestamp(event.timestamp),
        lambda event: formatters.format_relative_time(event.timestamp),
    ),
    Column("resource", lambda event: event.resource or "", min_width=0),
]
_DRY_RUN_COLUMNS: list[Column[Delivery]] = [
    Column("event", lambda delivery: delivery.event),
    Column("type", lambda delivery: delivery.type, min_width=0),
]
_MATCH_COLUMNS: list[Column[Match]] = [
    Column("endpoint", lambda match: match.name or match.endpoint, min_width=9),
    Column("matches", lambda match: "yes" if match.matches else "no"),
    Column("why", lambda match: match.detail, min_width=30),
]


@register_command(group, "list", "hookctl events list --account acme --type 'invoice.*' --since 2h")
def list_events(
    context: CommandContext,
    filters: FilterOptions,
    filter: Annotated[
        str | None, declare_option("JSON|@FILE", "Select only events that match this endpoint filter.")
    ] = None,
    limit: options.Limit = 50,
) -> None:
    """List events, most recently emitted first.

    --since and --until apply to the time of the emit, not to the event's timestamp.
    """
    event_filter = read_json_option("filter", filter) if filter and filter.startswith("@") else filter
    events = context.hooks.events.stream(limit=options.get_fetch_limit(limit), filter=event_filter, **vars(filters))
    context.print_list("events", events, _COLUMNS, limit)


@register_command(group, "show", "hookctl events show evt_…")
def show_event(
    context: CommandContext,
    event_id: Annotated[str, typer.Argument(metavar="EVENT", help="The event's id.")],
    endpoint: Annotated[
        str | None,
        declare_option(
            "ENDPOINT", "Explain the match for this endpoint only.", autocompletion=options.complete_endpoint
        ),
    ] = None,
) -> None:
    """Show an event, its data, its deliveries, and why each endpoint does or does not match it."""
    event = context.hooks.events.show(event_id, endpoint=endpoint)
    emitted_at = times.as_datetime(ids.get_id_timestamp(event.id))
    has_own_timestamp = abs(emitted_at - event.timestamp).total_seconds() >= 0.001
    fields: list[output.Field] = [
        ("Event", event.id),
        ("Type", event.type),
        ("Account", event.account),
        ("Sequence", str(event.sequence)),
        ("Resource", event.resource),
        ("Key", event.key),
        ("Happened", formatters.format_time_with_age(event.timestamp) if has_own_timestamp else None),
        ("Emitted", formatters.format_time_with_age(emitted_at)),
    ]
    context.print_record(event, fields)
    if not context.json:
        output.print_line()
        output.print_body(bytes(event.data))
        output.print_line()
        context.print_list("deliveries", context.hooks.deliveries.stream(event=event.id), DELIVERY_COLUMNS)
        if event.endpoints:
            output.print_line()
            context.print_table(event.endpoints, _MATCH_COLUMNS)
        if event.more_endpoints and endpoint is None:
            output.print_message(
                f"The account has {event.more_endpoints:,} more endpoints. Ask about one with --endpoint."
            )


@register_command(
    group, "send", "hookctl events send evt_… --endpoint billing\nhookctl events send --endpoint billing --since 3d"
)
def send_events(
    context: CommandContext,
    endpoint: Annotated[
        str, declare_option("ENDPOINT", "An endpoint of the events' account.", autocompletion=options.complete_endpoint)
    ],
    event_ids: Annotated[
        list[str] | None, typer.Argument(metavar="EVENT", help="Event ids. Omit them to use --since.")
    ] = None,
    since: options.Since = None,
    until: options.Until = None,
    dry_run: options.DryRun = False,
) -> None:
    """Backfill: send past events to an endpoint.

    --since, with or without --until, sends each matching event that the endpoint has no delivery for. That is
    idempotent, and fails for a time range that was pruned.
    """
    if not event_ids and since is None and until is None:
        raise UsageError("no events are named", code="events_unclear")
    batches = context.hooks.events.send_in_batches(
        *event_ids or (), endpoint=endpoint, since=since, until=until, dry_run=dry_run
    )
    count = print_batches(context, batches, "Sending", _DRY_RUN_COLUMNS if dry_run else DELIVERY_COLUMNS)
    output.print_message(f"{'Would queue' if dry_run else 'Queued'} {format_delivery_count(count)}.")


@register_command(group, "erase", "hookctl events erase --account acme --resource user_7 --dry-run")
def erase_events(
    context: CommandContext,
    account: Annotated[str, declare_option("ACCOUNT", "The account of the events.")],
    resource: Annotated[str, declare_option("ID", "The resource that the events are about.")],
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
) -> None:
    """Erase one resource's events, with their deliveries.

    It can run while workers are running, and is safe to interrupt and repeat. It cannot be undone.
    """
    run_erasure(
        context, partial(context.hooks.events.erase, account=account, resource=resource), dry_run=dry_run, yes=yes
    )
