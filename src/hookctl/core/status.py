"""The status of a store, and the problems in it that require an operator."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from hookctl.core.deliveries.health import EndpointHealth
from hookctl.core.deliveries.network_outage import OutageCause
from hookctl.core.endpoints.settings import Settings
from hookctl.core.formats import chat_limits
from hookctl.core.formatting import format_count, format_span
from hookctl.core.limits import MAX_LAG_SECONDS

_RECENT_ATTEMPT_SECONDS = 10
MAX_FORWARD_COUNT = 1000  # counting stops here, so that the cost of `status` does not depend on the size of the inbox


BudgetResource = Literal["lanes", "connections", "memory"]


# blocked: the store rejects writes. stalled: no heartbeat, but the process is not known to have ended.
WorkerState = Literal["live", "blocked", "stalled", "dead"]
OutboxHealth = Literal["healthy", "unavailable", "unwatched", "behind", "rows_failed"]
WriteFailure = Literal["store_locked", "store_full"]

_WRITE_FAILURE_CAUSES = {
    "store_locked": "the store is locked by another transaction, such as a large import, so workers are waiting",
    "store_full": "the store cannot be written because its disk is full or failing, so workers are waiting",
}


class StatusProblem(NamedTuple):
    """A condition that requires an operator. As with errors, an interface selects its own hint by `code`."""

    code: str
    cause: str


class Limit(msgspec.Struct, frozen=True):
    """An account that has exhausted its quota of a worker's `resource`, and has more deliveries waiting."""

    account: str
    resource: BudgetResource

    def __str__(self) -> str:
        return f"the account {self.account} is held back by its share of a worker's {self.resource}"


class Worker(msgspec.Struct, kw_only=True):
    host: str
    pid: int
    mode: str
    started_at: datetime
    seen_at: datetime
    limits: list[Limit] = []
    state: WorkerState = "live"


class NetworkOutage(msgspec.Struct, kw_only=True):
    """The workers on `host` cannot reach their endpoints, for a reason on the sending side."""

    host: str
    cause: OutageCause
    since: datetime
    endpoints: int  # how many are only being probed

    def describe_cause(self) -> str:
        if self.cause == "proxy":
            return f"the workers on {self.host} cannot use their proxy"
        return f"the workers on {self.host} get no response from any public host"


class TroubledEndpoint(msgspec.Struct, kw_only=True):
    id: str
    account: str
    name: str | None
    status: str
    disabled_reason: str | None
    success_rate: float  # a moving average over about 100 attempts, like `latency_ms`
    latency_ms: float
    waiting: int
    failing_since: datetime | None
    paused_until: datetime | None
    last_error: str | None

    @property
    def label(self) -> str:
        """The reference that commands accept. It includes the account, because names are unique only within one."""
        return f"{self.account}/{self.name}" if self.name else self.id

    @property
    def state(self) -> str:
        if self.status == "disabled":
            return "unverified" if self.disabled_reason == "unverified" else "disabled"
        return "paused" if self.paused_until else "failing" if self.failing_since else "flaky"


class Outbox(msgspec.Struct, kw_only=True):
    source: str
    table: str
    looked_at: datetime
    unwatched_seconds: float  # since `looked_at`
    oldest_pending_at: datetime | None
    oldest_pending_seconds: float | None
    failed_rows: int  # rows from the last day that could not be read
    last_failure: str | None
    error: str | None

    def get_health(self, max_lag: float = MAX_LAG_SECONDS) -> OutboxHealth:
        """Return the most severe condition. The check, the dashboard, the console and the metrics all report it."""
        if self.error:
            return "unavailable"
        if self.unwatched_seconds > max_lag:
            return "unwatched"
        if (self.oldest_pending_seconds or 0) > max_lag:
            return "behind"
        return "rows_failed" if self.failed_rows else "healthy"

    def get_problems(self, max_lag: float) -> Iterator[StatusProblem]:
        name = f"the outbox {self.table} in {self.source}"
        health = self.get_health(max_lag)
        if health == "unavailable":
            yield StatusProblem("outbox_failing", f"{name} is not being relayed in full: {self.error}")
        elif health == "unwatched":
            yield StatusProblem(
                "outbox_unwatched", f"no relay has polled {name} for {format_span(self.unwatched_seconds)}"
            )
        elif health == "behind":
            pending_seconds = self.oldest_pending_seconds or 0
            reasons = "the relay is behind, or a transaction has it locked"
            yield StatusProblem(
                "outbox_behind", f"a row of {name} has been pending for {format_span(pending_seconds)}; {reasons}"
            )
        if self.failed_rows:
            cause = f"{format_count(self.failed_rows, 'row')} of {name} could not be read in the last day"
            yield StatusProblem("outbox_rows_failed", f"{cause} ({self.last_failure})")


class ForwardSample(msgspec.Struct, kw_only=True):
    id: str
    webhook_id: str
    port: int
    last_error: str | None


class FailedForwards(msgspec.Struct, kw_only=True):
    """The inbox's requests that failed in the last day and have not been replayed."""

    count: int  # at most MAX_FORWARD_COUNT
    newest: list[ForwardSample]

    def get_problems(self) -> Iterator[StatusProblem]:
        if self.count:
            samples = ", ".join(
                f"{sample.webhook_id} on port {sample.port} ({sample.last_error})" for sample in self.newest
            )
            separator = ", including" if self.count > len(self.newest) else ":"
            cause = f"{_format_forward_count(self.count)} failed in the last day{separator} {samples}"
            yield StatusProblem("forwards_failed", cause)


class DueForwards(msgspec.Struct, kw_only=True):
    """The inbox's requests of one port and scheme whose next attempt is due."""

    port: int
    scheme: str
    count: int  # at most MAX_FORWARD_COUNT
    oldest: ForwardSample
    oldest_due_seconds: float

    def get_problems(self, max_lag: float) -> Iterator[StatusProblem]:
        if self.oldest_due_seconds > max_lag:
            overdue = f"the forward of {self.oldest.webhook_id} is overdue by {format_span(self.oldest_due_seconds)}"
            backlog = f"{_format_forward_count(self.count)} due on port {self.port}, scheme {self.scheme}"
            yield StatusProblem("forwards_overdue", f"{overdue} ({backlog})")


def _format_forward_count(forward_count: int) -> str:
    return (
        f"{forward_count:,} or more forwards"
        if forward_count >= MAX_FORWARD_COUNT
        else format_count(forward_count, "forward")
    )


class Forgotten(msgspec.Struct, kw_only=True):
    source: str
    table: str
    queued_rows: int  # their results will not be written back


class Status(msgspec.Struct, kw_only=True):
    store: str
    exists: bool
    moved_to: str | None  # by `migrate`
    deliveries: dict[str, int]
    endpoints: dict[str, int]
    dead_letters: int
    recent_dead_letters: int  # from the last day, to the hour, for endpoints that have not been deleted
    oldest_due_seconds: float | None
    own_lag_seconds: float | None  # the part of `oldest_due_seconds` that is not caused by an endpoint
    workers: list[Worker]
    lost_workers: list[Worker]  # workers that stopped without deregistering, and that no worker has replaced
    attempts: dict[str, int]  # lifetime counts of successes and failures
    failing_endpoints: int
    paused_endpoints: int
    self_disabled_endpoints: int
    unverified_endpoints: int  # endpoints with held deliveries that have exhausted their challenges
    worst_endpoints: list[TroubledEndpoint]
    outboxes: list[Outbox]
    network_outages: list[NetworkOutage]
    failed_forwards: FailedForwards
    due_forwards: list[DueForwards]
    write_failure: WriteFailure | None  # tested only when every worker's heartbeat has expired

    def problems(self, max_lag: float = MAX_LAG_SECONDS, *, service: bool = False) -> list[StatusProblem]:
        """Return the current problems, with `max_lag` in seconds. `service` omits the problems that endpoints cause."""
        if not self.exists:
            return [StatusProblem("store_not_found", f"there is no store at {self.store}")]
        if self.moved_to:
            return [StatusProblem("store_moved", f"this store has moved to {self.moved_to}")]
        problems = [*self._get_worker_problems(self.own_lag_seconds if service else self.oldest_due_seconds, max_lag)]
        problems += [
            StatusProblem("network_outage", f"network outage: {outage.describe_cause()}")
            for outage in self.network_outages
        ]
        problems += [problem for outbox in self.outboxes for problem in outbox.get_problems(max_lag)]
        problems += [problem for forwards in self.due_forwards for problem in forwards.get_problems(max_lag)]
        problems += self.failed_forwards.get_problems()
        return problems if service else [*problems, *self._get_endpoint_problems()]

    def _get_worker_problems(self, lag: float | None, max_lag: float) -> Iterator[StatusProblem]:
        lost_workers = [] if self.workers else [worker for worker in self.lost_workers if worker.mode == "watch"]
        stalled_workers = [worker for worker in lost_workers if worker.state == "stalled"]
        if self.write_failure:
            yield StatusProblem(self.write_failure, _WRITE_FAILURE_CAUSES[self.write_failure])
        elif stalled_workers:
            worker = stalled_workers[-1]
            cause = f"the worker on {worker.host} (pid {worker.pid}) has written no heartbeat"
            reasons = "it is suspended, or it cannot write because the store is locked or its disk is full"
            yield StatusProblem("worker_stalled", f"{cause} since {worker.seen_at:%Y-%m-%dT%H:%M:%SZ}: {reasons}")
        if lag is not None and lag > max_lag:
            overdue = f"a delivery is overdue by {format_span(lag)}"
            if not self.workers and not stalled_workers:
                yield StatusProblem("no_worker", f"{overdue}, and no worker is running")
            elif limits := [limit for worker in self.workers for limit in worker.limits]:
                yield StatusProblem("account_held_back", f"{overdue}; {limits[0]}: add workers")
            else:
                yield StatusProblem("overdue", overdue)
        elif lost_workers and not stalled_workers:
            cause = f"the worker on {lost_workers[-1].host} (pid {lost_workers[-1].pid}) has died"
            yield StatusProblem("no_worker", f"{cause}, and no worker is running")

    def _get_endpoint_problems(self) -> Iterator[StatusProblem]:
        if (disabled_count := self.self_disabled_endpoints) == 1:
            name = next((f" ({endpoint.label})" for endpoint in self.worst_endpoints), "")
            yield StatusProblem("self_disabled", f"an endpoint{name} disabled itself")
        elif disabled_count:
            yield StatusProblem("self_disabled", f"{disabled_count:,} endpoints disabled themselves")
        if self.unverified_endpoints:
            subject = format_count(self.unverified_endpoints, "endpoint")
            yield StatusProblem("challenges_spent", f"{subject} failed every challenge, with deliveries held")
        if self.recent_dead_letters:
            yield StatusProblem(
                "dead_letters", f"{format_count(self.recent_dead_letters, 'dead letter')} from the last day"
            )


def compute_service_lag(
    due_at: float, health: EndpointHealth, settings: Settings, now: float, *, leased: bool, has_workers: bool
) -> float:
    """Return the seconds of an endpoint's lag since `due_at` that are caused by hookctl rather than by the endpoint."""
    if not has_workers or not (leased or health.failing_since):
        return now - max(due_at, health.paused_until, health.last_attempt_at)
    has_capacity = health.latency_ms <= settings.concurrency  # so it could accept 1,000 requests per second
    is_active = now - health.last_attempt_at < _RECENT_ATTEMPT_SECONDS
    is_rate_limited = chat_limits.get_rate_limit(settings, health.public_host)
    return now - due_at if has_capacity and is_active and not (health.failing_since or is_rate_limited) else 0
