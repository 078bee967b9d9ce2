"""Prometheus metrics. No label contains an endpoint, account or event type, so cardinality is bounded."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast, get_args
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, make_wsgi_app, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hookctl.cli.display.worker_log import get_attempt_result
from hookctl.client.hookctl import Hookctl
from hookctl.core.deliveries.log_events import WorkerEvent
from hookctl.core.deliveries.outcome import Attempt
from hookctl.core.errors import StoreError
from hookctl.core.network.urls import bracket_host
from hookctl.core.status import OutboxHealth, Status
lazy from hookctl.net.server import make_bind_error

_RESULTS = ("delivered", "retrying", "failed", "abandoned", "cancelled")
_DURATION_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 30)


class Metrics:
    """Serves /metrics and /health. Child workers report to this process, so the counters include them.

    /health fails once no worker has sent a heartbeat for `heartbeat_timeout_seconds`.
    """

    def __init__(self, hooks: Hookctl, *, heartbeat_timeout_seconds: float = 60) -> None:
        self.heartbeat_timeout_seconds = heartbeat_timeout_seconds
        registry = CollectorRegistry(auto_describe=False)
        registry.register(_StoreGauges(hooks))
        attempts = Counter("hookctl_attempts", "Delivery attempts, by result.", ["result"], registry=registry)
        self._durations = Histogram(
            "hookctl_attempt_duration_seconds",
            "The duration of delivery attempts.",
            buckets=_DURATION_BUCKETS_SECONDS,
            registry=registry,
        )
        self._counters_by_result = {result: attempts.labels(result) for result in _RESULTS}
        self._metrics_app = make_wsgi_app(registry)
        self._last_heartbeat_at = math.inf  # healthy until the first worker starts

    def record_attempts(self, events: Sequence[WorkerEvent]) -> None:
        for event in events:
            if isinstance(event, Attempt):
                self._counters_by_result[get_attempt_result(event)].inc()
                self._durations.observe(event.outcome.duration_ms / 1000)

    def record_heartbeat(self) -> None:
        self._last_heartbeat_at = time.monotonic()

    @contextmanager
    def serve_http(self, host: str, port: int) -> Iterator[str]:
        """Serve on `host` and `port` for the duration of the block, and yield the metrics URL."""
        try:
            server, _ = start_http_server(port, host)
        except OSError as error:
            raise make_bind_error(host, port, error, "metrics_port_in_use") from None
        server.set_app(self._handle_request)
        try:
            yield f"http://{bracket_host(host)}:{server.server_port}/metrics"
        finally:
            server.shutdown()
            server.server_close()

    def _handle_request(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] != "/health":
            return cast(Iterable[bytes], self._metrics_app(environ, start_response))
        # Liveness ignores the store: a restart would not fix an outage, and would lose unwritten attempt results.
        is_alive = time.monotonic() - self._last_heartbeat_at < self.heartbeat_timeout_seconds
        start_response("200 OK" if is_alive else "503 Service Unavailable", [("content-type", "application/json")])
        return [b'{"status":"ok"}' if is_alive else b'{"status":"stuck"}']


class _StoreGauges(Collector):
    """Gauges that are read from the store, so every host reports the same values."""

    def __init__(self, hooks: Hookctl) -> None:
        self._hooks = hooks

    def collect(self) -> Iterator[Metric]:
        try:
            status = self._hooks.status(worst=0)
        except StoreError:
            status = None
        yield GaugeMetricFamily("hookctl_store_up", "Whether the store could be read.", status is not None)
        if status is None:
            return
        healths = [outbox.get_health() for outbox in status.outboxes]
        outboxes = {
            "available" if health == "healthy" else health: healths.count(health) for health in get_args(OutboxHealth)
        }
        for name, counts in {
            "deliveries": status.deliveries,
            "endpoints": status.endpoints,
            "outboxes": outboxes,
        }.items():
            family = GaugeMetricFamily(f"hookctl_{name}", f"The {name} in the store, by status.", labels=["status"])
            for label, count in counts.items():
                family.add_metric([label], count)
            yield family
        for name, help, value in _iterate_gauges(status):
            yield GaugeMetricFamily(f"hookctl_{name}", help, value or 0)


def _iterate_gauges(status: Status) -> Iterator[tuple[str, str, float | None]]:
    yield "dead_letters", "Failed or abandoned deliveries that were not replayed.", status.dead_letters
    yield "failing_endpoints", "Endpoints whose last attempt failed.", status.failing_endpoints
    yield "oldest_due_seconds", "How long the oldest due delivery has been due.", status.oldest_due_seconds
    yield "own_lag_seconds", "The queue lag that is not caused by an endpoint.", status.own_lag_seconds
    yield "network_outage", "1 while any worker's network or proxy is down.", bool(status.network_outages)
    yield "workers", "Live workers, on all hosts.", sum(worker.state == "live" for worker in status.workers)
    yield "store_blocked", "Whether a lock or a full disk blocks every worker.", status.write_failure is not None
    unwatched = max((outbox.unwatched_seconds for outbox in status.outboxes), default=0)
    oldest = max((outbox.oldest_pending_seconds or 0 for outbox in status.outboxes), default=0)
    yield "outbox_unwatched_seconds", "The longest time since any outbox was polled.", unwatched
    yield "outbox_oldest_pending_seconds", "The age of the oldest pending row.", oldest
    yield (
        "outbox_failed_rows",
        "Rows from the last day that could not be read.",
        sum(outbox.failed_rows for outbox in status.outboxes),
    )
