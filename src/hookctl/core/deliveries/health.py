"""An endpoint's failure tracking: the circuit breaker, failure alerts and automatic disabling."""

import msgspec

from hookctl.core.deliveries.outcome import Attempt, Outcome
from hookctl.core.events.event import ALERTS_ACCOUNT

BREAKER_THRESHOLD = 50  # consecutive failures that open the circuit breaker
DISABLE_AFTER_DELIVERIES = 5
ALERT_AFTER_ATTEMPTS = 3
ALERT_AFTER_SECONDS = 300.0
DEAD_LETTER_ALERT_INTERVAL_SECONDS = 300.0
GONE = "410 Gone"
WEBHOOK_DELETED = "404 Not Found"  # from Discord
SUSTAINED_FAILURE = "sustained failure"
SELF_DISABLED = (GONE, WEBHOOK_DELETED, SUSTAINED_FAILURE)

_MIN_PROBE_INTERVAL_SECONDS = 0.1
_MAX_PROBE_INTERVAL_SECONDS = 3600.0
_MOVING_AVERAGE_WINDOW = 100  # in attempts, for the success rate and the latency


class EndpointHealth(msgspec.Struct, gc=False):
    """Each field is a column of the endpoint's row."""

    since_revision: int = 0  # attempts made under an older revision of the endpoint are ignored
    failing_since: float | None = None
    failed_attempts: int = 0
    failed_deliveries: str = ""  # up to DISABLE_AFTER_DELIVERIES ids, separated by spaces
    failure_streak: int = 0  # failures since the last success that count for the circuit breaker
    final_probe_count: int = 0  # probes that produced a dead letter since the breaker opened
    throttled_until: float = 0.0
    paused_until: float = 0.0
    alerted: int = 0
    unreported_dead: int = 0
    dead_reported_at: float = 0.0
    successes: int = 0
    failures: int = 0
    success_rate: float = 1.0
    latency_ms: float = 0.0
    last_attempt_at: float = 0.0
    last_error: str | None = None
    last_error_kind: str | None = None  # a `FailureKind`
    last_error_status: int | None = None
    http1_only: int = 0  # set after an HTTP/2 protocol error
    public_host: str | None = None  # its host, if its last response came from a public address
    outage_since: float | None = None  # set while it is only probed because of a worker's network outage
    outage_seconds: float = 0.0  # the time since `failing_since` that was spent in network outages

    @property
    def is_breaker_open(self) -> bool:
        return self.failure_streak >= BREAKER_THRESHOLD

    def reset(self, revision: int) -> None:
        self.clear_failures()
        self.since_revision = revision
        self.outage_since = self.public_host = None
        self.throttled_until = self.paused_until = 0.0

    def record_attempt(self, attempt: Attempt) -> None:
        """Update the counters, the moving averages and the last error with `attempt`."""
        outcome = attempt.outcome
        succeeded = outcome.kind == "success"
        if succeeded:
            self.successes += 1
        else:
            self.failures += 1
            self.last_error = outcome.error
            self.last_error_kind = outcome.error_kind
            self.last_error_status = outcome.status_code
        if outcome.status_code is not None:
            self.public_host = outcome.public_host
        self.http1_only |= outcome.http2_failed
        weight = 1 / min(self.successes + self.failures, _MOVING_AVERAGE_WINDOW)
        self.success_rate += weight * (succeeded - self.success_rate)
        self.latency_ms += weight * (outcome.duration_ms - self.latency_ms)
        if outcome.at > self.last_attempt_at:
            self.last_attempt_at = outcome.at

    def record_success(self) -> None:
        if self.failing_since is not None:
            self.clear_failures()
            self.paused_until = self.throttled_until

    def enter_outage(self, now: float, probe_interval: float) -> None:
        """Pause the endpoint for `probe_interval` seconds, without counting a failure against it."""
        self.outage_since = self.outage_since or now
        self.paused_until = max(self.throttled_until, now + probe_interval)

    def leave_outage(self, now: float) -> None:
        if self.outage_since is not None:
            if self.failing_since is not None:
                self.outage_seconds += max(now - self.outage_since, 0)
            self.outage_since = None
            self.paused_until = self.throttled_until

    def record_failure(
        self, attempt: Attempt, first_retry_delay: float, disable_after: float, now: float
    ) -> str | None:
        """Count the failed `attempt`, and return the reason to disable the endpoint, or None."""
        outcome = attempt.outcome
        if self.failing_since is None:
            self.failing_since = now
        self.failed_attempts += 1
        self.failure_streak += outcome.counts_for_breaker
        failed_ids = self.failed_deliveries.split()
        if len(failed_ids) < DISABLE_AFTER_DELIVERIES and attempt.delivery not in failed_ids:
            failed_ids.append(attempt.delivery)
            self.failed_deliveries = " ".join(failed_ids)
        if outcome.pauses_endpoint:
            self.throttled_until = max(self.throttled_until, now + (outcome.retry_after or 0))
        self.paused_until = max(
            self.throttled_until,
            self._compute_probe_time(outcome, first_retry_delay, now) if self.is_breaker_open else 0,
        )
        if outcome.status_code == 410:
            return GONE
        # Never disable an alert endpoint: nothing could report that alerts had stopped.
        if attempt.account == ALERTS_ACCOUNT:
            return None
        if outcome.is_gone:
            return WEBHOOK_DELETED
        failing_seconds = now - self.failing_since - self.outage_seconds
        if len(failed_ids) >= DISABLE_AFTER_DELIVERIES and failing_seconds >= disable_after:
            return SUSTAINED_FAILURE
        return None

    def _compute_probe_time(self, outcome: Outcome, first_retry_delay: float, now: float) -> float:
        """Return the next probe's time. A final failure produces a dead letter, so each one doubles the interval."""
        if outcome.kind != "final":
            return now + first_retry_delay
        if outcome.at >= self.paused_until or not self.final_probe_count:  # otherwise it predates the pause
            self.final_probe_count += 1
        interval = max(first_retry_delay, _MIN_PROBE_INTERVAL_SECONDS) * 2.0 ** min(self.final_probe_count - 1, 32)
        return now + min(interval, _MAX_PROBE_INTERVAL_SECONDS)

    def should_alert(self, disable_after: float, now: float) -> bool:
        """Return whether to alert: well before `disable_after` seconds of failure, but not for an isolated failure."""
        if self.failing_since is None or self.failed_attempts < ALERT_AFTER_ATTEMPTS:
            return False
        return self.failed_attempts >= BREAKER_THRESHOLD or now - self.failing_since >= min(
            ALERT_AFTER_SECONDS, disable_after / 4
        )

    def clear_failures(self) -> None:
        self.failing_since = None
        self.failed_deliveries = ""
        self.failed_attempts = self.failure_streak = self.final_probe_count = 0
        self.outage_seconds = 0.0
