"""State of the endpoint ownership challenge. It needs no lease: scheduling the next attempt claims this one."""

from collections.abc import Sequence

from hookctl.core.deliveries.failure import NETWORK_KINDS, Failure, FailureKind
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.store import endpoints
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
from hookctl.store.queue import leases, network_outages, pending

_MAX_CANDIDATES_PER_ACCOUNT = 1024  # includes challenges that are already in progress
_OUTAGE_RETRY_SECONDS = 60.0


def list_candidates(db: Database, due_cutoff: float) -> Sequence[leases.Candidate]:
    """List the endpoints with a challenge due by `due_cutoff`. They count as failing until they have responded."""
    with db.read() as connection:
        return leases.fetch_round_robin(
            connection, "1 = 1", "challenge_at", leases.build_unverified_source(due_cutoff), _MAX_CANDIDATES_PER_ACCOUNT
        )


def claim_challenges(db: Database, endpoint_ids: list[str]) -> list[StoredEndpoint]:
    with db.write() as connection:
        pending.lock_endpoints(connection, endpoint_ids)
        now = db.get_time()
        claimed = []
        for endpoint in endpoints.load_endpoints(db, endpoint_ids):
            if endpoint.state == "unverified" and endpoint.challenge_at is not None and endpoint.challenge_at <= now:
                endpoint.schedule_challenge(now)
                connection.execute(
                    t"""UPDATE endpoints SET challenge_at = {endpoint.challenge_at},
                        challenge_count = {endpoint.challenge_count} WHERE id = {endpoint.id}"""
                )
                claimed.append(endpoint)
        return claimed


def record_challenge(db: Database, challenged: StoredEndpoint, failure: Failure | None) -> LogEvent:
    """Record the result of a challenge. It is discarded if the endpoint's URL changed during the request."""
    with db.write() as connection:
        pending.lock_endpoints(connection, [challenged.id])
        current_urls = [endpoint.credentials.url for endpoint in endpoints.load_endpoints(db, [challenged.id])]
        if current_urls != [challenged.credentials.url]:
            failure = Failure(FailureKind.CHALLENGE_OUTDATED, "challenge failed: the endpoint was changed meanwhile")
        elif failure:
            connection.execute(
                t"""UPDATE endpoints SET last_error = {failure.message}, last_error_kind = {failure.kind.value},
                    last_error_status = {failure.status_code} WHERE id = {challenged.id}"""
            )
            if _is_exempt(connection, failure):
                connection.execute(
                    t"""UPDATE endpoints SET challenge_count = challenge_count - 1,
                            challenge_at = {db.get_time() + _OUTAGE_RETRY_SECONDS}
                        WHERE id = {challenged.id} AND challenge_count > 0"""
                )
        else:
            connection.execute(
                t"""UPDATE endpoints SET state = 'enabled', last_error = NULL, last_error_kind = NULL,
                    last_error_status = NULL WHERE id = {challenged.id} AND state = 'unverified'"""
            )
            connection.execute(t"UPDATE endpoints SET verified = 1 WHERE id = {challenged.id}")
            pending.invalidate_prefetch(connection, [challenged.id])
    name = challenged.name or challenged.id
    details = {"endpoint": challenged.id, "error": failure and failure.message, "error_kind": failure and failure.kind}
    if failure:
        return LogEvent("endpoint.unverified", f"{name} stays held: {failure.message}", details)
    return LogEvent("endpoint.verified", f"{name} passed its challenge", details)


def _is_exempt(connection: Connection, failure: Failure) -> bool:
    """Return whether `failure` is due to a network outage, and so does not consume a challenge attempt."""
    if failure.kind is FailureKind.PROXY_UNAVAILABLE:
        return True
    return failure.kind in NETWORK_KINDS and network_outages.is_in_outage(connection)
