"""The rules that distinguish an outage of the sender's own network from failures of its endpoints."""

from collections.abc import Collection
from typing import Literal

from hookctl.core.deliveries.failure import CONNECTION_KINDS, NETWORK_KINDS, TLS_KINDS, FailureKind
from hookctl.core.deliveries.outcome import Outcome, Random

type OutageCause = Literal["proxy", "network"]

WINDOW_SECONDS = 300.0
HOST_THRESHOLD = 5
ACCOUNT_THRESHOLD = 3
MIN_HOST_COUNT = 2
# Requests that start together finish in any order, so a response this recent may have come after the failures.
CONCURRENT_SECONDS = 2.0
MIN_PROBE_INTERVAL_SECONDS = 5.0

_MAX_PROBE_INTERVAL_SECONDS = 60.0


def is_unreachable(outcome: Outcome) -> bool:
    """Return whether the proxy, or a host that may be public, gave no HTTP response."""
    if outcome.error_kind is FailureKind.PROXY_UNAVAILABLE:
        return True
    return outcome.error_kind in NETWORK_KINDS and outcome.public_host is not None


def ends_outage(outcome: Outcome, cause: OutageCause | None) -> bool:
    """Return whether `outcome` shows that the network works, or for the cause `proxy` that the proxy does."""
    if cause == "proxy":
        return outcome.status_code is not None or outcome.error_kind in TLS_KINDS | CONNECTION_KINDS
    return outcome.status_code is not None and outcome.public_host is not None


def has_enough_evidence(
    failed_hosts: Collection[str], failed_accounts: Collection[str], hosts: Collection[str], accounts: Collection[str]
) -> bool:
    """Return whether `failed_hosts` and `failed_accounts` are numerous enough to indicate an outage.

    `hosts` and `accounts` are those that had been succeeding. Only their sizes up to the thresholds matter.
    """
    required_host_count = max(min(len(hosts), HOST_THRESHOLD), MIN_HOST_COUNT)
    return len(failed_hosts) >= required_host_count and len(failed_accounts) >= min(len(accounts), ACCOUNT_THRESHOLD)


def compute_probe_interval(outage_seconds: float, endpoint_count: int, random: Random) -> float:
    """Return the seconds until the next probe.

    Jitter grows with `endpoint_count`, to stay under 2 probes per second.
    """
    interval = min(max(outage_seconds / 10, MIN_PROBE_INTERVAL_SECONDS), _MAX_PROBE_INTERVAL_SECONDS)
    return interval + random() * endpoint_count
