"""An adapter for a user-supplied httpx transport, with the same timeout and size limit as the libcurl transport."""

import asyncio
from contextlib import suppress

import httpx

from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.network import addresses
from hookctl.net import loop
from hookctl.net.transport import (
    Headers,
    HttpResponse,
    Route,
    TransportCallback,
    TransportError,
    TransportResult,
    make_timeout_error,
)

_ERROR_KINDS = {
    httpx.TimeoutException: FailureKind.TIMEOUT,
    httpx.ConnectError: FailureKind.CONNECT_FAILED,
    httpx.TransportError: FailureKind.CONNECTION,
    OSError: FailureKind.CONNECTION,
}


class UserTransport:
    """Applies the timeout and truncates the response body. The caller remains responsible for closing the transport."""

    def __init__(self, route: Route, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport
        self._timeout = route.timeout
        self._max_response_bytes = route.max_response_bytes
        self._url = httpx.URL(route.url.origin + route.url.target)
        self.public_host = addresses.get_public_host(route.url.host)

    def send(self, target: bytes, headers: Headers, body: bytes, on_done: TransportCallback) -> None:
        async def send_and_report() -> None:
            on_done(await self._send_request(request))

        request = httpx.Request("POST", self._url, headers=headers, content=body)
        request.url = _VerbatimUrl(self._url, target)
        loop.spawn_task(send_and_report())

    async def _send_request(self, request: httpx.Request) -> TransportResult:
        response = None
        body = b""
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._transport.handle_async_request(request)
                async for chunk in response.stream:  # type: ignore[union-attr]
                    if len(body := body + chunk) >= self._max_response_bytes:
                        break
        except Exception as error:  # an exception from the application fails the attempt, not the worker
            if response is None and isinstance(error, TimeoutError):
                return make_timeout_error(self._timeout)
            if response is None:
                return TransportError(_classify_error(error), _describe_error(error))
        assert response is not None
        with suppress(Exception):  # an error on close does not invalidate the status
            await response.aclose()
        head = b"\n".join(map(b": ".join, response.headers.raw))
        return HttpResponse(response.status_code, head, body[: self._max_response_bytes])


class _VerbatimUrl(httpx.URL):
    """Overrides `raw_path`, which httpx would normalize. The `target` extension is unsuitable: a proxy gets it too."""

    def __init__(self, url: httpx.URL, target: bytes) -> None:
        super().__init__(url)
        self._target = target

    @property
    def raw_path(self) -> bytes:
        return self._target


def _classify_error(error: Exception) -> FailureKind:
    return next((kind for error_type, kind in _ERROR_KINDS.items() if isinstance(error, error_type)), FailureKind.OTHER)


def _describe_error(error: BaseException) -> str:
    """Format `error`, using its cause if it has no message, as is common for httpx errors."""
    cause = error.__cause__ or error.__context__
    detail = str(error) or (_describe_error(cause) if cause else "")
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__
