"""The listener's ASGI application: verify, store and respond immediately. The forwarder processes requests later."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.errors import HookctlError, StoreError, TooLarge, VerificationError
from hookctl.core.formats.schemes import MalformedRequestError, Scheme
from hookctl.core.inbox import HttpMessage, RequestResult, Verdict, VerifiedRequest, mask_path, parse_position
from hookctl.core.limits import RETRY_AFTER_SECONDS, ServerLimits
from hookctl.net.batcher import AsyncBatcher
from hookctl.net.memory_budget import (
    ClientDisconnectedError,
    MemoryBudget,
    MemoryBudgetExceededError,
    Reservation,
)
from hookctl.receiver.keyring import Keyring
from hookctl.receiver.token_bucket import TokenBucket
from hookctl.receiver.verifier import RequestVerifier

ListenerEventHandler = Callable[[Sequence[RequestResult | LogEvent]], None]
RequestWriter = Callable[[list[VerifiedRequest]], list[Verdict]]
_Header = tuple[bytes, bytes]

_MAX_ID_LENGTH = 255
_MAX_PATH_LENGTH = 512  # PostgreSQL limits the size of an index entry
_MAX_REPORTED_BODY_BYTES = 1024 * 1024  # of a rejected request, which any client can send
_REASON_PHRASES = {status.value: f"{status.phrase}\n".encode() for status in HTTPStatus if status >= 400}
_PLAIN_TEXT_HEADERS = ((b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff"))
_VERDICT_REASONS = {
    "accepted": None,
    "duplicate": "this id was accepted before",
    "stale": "a later event about this resource was accepted before, so this one is not forwarded",
    "simulated": "responded with the configured status, and did not store the request",
}


class ListenerConfig(msgspec.Struct, frozen=True, kw_only=True):
    scheme: Scheme[Any]
    tolerance: float
    public_url: str | None
    respond: Sequence[int]
    delay: float
    limits: ServerLimits


class _ListenerResponse(msgspec.Struct, frozen=True):
    status: int
    headers: Sequence[_Header]
    body: bytes
    is_client_error: bool  # true if the request caused the rejection, false if the listener did


class Listener:
    def __init__(
        self,
        config: ListenerConfig,
        keyring: Keyring,
        store_requests: RequestWriter,
        report: ListenerEventHandler,
        stopped: asyncio.Event,
    ) -> None:
        self._config = config
        self._scheme = config.scheme
        self._verifier = RequestVerifier(self._scheme, config.tolerance, keyring, config.limits.max_diagnosis_cpu_share)
        self._store_requests = store_requests
        self._report = report
        self._stopped = stopped
        self._loop = asyncio.get_running_loop()
        self._commit_batcher = AsyncBatcher(self._commit_batch)
        responses = [_build_response(status) for status in config.respond]
        self._responses = itertools.chain(responses, itertools.repeat(responses[-1]))
        self._memory_budget = MemoryBudget(config.limits)
        self._rejection_tokens = TokenBucket(
            capacity=config.limits.max_rejection_burst, tokens_per_second=config.limits.max_rejections_per_second
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with Reservation(self._memory_budget) as reservation:
                response = await self._handle_request(reservation, scope, receive)
        except ClientDisconnectedError:
            return
        if response.is_client_error and self._rejection_tokens.is_empty:
            # The delay blocks this connection's next request, which frees the event loop for other clients.
            await self._sleep_unless_stopped(self._config.limits.rejection_delay_seconds)
        elif response.is_client_error:
            self._rejection_tokens.consume_tokens(1)
        await send({"type": "http.response.start", "status": response.status, "headers": response.headers})
        await send({"type": "http.response.body", "body": response.body})

    async def _handle_request(self, reservation: Reservation, scope: Scope, receive: Receive) -> _ListenerResponse:
        path = scope["raw_path"].decode("latin-1")
        headers = _decode_headers(scope["headers"])
        url = self._build_request_url(headers, path, scope["query_string"].decode("latin-1"))
        message = HttpMessage(headers, b"", url, scope["method"])
        if message.method not in (methods := self._scheme.methods):
            method_error = MalformedRequestError(f"the method is {message.method}, not {' or '.join(methods)}")
            return self._reject_request(405, method_error, path, message, (b"allow", ", ".join(methods).encode()))
        try:
            message.body = await reservation.read_body(scope, receive)
            if "webhook-challenge" in headers and self._scheme.name == "standard":
                challenge_response = await self._verifier.answer_challenge(path, message)
                self._report([LogEvent("challenge.answered", f"Answered an ownership challenge on {mask_path(path)}")])
                return _build_response(204, (b"webhook-challenge-response", challenge_response))
            return await self._accept_request(path, message)
        except TooLarge as error:
            return self._reject_request(413, error, path, message)
        except VerificationError as error:
            return self._reject_request(400 if isinstance(error, MalformedRequestError) else 401, error, path, message)
        except (MemoryBudgetExceededError, StoreError) as error:  # the request was not stored, so the sender must retry
            return self._reject_request(503, error, path, message, (b"retry-after", b"%d" % RETRY_AFTER_SECONDS))

    async def _accept_request(self, path: str, message: HttpMessage) -> _ListenerResponse:
        if len(path) > _MAX_PATH_LENGTH:
            raise MalformedRequestError(f"the path is over {_MAX_PATH_LENGTH} characters")
        await self._verifier.verify_request(path, message)
        if (body := self._scheme.get_handshake_response(message)) is not None:
            self._report([LogEvent("challenge.answered", f"Answered a URL verification on {mask_path(path)}")])
            return _build_response(200, *_PLAIN_TEXT_HEADERS, body=body)
        webhook_id = self._scheme.get_webhook_id(message)
        if len(webhook_id) > _MAX_ID_LENGTH or "\0" in webhook_id:
            raise MalformedRequestError(f"the id is over {_MAX_ID_LENGTH} characters, or has a NUL")
        verified_request = VerifiedRequest(webhook_id, path, message, parse_position(self._scheme.name, message.body))
        response = next(self._responses)
        if 200 <= response.status < 300:
            await self._commit_batcher.submit((verified_request, response.status))
        else:
            self._report([_build_result(verified_request, response.status, "simulated")])
        if self._config.delay:
            await self._sleep_unless_stopped(self._config.delay)
        return response

    def _commit_batch(self, requests: list[tuple[VerifiedRequest, int]]) -> list[RequestResult]:
        """Store `requests`, on a worker thread. Loop callbacks run in order, so reporting precedes every response."""
        verdicts = self._store_requests([verified_request for verified_request, _ in requests])
        results = [_build_result(*request, verdict) for request, verdict in zip(requests, verdicts, strict=True)]
        self._loop.call_soon_threadsafe(self._report, results)
        return results

    async def _sleep_unless_stopped(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), seconds)

    def _reject_request(
        self, status: int, error: HookctlError, path: str, message: HttpMessage, *headers: _Header
    ) -> _ListenerResponse:
        webhook_id = self._scheme.find_header(message, self._scheme.id_header)
        message.body = message.body[:_MAX_REPORTED_BODY_BYTES]
        self._report(
            [RequestResult("rejected", webhook_id, status, error.cause, mask_path(path), message, time.time(), error)]
        )
        return _build_response(status, *headers, is_client_error=status < 500)

    def _build_request_url(self, headers: dict[str, str], path: str, query: str) -> str:
        """Reconstruct the URL that the sender used. `public_url` may be an origin, a prefix or the full URL."""
        public_url = self._config.public_url
        if not public_url:
            url = f"http://{headers.get('host', '')}{path}"
        elif public_url.count("/") > 2 and (path == "/" or public_url.endswith(path)):
            url = public_url
        else:
            url = public_url.rstrip("/") + path
        return f"{url}?{query}" if query else url


def _build_result(verified_request: VerifiedRequest, status: int, verdict: Verdict) -> RequestResult:
    path = mask_path(verified_request.path)
    return RequestResult(
        verdict,
        verified_request.webhook_id,
        status,
        _VERDICT_REASONS[verdict],
        path,
        verified_request.message,
        time.time(),
    )


def _build_response(
    status: int, *headers: _Header, body: bytes = b"", is_client_error: bool = False
) -> _ListenerResponse:
    body = body or _REASON_PHRASES.get(status, b"")  # omit the rejection's reason, which would help an attacker
    length_header = () if status in (204, 304) else ((b"content-length", b"%d" % len(body)),)
    return _ListenerResponse(status, headers + length_header, body, is_client_error)


def _decode_headers(raw_headers: list[_Header]) -> dict[str, str]:
    """Decode `raw_headers`, joining a repeated header's values with commas, which is equivalent in HTTP."""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in raw_headers}
    if len(headers) == len(raw_headers):
        return headers
    values_by_name = defaultdict(list)
    for name, value in raw_headers:
        values_by_name[name].append(value)
    return _decode_headers([(name, b", ".join(values)) for name, values in values_by_name.items()])
