"""Limits on input sizes, on customers' usage and on the servers' resources."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

from hookctl.core.errors import InvalidInput

SNAPSHOT_MAX_AGE_SECONDS = 0.2  # how long a worker may dispatch from one snapshot of the queue
MAX_LAG_SECONDS = 300.0  # the default for how overdue the queue or an outbox may be
MAX_BODY_BYTES = 32 * 1024 * 1024  # of an incoming request
RETRY_AFTER_SECONDS = 2  # in the 503 of a server that is busy or stopping
MAX_ID_LENGTH = 64  # also of a cursor
MAX_TIME_LENGTH = 64  # of a duration or a timestamp
MAX_SECRET_LENGTH = 1024


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerLimits:
    """The timeouts, sizes and rates that bound what clients can cost `listen`, `serve` and `ui`.

    Raises ValueError for a value that is negative or not finite, or for a size, count or rate that is 0.
    """

    # All servers.
    stall_timeout_seconds: float = 10.0  # for a client to send its headers, or to make progress on a body
    keep_alive_timeout_seconds: float = 5.0  # between a response and the connection's next request
    min_bytes_per_second: int = 16 * 1024  # a slower upload or download eventually reaches the stall timeout
    memory_budget_bytes: int = 4 * MAX_BODY_BYTES  # for all requests and unread responses
    max_header_bytes: int = 64 * 1024  # per request
    # For all connections together, because the memory budget covers a request only once its headers are complete.
    max_incomplete_header_bytes: int = 16 * 1024 * 1024
    max_pipelined_requests: int = 256  # per connection
    # `listen` only.
    max_rejection_burst: float = 500
    max_rejections_per_second: float = 100
    rejection_delay_seconds: float = 0.5  # for each rejection beyond that burst and rate
    max_diagnosis_cpu_share: float = 0.02  # of one core, for diagnosing signature mismatches
    key_reload_delay_seconds: float = 0.05  # between forced reloads, since any invalid signature forces one
    forwarder_grace_seconds: float = 2.0  # how long a stopping forwarder waits for an unavailable store
    # `serve` only.
    max_queued_log_entries: int = 50_000

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            allows_zero = name.endswith(("_delay_seconds", "_grace_seconds"))
            if not 0 <= value < math.inf or (value == 0 and not allows_zero):
                bound = "at least 0" if allows_zero else "greater than 0"
                raise ValueError(f"{name} must be finite and {bound}, not {value!r}")


DEFAULT_SERVER_LIMITS = ServerLimits()


class CustomerLimits(NamedTuple):
    """Limits that apply only to the customer role."""

    endpoints: int = 20
    patterns: int = 100  # per endpoint
    requests_at_once: int = 2  # concurrent tests, challenges and bulk replays, per process
    challenge: bool = False  # whether each URL that a customer sets must pass the ownership challenge


class RateLimit(NamedTuple):
    """A token bucket that holds `per_minute` tokens and refills at a constant rate."""

    name: str
    per_minute: int


ENDPOINT_CHANGES = RateLimit("endpoint changes", 60)
TESTS = RateLimit("tests", 20)
CHALLENGES = RateLimit("challenges", 20)
REPLAYS = RateLimit("replays", 100)  # of deliveries selected by id; includes retries
BULK_REPLAYS = RateLimit("bulk replays", 5)


def check_size[T](field: str, value: T, max_size: int) -> T:
    """Return `value`, or raise InvalidInput for `field` if it is larger than `max_size`.

    Call it before parsing or quoting `value`. The size of a collection is the total size of its items.
    """
    remaining_size = max_size
    stack = [value]
    while stack:
        item: object = stack.pop()
        if isinstance(item, Mapping | list | tuple | set | frozenset):
            if len(item) + len(stack) > remaining_size:
                break
            remaining_size -= not item
            stack += [*item, *item.values()] if isinstance(item, Mapping) else item
        elif isinstance(item, int):
            remaining_size -= item.bit_length() // 4 + 1
        else:
            remaining_size -= (isinstance(item, str | bytes) and len(item)) or 1
        if remaining_size < 0:
            break
    else:
        return value
    limit = f"{max_size:,} characters" if max_size % 1024 else f"{max_size // 1024} KiB"
    raise InvalidInput(f"the value of {field} is over the limit of {limit}", field=field)
