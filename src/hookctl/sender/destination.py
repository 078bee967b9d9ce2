"""Builds and sends the requests of one endpoint, from its route, headers and signing keys."""

import asyncio
import hmac
from functools import partial

import msgspec
lazy import httpx

from hookctl.core import ids
from hookctl.core.deliveries.failure import Failure, FailureKind
from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.core.errors import InvalidInput, TooLarge
from hookctl.core.formats import bodies, chat_limits, requests, signatures
from hookctl.core.network import urls
from hookctl.core.times import Clock
from hookctl.net.curl.pools import CurlPoolManager
from hookctl.net.http_client import DEFAULT_HEADERS, AttemptCallback, Exchange, HttpClient, encode_headers
from hookctl.net.redaction import Redactor
from hookctl.net.transport import HttpResponse, Route
from hookctl.sender.oauth2 import AuthorizedClient, TokenCache, TokenServer

_PUBLIC_HEADERS = ("accept", "content-type", "user-agent")

type _HttpxTransport = httpx.AsyncBaseTransport  # msgspec evaluates a field's annotation, which would import httpx


class NetworkContext(msgspec.Struct, frozen=True):
    """The network resources that all endpoints of one worker share."""

    clock: Clock
    proxy: str | None = None
    transport: _HttpxTransport | None = None
    pools: CurlPoolManager = msgspec.field(default_factory=CurlPoolManager)
    tokens: TokenCache = msgspec.field(default_factory=TokenCache)

    def __post_init__(self) -> None:
        if self.transport is not None and not hasattr(self.transport, "handle_async_request"):
            raise InvalidInput("the transport is not asynchronous", "use httpx.ASGITransport or httpx.MockTransport")


class Destination:
    def __init__(self, endpoint: StoredEndpoint, network: NetworkContext) -> None:
        settings = endpoint.settings
        credentials = endpoint.credentials
        route = Route(
            url=urls.parse_url(credentials.url),
            timeout=settings.timeout,
            allowed_networks=settings.allowed_networks,
            ca_file=settings.ca_file,
            client_cert=settings.client_cert,
            client_key=settings.client_key,
            proxy=network.proxy,
            http1_only=bool(endpoint.health.http1_only),
        )
        self.endpoint = endpoint
        self.url = route.url
        private_values = [value for name, value in credentials.headers.items() if name.lower() not in _PUBLIC_HEADERS]
        redactor = Redactor(credentials.url, [route.url.authorization, *private_values])
        self._client = _create_client(endpoint, route, network, redactor)
        self._clock = network.clock
        self._format = requests.get_request_format(endpoint)
        self._body_format = bodies.load_body_format(settings.body)
        self._is_discord = chat_limits.is_discord(settings, route.url.host)
        default_headers = [header for header in DEFAULT_HEADERS if header[0] not in self._format.added_header_names]
        common_headers = [*default_headers, ("authorization", route.url.authorization), *credentials.headers.items()]
        self._challenge_headers = encode_headers(common_headers)
        self._headers = encode_headers(
            common_headers, [("content-type", self._body_format.content_type)] if self._body_format else []
        )

    def send(self, webhook_id: str, event_type: str, envelope: bytes, callback: AttemptCallback) -> None:
        """Start one delivery attempt, and pass its outcome to `callback`."""
        if isinstance(body := self._render_body(envelope), Outcome):
            asyncio.get_running_loop().call_soon(callback, body, None)
            return
        headers, body = self._format.build_request(webhook_id, event_type, body, self._clock())
        if self._is_discord:
            callback = partial(self._apply_discord_rules, callback)
        self._client.start_request(self._headers + headers, body, callback)

    def _apply_discord_rules(
        self, callback: AttemptCallback, outcome: Outcome | None, response: HttpResponse | None
    ) -> None:
        if outcome and response:
            # Discord restricts a sender's IP address for repeated requests to a deleted webhook.
            outcome.is_gone |= response.status == 404
            # A 429 without these headers is from Discord's CDN, whose Retry-After is always in seconds.
            if response.status == 429 and b"x-ratelimit-" in response.head.lower():
                wait_headers = response.get_headers("retry-after"), response.get_headers("x-ratelimit-reset-after")
                outcome.retry_after = chat_limits.parse_discord_wait(self.url.target, *wait_headers, self._clock())
        callback(outcome, response)

    async def send_test(self, webhook_id: str, event_type: str, envelope: bytes) -> Exchange:
        """Send a test event. Unlike a delivery, it has no scheduled retry."""
        if isinstance(body := self._render_body(envelope), Outcome):
            return body, None
        headers, body = self._format.build_request(webhook_id, event_type, body, self._clock())
        return await self._client.send_with_fallback(self._headers + headers, body)

    def _render_body(self, envelope: bytes) -> bytes | Outcome:
        """Return the rendered body, or a final outcome if it is too large."""
        try:
            return self._body_format.render(envelope) if self._body_format else envelope
        except TooLarge as error:
            return Outcome(
                "final", self._clock(), 0.0, error=f"not sent: {error}", error_kind=FailureKind.BODY_TOO_LARGE
            )

    async def send_challenge(self) -> Failure | None:
        """Send the ownership challenge. Return the failure, or None if it passed."""
        challenge = signatures.generate_challenge()
        now = self._clock()
        headers, body = self._format.build_request(ids.generate_id("msg", now), "endpoint.challenge", b"{}", now)
        headers = [*self._challenge_headers, *headers, (b"webhook-challenge", challenge)]
        outcome, response = await self._client.send_with_fallback(headers, body)
        if response is None or outcome.error:
            return Failure(
                outcome.error_kind or FailureKind.OTHER, f"challenge failed: {outcome.error}", outcome.status_code
            )
        if not (challenge_response := ", ".join(response.get_headers("webhook-challenge-response"))):
            message = "challenge failed: the reply has no webhook-challenge-response header"
            return Failure(FailureKind.CHALLENGE_UNANSWERED, message)
        if not any(
            hmac.compare_digest(key.answer_challenge(challenge), challenge_response.encode())
            for key in self._format.get_signing_keys(now)
        ):
            message = "challenge failed: the answer was not made with this endpoint's key"
            return Failure(FailureKind.CHALLENGE_MISMATCH, message)
        return None


def _create_client(
    endpoint: StoredEndpoint, route: Route, network: NetworkContext, redactor: Redactor
) -> HttpClient | AuthorizedClient:
    clock = network.clock
    transport = network.transport or network.pools
    client = HttpClient(route, clock, transport, redactor)
    if not endpoint.credentials.oauth2:
        return client
    server = TokenServer(endpoint, route, clock, transport)
    return AuthorizedClient(client, redactor, server, network.tokens.get_entry(endpoint.id, server, clock), clock)
