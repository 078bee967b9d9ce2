"""Synchronous single requests that are sent outside any worker."""

from collections.abc import Awaitable
from contextlib import closing

lazy import httpx

from hookctl.core.deliveries.failure import Failure
from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.core.errors import InvalidInput
from hookctl.core.network import urls
from hookctl.core.times import Clock
from hookctl.net import loop
from hookctl.sender.destination import Destination, NetworkContext


def create_network_context(
    clock: Clock, proxy: str | None, transport: httpx.AsyncBaseTransport | None
) -> NetworkContext:
    check_proxy(proxy)
    return NetworkContext(clock, proxy, transport)


def check_proxy(proxy: str | None) -> None:
    """Raise `InvalidInput` for a malformed `proxy`. libcurl would fail every attempt and quote its password."""
    if proxy is None:
        return
    scheme, _, remainder = proxy.partition("://")
    if scheme not in ("http", "https", "socks5"):
        raise InvalidInput("the proxy must start with http://, https:// or socks5://")
    try:
        urls.parse_url(f"http://{remainder}")
    except InvalidInput as error:
        raise error.with_location("the proxy") from None


def send_test_request(endpoint: StoredEndpoint, network: NetworkContext, webhook_id: str, body: bytes) -> Outcome:
    return loop.run(
        _run_and_close_pools(network, Destination(endpoint, network).send_test(webhook_id, "endpoint.test", body))
    )[0]


def send_challenge(endpoint: StoredEndpoint, network: NetworkContext) -> Failure | None:
    return loop.run(_run_and_close_pools(network, Destination(endpoint, network).send_challenge()))


async def _run_and_close_pools[T](network: NetworkContext, request: Awaitable[T]) -> T:
    with closing(network.pools):
        return await request
