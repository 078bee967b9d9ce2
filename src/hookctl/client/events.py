"""Implement `hooks.events`."""

import builtins
from collections.abc import Iterator
from functools import partial
from typing import Unpack

import msgspec

from hookctl.client import erasure, redaction
from hookctl.client.context import ClientContext, ProgressCallback, ignore_progress
from hookctl.client.operation import deny_by_default, operation
from hookctl.client.paging import check_page_arguments, paginate
from hookctl.core.errors import InvalidInput, UsageError
from hookctl.core.events.event import Label, check_label, convert_label
from hookctl.core.limits import BULK_REPLAYS, MAX_ID_LENGTH, check_size
from hookctl.core.records import Delivery, Erased, Event, EventDetail, Preview
from hookctl.core.roles import APPLICATION, READERS, WRITERS
from hookctl.core.search_filters import EventFilters
from hookctl.core.selection import Selection
from hookctl.core.times import TimeInput
lazy from hookctl.core.filters.match_explainer import MAX_EXPLAINED_ENDPOINTS, MatchExplainer
lazy from hookctl.store import endpoints, events
lazy from hookctl.store.preview import FilterPreview
lazy from hookctl.store.queue import backfill


@deny_by_default
class Events:
    """Search, backfill and erase events. An unknown id raises `NotFound`, and an invalid filter `InvalidInput`."""

    def __init__(self, context: ClientContext) -> None:
        self._context = context

    @operation(roles=READERS, retry_safe=True)
    def list(
        self, *, limit: int = 50, cursor: str | None = None, filter: object = None, **filters: Unpack[EventFilters]
    ) -> builtins.list[Event]:
        """Return up to `limit` events (0 for all) that match `filters`, newest first, after the id `cursor`.

        `filter` is a content filter, in the syntax of an endpoint's `filter` setting.
        """
        return list(self.stream(limit=limit, cursor=cursor, filter=filter, **filters))

    @operation(roles=READERS, retry_safe=True)
    def stream(
        self, *, limit: int = 0, cursor: str | None = None, filter: object = None, **filters: Unpack[EventFilters]
    ) -> Iterator[Event]:
        """Iterate over the result of `list` for `limit`, `cursor`, `filter` and `filters`, in constant memory."""
        selection = self._context.resolve_filters(filters, EventFilters)
        if filter is None:
            return paginate(partial(events.fetch_page, self._context.db, selection), limit, cursor)
        return self._iterate_matches(self._create_preview(selection, filter, limit, cursor), limit, cursor)

    @operation(roles=READERS, retry_safe=True)
    def preview(
        self, filter: object, *, limit: int = 50, cursor: str | None = None, **filters: Unpack[EventFilters]
    ) -> Preview:
        """Return one page of `list` for `filter`, `limit`, `cursor` and `filters`, scanning a bounded number of events.

        The page may be short or empty and still have a `next_cursor`.
        """
        with self._context.limit_cpu_time():
            selection = self._context.resolve_filters(filters, EventFilters)
            return self._create_preview(selection, filter, limit, cursor).fetch_page(cursor, limit)

    @operation(roles=READERS, retry_safe=True)
    def show(self, event_id: str, *, endpoint: str | None = None) -> EventDetail:
        """Return the event `event_id`, and why `endpoint` (default: its account's first 100) does or does not match."""
        context = self._context
        with context.limit_cpu_time():
            event = context.get_event(event_id)
            event.data = msgspec.Raw(redaction.mask_event_data(context.actor, event.account, bytes(event.data)))
            if endpoint is None:
                candidates = endpoints.fetch_page(context.db, event.account, None, MAX_EXPLAINED_ENDPOINTS)
            else:
                candidates = [context.get_endpoint(endpoint, event.account)]
            first_deliveries = events.fetch_first_deliveries(context.db, event.id)
            event.endpoints = MatchExplainer(event).explain_matches(candidates, first_deliveries)
        event.more_endpoints = max(endpoints.count_endpoints(context.db, event.account) - len(event.endpoints), 0)
        return event

    @operation(roles=WRITERS, retry_safe="with_ids", audit="event.sent")
    def send(
        self,
        *event_ids: str,
        endpoint: str,
        since: TimeInput | None = None,
        until: TimeInput | None = None,
        dry_run: bool = False,
    ) -> builtins.list[Delivery]:
        """Backfill `event_ids` to `endpoint`, which must be in the same account, and return the new deliveries.

        Instead of ids, `since` and `until` select each event in that range that matches the endpoint and has no
        delivery to it. That form is idempotent, and raises if the range has been pruned. With `dry_run`, nothing is
        stored and the deliveries have no ids. Raise `UsageError` if both ids and `since` are given.
        """
        batches = self.send_in_batches(*event_ids, endpoint=endpoint, since=since, until=until, dry_run=dry_run)
        return [delivery for batch in batches for delivery in batch]

    @operation(roles=WRITERS, retry_safe="with_ids", audit="event.sent")
    def send_in_batches(
        self,
        *event_ids: str,
        endpoint: str,
        since: TimeInput | None = None,
        until: TimeInput | None = None,
        dry_run: bool = False,
    ) -> Iterator[builtins.list[Delivery]]:
        """Run `send` in constant memory. With `since`, each step of the iterator commits and yields one batch.

        `event_ids`, `endpoint`, `since`, `until` and `dry_run` are as in `send`. Return an iterator of lists of new
        deliveries. Raise `UsageError` if `since` is combined with ids or `until` lacks `since`, and `NotFound` for
        an unknown id.
        """
        context = self._context
        if since is None and until is not None:
            raise UsageError("send takes until only together with since", code="events_unclear", field="until")
        if since is None:
            # Sending by id bypasses the endpoint's patterns, which may be locked.
            context.actor.require_role([APPLICATION], "send events by id")
        if event_ids and since is not None:
            raise UsageError("send takes either event ids or a time", code="events_unclear")
        record = context.get_writable_endpoint(endpoint)
        start, end = context.parse_time_range(since, until)
        if start is None:
            checked_ids = [check_size("event", event_id, MAX_ID_LENGTH) for event_id in event_ids]
            return iter([backfill.send_events(context.db, record, checked_ids, dry_run=dry_run)])
        batches = backfill.enqueue_events_since(context.db, record, start, end, dry_run=dry_run)
        if not dry_run:
            context.consume_rate_limit(BULK_REPLAYS)
        return context.iterate_with_concurrency_limit(batches)

    @operation(roles=(APPLICATION,), retry_safe=False, audit="resource.erased")
    def erase(
        self, *, account: Label, resource: Label, dry_run: bool = False, progress: ProgressCallback = ignore_progress
    ) -> Erased:
        """Permanently delete the events of `resource` in `account` and their deliveries, and return the counts.

        It is safe to interrupt and to repeat. `dry_run` only counts. `progress` is called after each batch.
        """
        resource_text = check_label("resource", convert_label(resource))
        return erasure.erase_data(self._context, convert_label(account), resource_text, dry_run, progress)

    def _create_preview(self, selection: Selection, filter: object, limit: int, cursor: str | None) -> FilterPreview:
        check_page_arguments(limit, cursor)
        return FilterPreview(self._context.db, selection, partial(redaction.mask_envelope, self._context.actor), filter)

    def _iterate_matches(self, preview: FilterPreview, limit: int, cursor: str | None) -> Iterator[Event]:
        event_count = 0
        while True:
            with self._context.limit_cpu_time():
                page = preview.fetch_page(cursor, limit and limit - event_count)
            yield from page.events
            event_count += len(page.events)
            cursor = page.next_cursor
            if cursor is None or 0 < limit == event_count:
                return
            if self._context.actor.has_restricted_role:  # raise, because a truncated list would look complete
                cause = "there are too many events to filter at once"
                hint = "narrow the search, or preview it in pages"
                raise InvalidInput(cause, hint, code="search_too_large", field="filter")
