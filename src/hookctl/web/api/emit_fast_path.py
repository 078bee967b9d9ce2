"""The most common request, a single valid event with a cached token, served without a task, ASGI or a future.

It produces only successful responses. The route in `events.py` gets any other request unmodified. The ASGI application
responds if the commit fails or the response exceeds `MAX_UNCOUNTED_RESPONSE_BYTES`, so that logic is written once.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import msgspec

from hookctl.client.emitting.event_file import NewEvent
from hookctl.client.group_commit import AsyncGroupCommitter
from hookctl.core.errors import LockTimeoutError
from hookctl.core.records import Emitted
from hookctl.net.http_connection import HttpConnection
from hookctl.net.http_exchange import HttpExchange
from hookctl.net.memory_budget import MAX_UNCOUNTED_RESPONSE_BYTES, MemoryBudget
from hookctl.web.api.auth import Authenticator, Caller, parse_bearer_secret
from hookctl.web.api.events import EMIT_PATH, EMIT_ROLES, EmitRequest, get_emit_status, validate_request
from hookctl.web.api.routing import StatusResult
from hookctl.web.scope import TOKEN

HANDOFF_KEY = "hookctl.handoff"  # the scope's `Handoff`

_RESPONSE_HEADER_LINES = b"content-length: %d\r\ncontent-type: application/json\r\n"
_decode_event = msgspec.json.Decoder(NewEvent).decode
_encode_json = msgspec.json.Encoder().encode


class Handoff(NamedTuple):
    """An emit whose commit was already attempted, so the application must call `finish_emit` instead of the route."""

    caller: Caller
    finish_emit: Callable[[], Awaitable[StatusResult[Emitted]]]


class EmitFastPath:
    def __init__(self, authenticator: Authenticator, committer: AsyncGroupCommitter, budget: MemoryBudget) -> None:
        self._authenticator = authenticator
        self._committer = committer
        self._budget = budget

    def accept_request(self, connection: HttpConnection, exchange: HttpExchange, request_bytes: int) -> bool:
        """Submit `exchange` to the group commit, which looks up its token again, or return False with no effect."""
        scope = exchange.scope
        if scope["path"] != EMIT_PATH or scope["method"] != "POST" or scope["query_string"]:
            return False
        authorization = key = traceparent = None
        for name, value in reversed(scope["headers"]):  # the first of a repeated header wins
            if name == b"authorization":
                authorization = value.decode("latin-1")
            elif name == b"idempotency-key":
                key = value.decode("latin-1")
            elif name == b"traceparent":
                traceparent = value.decode("latin-1")
        caller = authorization and self._authenticator.get_cached_caller(parse_bearer_secret(authorization))
        if not caller or not caller.actor.has_role(EMIT_ROLES):
            return False
        try:
            request = validate_request(caller, _decode_event(bytes(exchange.unread_body)), key, traceparent)
        except Exception:  # the route accepts an array, and otherwise raises the same error and reports it
            return False
        if not self._budget.try_reserve_bytes(request_bytes):
            return False
        if not self._committer.try_submit(
            request, partial(self._handle_result, connection, exchange, request, request_bytes)
        ):
            self._budget.release_bytes(request_bytes)
            return False
        exchange.unread_body.clear()
        scope[TOKEN] = caller.token
        return True

    def _handle_result(
        self,
        connection: HttpConnection,
        exchange: HttpExchange,
        request: EmitRequest,
        request_bytes: int,
        result: list[Emitted] | Exception,
    ) -> None:
        if isinstance(result, list) and len(body := _encode_json(result[0])) <= MAX_UNCOUNTED_RESPONSE_BYTES:
            self._budget.release_bytes(request_bytes)
            connection.finish_exchange(get_emit_status(result), _RESPONSE_HEADER_LINES % len(body), body)
        else:
            finish_emit = partial(self._finish_emit, request, request_bytes, exchange.started_at, result)
            exchange.scope[HANDOFF_KEY] = Handoff(request.caller, finish_emit)
            connection.resume_exchange()

    async def _finish_emit(
        self, request: EmitRequest, request_bytes: int, started_at: float, result: list[Emitted] | Exception
    ) -> StatusResult[Emitted]:
        try:
            if isinstance(result, LockTimeoutError):
                result = await self._committer.retry_emit(request, result, started_at)
            elif isinstance(result, Exception):
                raise result
        finally:
            self._budget.release_bytes(request_bytes)
        return StatusResult(result[0], get_emit_status(result))
