"""Implement `hooks.deliveries`."""

import builtins
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Literal, Unpack

import msgspec

from hookctl.client import redaction
from hookctl.client.context import ClientContext
from hookctl.client.operation import deny_by_default, operation
from hookctl.client.paging import paginate
from hookctl.core import limits
from hookctl.core.errors import InvalidInput, TooLarge, UsageError
from hookctl.core.events.event import ALERTS_ACCOUNT
from hookctl.core.records import Backlog, Delivery, DeliveryDetail, RequestView
from hookctl.core.roles import APPLICATION, CUSTOMER, READERS, WRITERS
from hookctl.core.search_filters import DeliveryFilters
lazy from hookctl.sender import request_view
lazy from hookctl.store import deliveries, events, names
lazy from hookctl.store.queue import pending, redelivery

DeliveryVerb = Literal["replay", "retry", "cancel"]


@deny_by_default
class Deliveries:
    """Search, replay, retry and cancel deliveries.

    `replay`, `retry` and `cancel` take `ids`, `filters` or `all=True`, and raise `UsageError` otherwise. With `ids`,
    one ineligible delivery fails the whole call; with `filters`, it is skipped. `dry_run` changes nothing.
    An unknown id raises `NotFound`, and an invalid filter raises `InvalidInput`.
    """

    def __init__(self, context: ClientContext) -> None:
        self._context = context

    @operation(roles=READERS, retry_safe=True)
    def list(
        self, *, limit: int = 50, cursor: str | None = None, **filters: Unpack[DeliveryFilters]
    ) -> builtins.list[Delivery]:
        """Return up to `limit` deliveries (0 for all) that match `filters`, newest first, after the id `cursor`."""
        return list(self.stream(limit=limit, cursor=cursor, **filters))

    @operation(roles=READERS, retry_safe=True)
    def stream(
        self, *, limit: int = 0, cursor: str | None = None, **filters: Unpack[DeliveryFilters]
    ) -> Iterator[Delivery]:
        """Iterate over the result of `list` for `limit`, `cursor` and `filters`, in constant memory."""
        selection = self._context.resolve_filters(filters, DeliveryFilters)
        return paginate(partial(deliveries.fetch_page, self._context.db, selection), limit, cursor)

    @operation(roles=READERS, retry_safe=True)
    def count(self, *, max_count: int | None = None, **filters: Unpack[DeliveryFilters]) -> int:
        """Return the number of deliveries that match `filters`, capped at `max_count`."""
        selection = self._context.resolve_filters(filters, DeliveryFilters)
        return deliveries.count_deliveries(self._context.db, selection, _check_upper_bound("max_count", max_count))

    @operation(roles=(APPLICATION,), retry_safe=True)
    def backlog(self) -> Backlog:
        """Return the numbers of pending and held deliveries, and the time of the next attempt."""
        return pending.get_backlog(self._context.db)

    @operation(roles=READERS, retry_safe=True)
    def show(self, delivery_id: str) -> DeliveryDetail:
        """Return the delivery `delivery_id` with its attempts."""
        return self._context.get_delivery(delivery_id)

    @operation(roles=READERS, retry_safe=True)
    def request(self, delivery_id: str, *, max_bytes: int | None = None) -> RequestView:
        """Return the request for `delivery_id` under the current settings, with its body truncated to `max_bytes`."""
        context = self._context
        _check_upper_bound("max_bytes", max_bytes)
        delivery = context.get_delivery(delivery_id)
        endpoint = context.get_endpoint(delivery.endpoint, include_deleted=True)
        with context.limit_cpu_time():  # a template can read and copy a large event many times
            stored_envelope = events.get_body(context.db, delivery.event)
            envelope = redaction.mask_envelope(context.actor, delivery.account, stored_envelope)
            return request_view.build_request_view(endpoint, delivery, envelope, context.db.get_time(), max_bytes)

    @operation(roles=WRITERS, retry_safe="with_ids", audit="delivery.replayed")
    def replay(
        self, *ids: str, all: bool = False, dry_run: bool = False, **filters: Unpack[DeliveryFilters]
    ) -> builtins.list[Delivery]:
        """Replay the selected deliveries, and return the new ones, each with a new id and a full retry schedule.

        `filters` replay each pair of event and endpoint once, and skip a pair that has a waiting delivery.
        `ids`, `filters` or `all` select the deliveries, and `dry_run` saves nothing. Raise `UsageError` for an
        ambiguous selection, `NotFound` for an unknown id, and `InvalidInput` for an invalid filter.
        """
        return list(chain.from_iterable(self.in_batches("replay", ids, all=all, dry_run=dry_run, **filters)))

    @operation(roles=WRITERS, retry_safe="with_ids", audit="delivery.retried")
    def retry(
        self, *ids: str, all: bool = False, dry_run: bool = False, **filters: Unpack[DeliveryFilters]
    ) -> builtins.list[Delivery]:
        """Make the selected pending deliveries due now, and return them. Their ids do not change.

        `ids`, `filters` or `all` select the deliveries, and `dry_run` saves nothing. Raise `UsageError` for an
        ambiguous selection, `NotFound` for an unknown id, and `InvalidInput` for an invalid filter.
        """
        return list(chain.from_iterable(self.in_batches("retry", ids, all=all, dry_run=dry_run, **filters)))

    @operation(roles=WRITERS, retry_safe="with_ids", audit="delivery.cancelled")
    def cancel(
        self, *ids: str, all: bool = False, dry_run: bool = False, **filters: Unpack[DeliveryFilters]
    ) -> builtins.list[Delivery]:
        """Cancel the selected waiting deliveries, or dead letters with `dead=True`, and return them.

        `ids`, `filters` or `all` select the deliveries, and `dry_run` saves nothing. Raise `UsageError` for an
        ambiguous selection, `NotFound` for an unknown id, and `InvalidInput` for an invalid filter.
        """
        return list(chain.from_iterable(self.in_batches("cancel", ids, all=all, dry_run=dry_run, **filters)))

    @operation(roles=WRITERS, retry_safe="with_ids", audit="delivery.bulk_changed")
    def in_batches(
        self,
        verb: DeliveryVerb,
        ids: Sequence[str] = (),
        *,
        all: bool = False,
        dry_run: bool = False,
        **filters: Unpack[DeliveryFilters],
    ) -> Iterator[builtins.list[Delivery]]:
        """Run the method named `verb` in constant memory. Each step of the iterator commits and yields one batch.

        `ids`, `filters` or `all` select the deliveries, and `dry_run` saves nothing. Raise `UsageError` for an
        ambiguous selection, `NotFound` for an unknown id, and `InvalidInput` for an invalid filter.
        """
        context = self._context
        actor = context.actor
        has_filters = any(bool(value) if name == "dead" else value is not None for name, value in filters.items())
        if bool(ids) == (has_filters or all):
            raise UsageError(f"{verb} takes either delivery ids or filters", code="selection_unclear")
        if actor.role is CUSTOMER and len(ids) > limits.REPLAYS.per_minute:
            raise TooLarge(f"{verb} takes at most {limits.REPLAYS.per_minute} ids at once", "use filters")
        selection = context.resolve_filters(filters, DeliveryFilters)
        records = [context.get_delivery(delivery_id) for delivery_id in ids]
        accounts = {selection.account, *(delivery.account for delivery in records)}
        if selection.endpoint:
            accounts.add(context.get_endpoint(selection.endpoint, include_deleted=True).account)
        if selection.event:
            accounts.add(context.get_event(selection.event).account)
        for account in filter(None, accounts):
            actor.require_write_access(account)
        if ids:
            selection = msgspec.structs.replace(selection, ids=sorted({delivery.id for delivery in records}))
        selections = [selection]
        if accounts == {None} and not actor.can_modify_account(ALERTS_ACCOUNT):
            writable_accounts = filter(actor.can_modify_account, names.list_account_names(context.db))
            selections = [msgspec.structs.replace(selection, account=account) for account in writable_accounts]
        if verb != "cancel" and not dry_run:
            context.consume_rate_limit(limits.REPLAYS if ids else limits.BULK_REPLAYS, len(ids) or 1)
        action = {"replay": redelivery.REPLAY, "retry": redelivery.RETRY, "cancel": redelivery.CANCEL}[verb]
        batches = (
            batch
            for account_selection in selections
            for batch in redelivery.apply_action(context.db, action, account_selection, dry_run=dry_run)
        )
        return batches if ids else context.iterate_with_concurrency_limit(batches)


def _check_upper_bound(name: str, value: int | None) -> int | None:
    if value is not None and not (isinstance(value, int) and 0 <= value < 2**63):
        raise InvalidInput(f"{name} must be a whole number, 0 or more", field=name)
    return value
