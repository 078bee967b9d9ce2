"""Routes under /webhooks/events.

An emit is `validate_request`, the group commit of `create_committer`, and `get_emit_status`. For the most common
request, `emit_fast_path.py` calls those three without the route.
"""

import hashlib
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, UnsetType

from hookctl.client.emitting.event_file import NewEvent
from hookctl.client.group_commit import AsyncGroupCommitter
from hookctl.client.hookctl import Hookctl
from hookctl.client.operation import get_spec
from hookctl.core.errors import ErrorLocation, HookctlError, InvalidInput, TooLarge
from hookctl.core.events import traceparent
from hookctl.core.events.event import MAX_LABEL_LENGTH, ValidatedEvent, check_label, parse_event
from hookctl.core.limits import MAX_BODY_BYTES
from hookctl.core.records import Emitted, Event, EventDetail
from hookctl.web.api.auth import Authenticator, Caller
from hookctl.web.api.routing import Operation, Query, StatusResult
from hookctl.web.api.schemas import EventQuery, Page, fetch_api_page
from hookctl.web.problems import UnauthorizedError

MAX_BATCH_EVENTS = 10_000
EMIT_PATH = "/webhooks/events"
EMIT_ROLES = get_spec(Hookctl.emit_each).roles

_KEY_DESCRIPTION = (
    "The idempotency key. In an array, each event without a key gets this value, a colon and its index; "
    "if that would exceed 255 characters, the value is shortened with a digest."
)
_TRACEPARENT_DESCRIPTION = "The W3C trace context that the events' attempts belong to. A malformed one is ignored."


class EmitHeaders(msgspec.Struct, rename={"key": "Idempotency-Key"}):
    key: Annotated[str, Meta(min_length=1, max_length=MAX_LABEL_LENGTH, description=_KEY_DESCRIPTION)] | UnsetType = (
        UNSET
    )
    traceparent: Annotated[str, Meta(description=_TRACEPARENT_DESCRIPTION)] | UnsetType = UNSET


class FilteredQuery(EventQuery, kw_only=True):  # type: ignore[misc, call-arg]
    filter: Annotated[str, Meta(description="A JSON filter, in the syntax of an endpoint's filter.")] | UnsetType = (
        UNSET
    )


class ShowQuery(Query, kw_only=True):
    endpoint: Annotated[str, Meta(description="Explain the routing for this endpoint only.")] | UnsetType = UNSET


class EmitRequest(list[ValidatedEvent]):
    """One request's events, with the caller, whose token is looked up before the commit if it was cached."""

    __slots__ = ("caller",)
    caller: Caller


def validate_request(
    caller: Caller, body: NewEvent | list[NewEvent], key_header: str | None, traceparent_header: str | None
) -> EmitRequest:
    key = None if key_header is None else check_label("key", key_header, "Idempotency-Key")
    request = EmitRequest(
        _validate_event_array(body, key) if isinstance(body, list) else [_validate_single_event(body, key)]
    )
    request.caller = caller
    if traceparent_header and (parent := traceparent.parse_traceparent(traceparent_header)):
        for validated_event in request:
            validated_event.traceparent = parent
    return request


def create_committer(hooks: Hookctl, authenticator: Authenticator, lock_timeout: float) -> AsyncGroupCommitter:
    """`hooks` must have a short lock timeout. An emit is retried for `lock_timeout` seconds."""

    def commit_requests(requests: list[EmitRequest], **options: bool) -> list[list[Emitted] | HookctlError]:
        """On the commit thread, look up the cached tokens of `requests`, and insert the valid requests' events."""
        secrets = {request.caller.secret for request in requests if request.caller.is_cached}
        invalid_secrets = secrets.difference(authenticator.look_up_callers(secrets)) if secrets else secrets
        valid_requests = [request for request in requests if request.caller.secret not in invalid_secrets]
        results = iter(hooks.emit_each(valid_requests, **options) if valid_requests else ())
        return [
            UnauthorizedError() if request.caller.secret in invalid_secrets else next(results) for request in requests
        ]

    return AsyncGroupCommitter(commit_requests, lock_timeout)


def get_emit_status(results: list[Emitted]) -> int:
    for result in results:
        if not result.duplicate:
            return 201
    return 200


def build_routes(committer: AsyncGroupCommitter) -> list[Operation]:
    async def emit(
        caller: Caller, headers: EmitHeaders, body: NewEvent | list[NewEvent]
    ) -> StatusResult[Emitted | list[Emitted]]:
        """Emit an event: 201 once it is durable, 200 if it is a duplicate. For arrays, see /webhooks/events/batch."""
        request = validate_request(caller, body, headers.key or None, headers.traceparent or None)
        emitted = await committer.emit(request)  # calls `commit_requests` with the concurrent requests
        return StatusResult(emitted if isinstance(body, list) else emitted[0], get_emit_status(emitted))

    async def emit_many(
        caller: Caller, headers: EmitHeaders, body: list[NewEvent]
    ) -> StatusResult[Emitted | list[Emitted]]:
        """Emit an array of events atomically: 201 once the new events are durable, 200 if all are duplicates."""
        return await emit(caller, headers, body)

    def build_emit_route(
        path: str, handler: Callable[..., object], documented_types: tuple[object, object]
    ) -> Operation:
        return Operation(
            "POST",
            path,
            handler,
            201,
            200,
            max_body_bytes=MAX_BODY_BYTES,
            roles=EMIT_ROLES,
            verifies_token=True,
            check_body=_check_event_count,
            documented_types=documented_types,
        )

    # OpenAPI cannot make the response type depend on the request type, so each route documents one pair of types.
    return [
        build_emit_route(EMIT_PATH, emit, (NewEvent, Emitted)),
        build_emit_route("/webhooks/events/batch", emit_many, (list[NewEvent], list[Emitted])),
        Operation("GET", "/webhooks/events", list_events),
        Operation("GET", "/webhooks/events/{id}", show_event),
    ]


def list_events(hooks: Hookctl, query: FilteredQuery) -> Page[Event]:
    """List events, newest first. With `filter`, a page may be short or empty: continue until `next_cursor` is null."""
    if query.filter is UNSET:
        return fetch_api_page(hooks.events.list, query)
    preview = hooks.events.preview(**msgspec.to_builtins(query))
    return Page(preview.events, preview.next_cursor)


def show_event(hooks: Hookctl, id: str, query: ShowQuery) -> EventDetail:
    """Return the event `id` with its exact data, and the reason each of its account's endpoints matches it or not."""
    return hooks.events.show(id, **msgspec.to_builtins(query))


def _validate_single_event(event: NewEvent, key: str | None) -> ValidatedEvent:
    if key is not None and event.key not in (None, key):
        raise InvalidInput("the Idempotency-Key header and the event's key differ", "send one of them", field="key")
    return _validate_event(event, key)


def _check_event_count(body: bytes) -> None:
    """Raise `TooLarge` at event `MAX_BATCH_EVENTS` + 1. msgspec's `max_length` applies only after decoding all."""
    if body.startswith(b"{") or body.count(b"{") <= MAX_BATCH_EVENTS:
        return
    event_numbers = itertools.count(1)

    class CountedEvent(msgspec.Struct, gc=False):
        def __post_init__(self) -> None:
            if next(event_numbers) > MAX_BATCH_EVENTS:
                raise TooLarge(f"an array may hold at most {MAX_BATCH_EVENTS:,} events")

    with suppress(msgspec.DecodeError):  # the route's own decoding accepts a single event, and reports other errors
        msgspec.json.decode(body, type=list[CountedEvent])


def _derive_key(key: str, index: int) -> str:
    """Derive the idempotency key of the event at `index`. Keys are stored, so this derivation must never change."""
    suffix = f":{index}"
    if len(key) + len(suffix) > MAX_LABEL_LENGTH:
        suffix = f":{hashlib.sha256(key.encode()).hexdigest()}{suffix}"
    return key[: MAX_LABEL_LENGTH - len(suffix)] + suffix


def _validate_event_array(events: list[NewEvent], key: str | None) -> list[ValidatedEvent]:
    validated_events = []
    for index, event in enumerate(events):
        try:
            validated_events.append(
                _validate_event(event, key and _derive_key(key, index), ErrorLocation("index", index))
            )
        except HookctlError as error:
            raise error.with_location(ErrorLocation("index", index)) from None
    return validated_events


def _validate_event(event: NewEvent, key: str | None, location: ErrorLocation | None = None) -> ValidatedEvent:
    key = key if event.key is None else event.key
    return parse_event(time.time, location, event.type, event.data, event.account, event.resource, key, event.at)
