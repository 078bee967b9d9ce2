"""Hold the state that all of a client's operations share, with the lookups and limits that depend on the actor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, get_args

import msgspec

from hookctl.client import account_limits
from hookctl.core.deliveries.outcome import Random
from hookctl.core.errors import InvalidInput, NotFound, UsageError, parse_field
from hookctl.core.events.event import MAX_LABEL_LENGTH, check_label, convert_label
from hookctl.core.limits import MAX_ID_LENGTH, RateLimit, check_size
from hookctl.core.records import DeliveryDetail, DeliveryStatus, Endpoint, EventDetail
from hookctl.core.roles import CUSTOMER, Actor
from hookctl.core.search_filters import MAX_STATUS_CODE
from hookctl.core.selection import Selection
from hookctl.core.times import TimeInput, format_rfc3339, parse_time
from hookctl.store.db.database import Database
lazy from hookctl.store import deliveries, endpoints, events, names, rate_limits

# Called with the stage of a long job, its completed count, and its total count if that is known.
type ProgressCallback = Callable[[str, int, int | None], None]
type TimeRange = tuple[float | None, float | None]


def ignore_progress(stage: str, completed_count: int, total_count: int | None) -> None:
    pass


class ClientConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Tuning parameters of a client."""

    max_chunk_events: int = 2048  # `emit_file` holds one chunk in memory at a time
    backlog_poll_interval_seconds: float = 2.0
    cpu_limiter: account_limits.CpuTimeLimiter = account_limits.CpuTimeLimiter()  # the default is process-wide


class ClientContext(msgspec.Struct, frozen=True):
    """A store, and the actor on whose behalf it is used.

    Every lookup by id goes through a `get_` method here, so another account's record is reported as not found.
    """

    db: Database
    actor: Actor
    random: Random
    config: ClientConfig = ClientConfig()

    def with_actor(self, actor: Actor) -> ClientContext:
        return msgspec.structs.replace(self, actor=actor)

    def get_endpoint(self, reference: str, account: str | None = None, *, include_deleted: bool = False) -> Endpoint:
        check_size("endpoint", reference, 2 * MAX_LABEL_LENGTH + 1)  # account/name
        account = self.actor.resolve_account(account)
        matches = endpoints.find_endpoints(self.db, reference, account, include_deleted=include_deleted)
        if not matches:
            raise NotFound(f"there is no endpoint {reference!r}", code="endpoint_not_found")
        if len(matches) > 1:
            hint = f"name the account too, as in {matches[0].account}/{matches[0].name}"
            raise InvalidInput(f"more than one account has an endpoint named {reference!r}", hint)
        return matches[0]

    def get_writable_endpoint(self, reference: str) -> Endpoint:
        endpoint = self.get_endpoint(reference)
        self.actor.require_write_access(endpoint.account)
        return endpoint

    def get_event(self, event_id: str) -> EventDetail:
        event = events.get_event(self.db, check_size("event", event_id, MAX_ID_LENGTH))
        if event is None or self.actor.account not in (None, event.account):
            raise NotFound(f"there is no event {event_id!r}", code="event_not_found")
        return event

    def get_delivery(self, delivery_id: str) -> DeliveryDetail:
        delivery = deliveries.get_delivery(self.db, check_size("delivery", delivery_id, MAX_ID_LENGTH))
        if delivery is None or self.actor.account not in (None, delivery.account):
            raise NotFound(f"there is no delivery {delivery_id!r}", code="delivery_not_found")
        return delivery

    def resolve_filters(self, filters: Mapping[str, Any], filters_type: type) -> Selection:
        """Validate `filters` against the keys of `filters_type`, and resolve their names, globs and times."""
        valid_names = filters_type.__annotations__.keys()
        if unknown_names := filters.keys() - valid_names:
            raise UsageError(f"there is no filter {min(unknown_names)!r}", f"use {', '.join(valid_names)}")
        values = {name: value for name, value in filters.items() if value is not None}
        values |= {name: convert_label(values[name]) for name in values.keys() & {"account", "resource"}}
        for name, value in values.items():
            if isinstance(value, str) and not value.strip():  # usually an unset shell variable
                raise UsageError(f"the filter {name!r} is empty", "give it a value, or leave it out", field=name)
        for name in values.keys() & {"status", "status_code"}:
            check_size(name, values[name], MAX_ID_LENGTH)
        if values.get("status", "pending") not in (statuses := get_args(DeliveryStatus)):
            raise UsageError(f"there is no status {values['status']!r}", f"use {', '.join(statuses)}")
        if not 0 <= values.get("status_code", 0) <= MAX_STATUS_CODE:
            raise UsageError(f"{values['status_code']} is not an HTTP status code")
        values["account"] = self.actor.resolve_account(values.get("account"))
        if "endpoint" in values:
            # The `account` filter disambiguates an endpoint name that several accounts use.
            values["endpoint"] = self.get_endpoint(values["endpoint"], values["account"], include_deleted=True).id
        if "event" in values:  # an unknown id raises NotFound instead of selecting nothing
            self.get_event(values["event"])
        if "resource" in values:
            check_label("resource", values["resource"])
        if (pattern := check_label("type", values.pop("type", "*"))) != "*":
            values["types"] = names.find_matching_types(self.db, pattern)
        for name in values.keys() & {"since", "until"}:
            values[name] = parse_field(name, parse_time, values[name], self.db.get_time())
        return Selection(**values)

    def parse_time_range(self, since: TimeInput | None, until: TimeInput | None) -> TimeRange:
        """Parse the range of an operation that sends. Reject a reversed range, which would silently send nothing."""
        now = self.db.get_time()
        start = None if since is None else parse_field("since", parse_time, since, now)
        end = None if until is None else parse_field("until", parse_time, until, now)
        if start is not None and end is not None and end < start:
            cause = f"until ({format_rfc3339(end)}) is before since ({format_rfc3339(start)})"
            raise InvalidInput(cause, "swap them; a duration counts back from now", field="until")
        return start, end

    def consume_rate_limit(self, rate_limit: RateLimit, token_count: int = 1) -> None:
        """Raise `RateLimited` if a customer exceeds `rate_limit`. Other roles are not limited."""
        if self.actor.role is CUSTOMER and self.actor.account is not None:
            rate_limits.consume_tokens(self.db, self.actor.account, rate_limit, token_count)

    def limit_concurrency(self) -> AbstractContextManager[None]:
        """Count the block against a customer's limit of concurrent slow operations. Other roles are not limited."""
        if self.actor.role is not CUSTOMER:
            return nullcontext()
        account_key = (self.db.address, self.actor.account)
        return account_limits.limit_concurrency(account_key, self.actor.limits.requests_at_once)

    def iterate_with_concurrency_limit[T](self, batches: Iterator[T]) -> Iterator[T]:
        with self.limit_concurrency():
            yield from batches

    def limit_cpu_time(self) -> AbstractContextManager[None]:
        """Charge the block's CPU time to a customer's or viewer's account. Other roles are not limited."""
        if not self.actor.has_restricted_role:
            return nullcontext()
        return self.config.cpu_limiter.limit_cpu_time((self.db.address, self.actor.account))
