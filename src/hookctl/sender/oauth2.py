"""OAuth2 client credentials (RFC 6749, section 4.4): fetches, caches and renews tokens, and sends with them."""

import asyncio
import base64
import copy
import re
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
lazy import httpx

from hookctl.core.deliveries.failure import TLS_KINDS, FailureKind
from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.core.formats import oauth2
from hookctl.core.network import urls
from hookctl.core.times import Clock
from hookctl.net import loop
from hookctl.net.curl.pools import CurlPoolManager
from hookctl.net.http_client import DEFAULT_HEADERS, AttemptCallback, Exchange, HttpClient, encode_headers
from hookctl.net.redaction import Redactor
from hookctl.net.transport import Headers, HttpResponse, OutOfResourcesError, Route, make_timeout_error

_MAX_RESPONSE_BYTES = 64 * 1024
_TOKEN_PATTERN = re.compile(r"[!-~]{1,16384}")
_BEARER_TYPE_PATTERN = re.compile(r"bearer(?:[ _-]?token)?", re.IGNORECASE)  # Apigee sends "BearerToken"
_DEFAULT_LIFETIME_SECONDS = 3600.0
_MAX_LIFETIME_SECONDS = 86400.0
_EXPIRY_MARGIN_SECONDS = 30.0  # renew this long before expiry, or at half of a shorter lifetime
_MAX_CACHE_ENTRIES = 10_000
_MIN_RENEWAL_INTERVAL_SECONDS = 60.0  # applies to an endpoint that also rejects new tokens
_MIN_RETRY_DELAY_SECONDS = 2.0
_MAX_RETRY_DELAY_SECONDS = 60.0  # caps the Retry-After of a failing token server
_HEADERS = (("content-type", "application/x-www-form-urlencoded"), ("accept", "application/json"))
# Customers can read errors, so the server's text is never included. These describe the RFC's error codes.
_REJECTED_SUBJECTS = {
    "invalid_client": "the client's id or secret",
    "unauthorized_client": "this client",
    "unsupported_grant_type": "the client-credentials grant",
    "invalid_scope": "the scope",
    "invalid_target": "the audience or resource",
}


class AccessToken(msgspec.Struct, eq=False):
    text: str
    expires_at: float
    has_credentials_in_body: bool  # the client authentication method that worked
    was_accepted: bool = False  # by the endpoint


class TokenRequestError(Exception):
    def __init__(
        self, kind: FailureKind, cause: str, retry_after: float | None = None, refused_address: str | None = None
    ) -> None:
        super().__init__(kind, cause, retry_after, refused_address)
        self.kind = kind
        self.message = f"no OAuth2 token: {cause}"
        self.retry_after = retry_after
        self.refused_address = refused_address


class TokenServer:
    def __init__(
        self,
        endpoint: StoredEndpoint,
        endpoint_route: Route,
        clock: Clock,
        transport: CurlPoolManager | httpx.AsyncBaseTransport,
    ) -> None:
        """Derive the token server's route from `endpoint_route`, the route to the endpoint itself."""
        assert endpoint.credentials.oauth2
        self._client = endpoint.credentials.oauth2
        self._clock = clock
        url = self._client["token_url"]
        secret = self._client["client_secret"]
        route = msgspec.structs.replace(
            endpoint_route,
            url=urls.parse_url(url),
            allowed_networks=endpoint.token_allowed_networks,
            http1_only=False,
            max_response_bytes=_MAX_RESPONSE_BYTES,
        )
        self._is_set_by_operator = endpoint.credentials.token_access.by_operator
        if not self._is_set_by_operator:
            route = msgspec.structs.replace(route, ca_file=None, client_cert=None, client_key=None)
        elif endpoint.credentials.token_access.has_foreign_parameters:
            route = msgspec.structs.replace(route, client_cert=None, client_key=None)
        basic_credentials = f"{quote(self._client['client_id'], safe='')}:{quote(secret, safe='')}"  # section 2.3.1
        self._basic_authorization = "Basic " + base64.b64encode(basic_credentials.encode()).decode()
        self.secrets = (
            secret,
            self._basic_authorization.removeprefix("Basic "),
            *oauth2.get_param_values(self._client),
        )
        # Every setting that a token depends on.
        self.cache_key = (self._client, route.allowed_networks, route.ca_file, route.client_cert)
        self._http = HttpClient(route, clock, transport, Redactor(url, self.secrets))

    async def fetch_token(self, deadline: float, *, has_credentials_in_body: bool) -> AccessToken:
        """Fetch a token. Many servers accept only one client authentication method, so a rejection tries the other."""
        requested_at = self._clock()
        outcome, response = await self._request_token(has_credentials_in_body)
        if outcome.status_code in (400, 401, 403) and time.monotonic() < deadline:
            fallback = await self._request_token(not has_credentials_in_body)
            if fallback[0].kind != "final" or _get_rejected_subject(response) in (
                None,
                _REJECTED_SUBJECTS["invalid_client"],
            ):
                (outcome, response) = fallback
                has_credentials_in_body = not has_credentials_in_body
        if response is None:
            raise self._make_unreachable_error(outcome)
        if outcome.kind != "success":
            subject = _get_rejected_subject(response)
            cause = f"the token server answered {response.status}" + (f", refusing {subject}" if subject else "")
            raise TokenRequestError(_classify_rejection(response), cause, outcome.retry_after)
        fields = _parse_fields(response.body)
        lifetime = _parse_lifetime(fields.get("expires_in"))
        return AccessToken(
            _parse_bearer_token(fields),
            requested_at + lifetime - min(_EXPIRY_MARGIN_SECONDS, lifetime / 2),
            has_credentials_in_body,
        )

    def _make_unreachable_error(self, outcome: Outcome) -> TokenRequestError:
        kind = FailureKind.OAUTH2_UNREACHABLE
        if outcome.error_kind is FailureKind.PROXY_UNAVAILABLE:
            kind = outcome.error_kind
        elif not self._is_set_by_operator and (outcome.refused_address or outcome.error_kind in TLS_KINDS):
            kind = FailureKind.OAUTH2_URL_UNTRUSTED
        origin = "" if self._is_set_by_operator else "at the token_url given over HTTP: "
        return TokenRequestError(kind, f"{origin}{outcome.error}", refused_address=outcome.refused_address)

    async def _request_token(self, has_credentials_in_body: bool) -> Exchange:
        form = oauth2.get_form_fields(self._client)
        if has_credentials_in_body:
            form |= {key: self._client[key] for key in ("client_id", "client_secret")}
        headers = encode_headers(
            DEFAULT_HEADERS,
            _HEADERS,
            [("authorization", None if has_credentials_in_body else self._basic_authorization)],
        )
        return await self._http.send_with_fallback(headers, urlencode(form, doseq=True).encode())


def _parse_fields(body: bytes) -> Mapping[str, Any]:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(body, type=dict[str, Any])
    return {}


def _get_rejected_subject(response: HttpResponse | None) -> str | None:
    code = _parse_fields(response.body).get("error") if response else None
    return _REJECTED_SUBJECTS.get(code) if isinstance(code, str) else None


def _classify_rejection(response: HttpResponse) -> FailureKind:
    if _parse_fields(response.body).get("error") in ("invalid_scope", "invalid_target"):
        return FailureKind.OAUTH2_SCOPE_REJECTED
    is_client_rejected = response.status in (400, 401, 403) or _get_rejected_subject(response)
    return FailureKind.OAUTH2_CLIENT_REJECTED if is_client_rejected else FailureKind.OAUTH2_INVALID_RESPONSE


def _parse_bearer_token(fields: Mapping[str, Any]) -> str:
    token = fields.get("access_token")
    kind = fields.get("token_type") or "bearer"
    if not isinstance(token, str):
        raise TokenRequestError(
            FailureKind.OAUTH2_INVALID_RESPONSE,
            "the token server's reply is not JSON of at most 64 KiB with an access_token",
        )
    if not _TOKEN_PATTERN.fullmatch(token):
        raise TokenRequestError(
            FailureKind.OAUTH2_INVALID_RESPONSE,
            "the token is empty, is over 16 KiB, or has a character that a header cannot carry",
        )
    if not isinstance(kind, str) or not _BEARER_TYPE_PATTERN.fullmatch(kind):
        raise TokenRequestError(FailureKind.OAUTH2_INVALID_RESPONSE, "the token's type is not Bearer")
    return token


def _parse_lifetime(expires_in: Any) -> float:
    """Parse `expires_in`, which is optional, and which some servers send as a string."""
    with suppress(TypeError, ValueError, OverflowError):
        if (seconds := float(expires_in)) > 0:
            return min(seconds, _MAX_LIFETIME_SECONDS)
    return _DEFAULT_LIFETIME_SECONDS


class CachedToken:
    """One endpoint's token. Concurrent requests that find it missing wait for the same fetch."""

    def __init__(self, cache_key: object, clock: Clock) -> None:
        self.cache_key = cache_key
        self._clock = clock
        self._token: AccessToken | None = None
        self._fetch_task: asyncio.Task[AccessToken] | None = None
        self._has_credentials_in_body = False
        self._renew_after = 0.0
        self._failure: TokenRequestError | None = None
        self._retry_at = 0.0

    async def get(self, server: TokenServer, deadline: float) -> AccessToken:
        if self._token and self._clock() < self._token.expires_at:
            return self._token
        if self._failure and self._clock() < self._retry_at:
            raise copy.copy(self._failure)  # a shared exception's traceback would grow with each raise
        if self._fetch_task is None:
            self._token, self._fetch_task = None, asyncio.create_task(self._refresh_token(server, deadline))
        return await asyncio.shield(self._fetch_task)

    def invalidate_token(self, rejected_token: AccessToken) -> bool:
        """Handle a 401 for `rejected_token`, and return whether to retry with a new token."""
        if rejected_token is self._token:
            if not rejected_token.was_accepted and self._clock() < self._renew_after:
                return False
            self._token = None
            self._renew_after = self._clock() + _MIN_RENEWAL_INTERVAL_SECONDS
        return True

    async def _refresh_token(self, server: TokenServer, deadline: float) -> AccessToken:
        # The retry delay counts from the request's start, so a timeout is not cached and cannot fail a whole backlog.
        requested_at = self._clock()
        try:
            self._token = await server.fetch_token(deadline, has_credentials_in_body=self._has_credentials_in_body)
        except TokenRequestError as error:
            self._failure = error
            self._retry_at = requested_at + min(
                max(error.retry_after or 0, _MIN_RETRY_DELAY_SECONDS), _MAX_RETRY_DELAY_SECONDS
            )
            raise
        finally:
            self._fetch_task = None
        self._has_credentials_in_body = self._token.has_credentials_in_body
        return self._token


class TokenCache:
    """A worker's LRU cache of tokens. They outlive leases, because providers meter and bill each token."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, CachedToken] = OrderedDict()

    def get_entry(self, endpoint_id: str, server: TokenServer, clock: Clock) -> CachedToken:
        cached_token = self._entries.pop(endpoint_id, None)
        if cached_token is None or cached_token.cache_key != server.cache_key:
            cached_token = CachedToken(server.cache_key, clock)
        self._entries[endpoint_id] = cached_token
        if len(self._entries) > _MAX_CACHE_ENTRIES:
            self._entries.popitem(last=False)
        return cached_token


class AuthorizedClient:
    """An `HttpClient` with a bearer token. The token fetch is part of the attempt, and uses the account's quota."""

    def __init__(
        self, client: HttpClient, redactor: Redactor, server: TokenServer, cached_token: CachedToken, clock: Clock
    ) -> None:
        self._client = client
        self._server = server
        self._cached_token = cached_token
        self._clock = clock
        self._redactor = self._tokenless_redactor = redactor.with_secrets(*server.secrets)
        self._redacted_token = ""  # the token that `_redactor` masks

    def start_request(self, headers: Headers, body: bytes, callback: AttemptCallback) -> None:
        async def run_attempt() -> None:
            try:
                outcome, response = await self._send_attempt(headers, body)
            except OutOfResourcesError:
                return callback(None, None)
            return callback(outcome, response)

        loop.spawn_task(run_attempt())

    async def send_with_fallback(self, headers: Headers, body: bytes) -> Exchange:
        outcome, response = await self._send_attempt(headers, body)
        return await self._send_attempt(headers, body) if outcome.http2_failed else (outcome, response)

    async def _send_attempt(self, headers: Headers, body: bytes) -> Exchange:
        attempted_at = self._clock()
        started_at = time.monotonic()
        deadline = started_at + self._client.route.timeout
        try:
            token, (outcome, response) = await self._send_authorized_request(headers, body, deadline)
            if outcome.status_code == 401 and self._cached_token.invalidate_token(token):
                _, (outcome, response) = await self._send_authorized_request(headers, body, deadline)
        except TokenRequestError as error:  # omit the status code, which would be attributed to the endpoint
            outcome = Outcome(
                "transient",
                attempted_at,
                0,
                error=error.message,
                error_kind=error.kind,
                retry_after=error.retry_after,
                refused_address=error.refused_address,
            )
            outcome.public_host = self._client.public_host
            response = None
        outcome.at = attempted_at
        outcome.duration_ms = (time.monotonic() - started_at) * 1000
        return outcome, response

    async def _send_authorized_request(
        self, headers: Headers, body: bytes, deadline: float
    ) -> tuple[AccessToken, Exchange]:
        """Send with a token. No request starts after `deadline`, so that slow servers cannot delay shutdown."""
        token = await self._cached_token.get(self._server, deadline) if time.monotonic() < deadline else None
        if token is None or time.monotonic() >= deadline:
            raise TokenRequestError(FailureKind.OAUTH2_UNREACHABLE, str(make_timeout_error(self._client.route.timeout)))
        if token.text != self._redacted_token:
            self._redactor = self._tokenless_redactor.with_secrets(token.text)
            self._redacted_token = token.text
        authorized_headers = [*headers, (b"authorization", b"Bearer " + token.text.encode())]
        outcome, response = await self._client.send_once(authorized_headers, body, redactor=self._redactor)
        token.was_accepted |= outcome.kind == "success"
        return token, (outcome, response)
