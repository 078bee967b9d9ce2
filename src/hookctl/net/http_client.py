"""An HTTP client that sends one request through a transport and converts the result to an `Outcome`."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial
from http import HTTPStatus

lazy import httpx

from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.deliveries.outcome import Outcome, OutcomeKind, classify_status, parse_retry_after
from hookctl.core.network import urls
from hookctl.core.times import Clock
from hookctl.core.version import __version__
from hookctl.net.curl.pools import CurlPoolManager
from hookctl.net.curl.transport import CurlTransport
from hookctl.net.redaction import Redactor
from hookctl.net.transport import (
    AddressRefusedError,
    Headers,
    HttpResponse,
    OutOfResourcesError,
    Route,
    Transport,
    TransportError,
    TransportResult,
)
lazy from hookctl.net.user_transport import UserTransport  # httpx takes a tenth of a second to import

Exchange = tuple[Outcome, HttpResponse | None]
# The outcome is None if the request was not sent because no socket was available.
type AttemptCallback = Callable[[Outcome | None, HttpResponse | None], None]

DEFAULT_HEADERS = (("content-type", "application/json"), ("user-agent", f"hookctl/{__version__}"))
_MAX_ERROR_LENGTH = 500
_REASON_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class HttpClient:
    """Sends requests to one route."""

    def __init__(
        self,
        route: Route,
        clock: Clock,
        backend: CurlPoolManager | httpx.AsyncBaseTransport,
        redactor: Redactor | None = None,
    ) -> None:
        self.route = route
        self._clock = clock
        self._target = route.url.target.encode()
        self._transport: Transport = _create_transport(route, backend)
        self._redactor = redactor or Redactor(route.url.origin + route.url.target, [route.url.authorization])

    @property
    def public_host(self) -> str | None:
        return self._transport.public_host

    def start_request(
        self,
        headers: Headers,
        body: bytes,
        on_done: AttemptCallback,
        target: str = "",
        redactor: Redactor | None = None,
    ) -> None:
        """Start a request with `headers` and `body`, and call `on_done` with its result.

        `target` overrides the URL's path and query, and `redactor` overrides the client's redactor.
        """
        handle_result = partial(
            self._handle_result, self._clock(), time.perf_counter(), redactor or self._redactor, on_done
        )
        self._transport.send(target.encode() if target else self._target, headers, body, handle_result)

    async def send_with_fallback(
        self, headers: Headers, body: bytes, target: str = "", redactor: Redactor | None = None
    ) -> Exchange:
        """Send a request that has no retry schedule. After an HTTP/2 protocol error, resend it at once over HTTP/1.1.

        Like `start_request`, but return the outcome and the response. Raise only `OutOfResourcesError`, which
        does not count as an attempt.
        """
        outcome, response = await self.send_once(headers, body, target, redactor)
        return await self.send_once(headers, body, target, redactor) if outcome.http2_failed else (outcome, response)

    async def send_once(
        self, headers: Headers, body: bytes, target: str = "", redactor: Redactor | None = None
    ) -> Exchange:
        """Send a request as `post` does, but without the HTTP/1.1 fallback."""
        results: asyncio.Queue[tuple[Outcome | None, HttpResponse | None]] = asyncio.Queue()
        self.start_request(
            headers, body, lambda outcome, response: results.put_nowait((outcome, response)), target, redactor
        )
        outcome, response = await results.get()
        if outcome is None:
            raise OutOfResourcesError("out of sockets")
        return outcome, response

    def _handle_result(
        self, timestamp: float, start_time: float, redactor: Redactor, on_done: AttemptCallback, result: TransportResult
    ) -> None:
        duration_ms = (time.perf_counter() - start_time) * 1000
        if isinstance(result, HttpResponse):
            kind = classify_status(result.status)
            body = result.body and redactor.redact_body(result.body)
            outcome = Outcome(kind, timestamp, duration_ms, result.status, None, body, result.timings)
            if kind != "success":
                outcome.error = _sanitize_error(redactor.redact_error(_describe_status(result)))
                outcome.error_kind = FailureKind.REDIRECT if 300 <= result.status < 400 else FailureKind.HTTP_STATUS
                outcome.is_gone = result.status == 410
            if kind == "transient":
                outcome.retry_after = parse_retry_after(result.get_headers("retry-after"), self._clock())
            outcome.public_host = self._transport.public_host
            on_done(outcome, result)
        elif isinstance(result, TransportError):
            outcome_kind: OutcomeKind = "final" if isinstance(result, AddressRefusedError) else "transient"
            outcome = Outcome(
                outcome_kind, timestamp, duration_ms, timings=result.timings, refused_address=result.address
            )
            outcome.error = _sanitize_error(redactor.redact_error(str(result)))
            outcome.error_kind = result.kind
            outcome.public_host = self._transport.public_host
            on_done(outcome, None)
        else:
            on_done(None, None)


def encode_headers(*groups: Iterable[tuple[str, str | None]]) -> Headers:
    """Merge and encode `groups`. A later header replaces an earlier one of the same name; None values are skipped."""
    merged = {name.lower(): (name, value) for group in groups for name, value in group if value is not None}
    return [(name.encode(), value.encode()) for name, value in merged.values()]


def _create_transport(route: Route, backend: CurlPoolManager | httpx.AsyncBaseTransport) -> Transport:
    if isinstance(backend, CurlPoolManager):
        return CurlTransport(route, backend)

    return UserTransport(route, backend)


def _describe_status(response: HttpResponse) -> str:
    status = response.status
    if 300 <= status < 400 and (location := ", ".join(response.get_headers("location"))):
        return f"{status} to {urls.mask_url(location)}"
    return f"{status} {_REASON_PHRASES.get(status, '')}".strip()


def _sanitize_error(text: str) -> str:
    return text[:_MAX_ERROR_LENGTH].replace("\x00", "\ufffd")
