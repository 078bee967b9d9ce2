"""The five end-to-end checks of `demo`, which use the real sender and listener on a temporary store."""

import queue
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hookctl import Hookctl, VerificationError, verify
from hookctl.cli.sample.background import run_server_in_thread
from hookctl.core.inbox import RequestResult
from hookctl.core.roles import Actor

_DELIVER_TIMEOUT_SECONDS = 30


class CheckResult(NamedTuple):
    title: str
    action: str  # the equivalent command line
    requests: list[RequestResult]
    ok: bool


@contextmanager
def run_checks(status_codes: Sequence[int] = (200, 500, 200)) -> Iterator[Iterator[CheckResult]]:
    """Yield an iterator that runs one check per step.

    The listener responds with `status_codes` in order; the default fails the second event's first attempt.
    """
    result_queue: queue.SimpleQueue[RequestResult] = queue.SimpleQueue()
    with tempfile.TemporaryDirectory() as directory, Hookctl(Path(directory, "demo.db"), key="") as hooks:

        def run_listener(shutdown: threading.Event, report: Callable[[Any], None]) -> None:
            hooks.listen(host="127.0.0.1", port=0, respond=status_codes, report=report, stop=shutdown)

        with run_server_in_thread(run_listener, threading.Event(), result_queue.put) as url:
            yield _iterate_checks(hooks.within(Actor(trust_local=True)), url, result_queue)


def _iterate_checks(hooks: Hookctl, url: str, result_queue: queue.SimpleQueue[RequestResult]) -> Iterator[CheckResult]:
    def deliver_pending() -> list[RequestResult]:
        hooks.deliver(drain=True, timeout=_DELIVER_TIMEOUT_SECONDS)
        return [result_queue.get() for _ in range(result_queue.qsize())]

    def list_verdicts(requests: list[RequestResult]) -> list[tuple[str, str | None]]:
        return [(request.verdict, request.webhook_id) for request in requests]

    endpoint = hooks.endpoints.create(f"{url}/hooks", retry_schedule="300ms")
    first_event = hooks.emit("invoice.paid", {"total": 4200}, key="inv_7:paid")
    [original_id] = first_event.deliveries
    first_requests = deliver_pending()
    yield CheckResult(
        "A signed delivery is verified",
        "emit invoice.paid --key inv_7:paid",
        first_requests,
        list_verdicts(first_requests) == [("accepted", original_id)],
    )

    [retried_id] = hooks.emit("invoice.sent").deliveries
    requests = deliver_pending()
    is_retried = (
        list_verdicts(requests) == [("simulated", retried_id), ("accepted", retried_id)]
        and requests[0].status_code == 500
    )
    yield CheckResult(
        "A 500 is retried under the same id",
        "emit invoice.sent  # the listener is configured to fail once",
        requests,
        is_retried,
    )

    duplicate_event = hooks.emit("invoice.paid", {"total": 4200}, key="inv_7:paid")
    requests = deliver_pending()
    is_ignored = duplicate_event.duplicate and duplicate_event.id == first_event.id and not requests
    yield CheckResult("A duplicate emit is ignored", "emit invoice.paid --key inv_7:paid", requests, is_ignored)

    rotated = hooks.endpoints.rotate_secret(endpoint.id)
    hooks.emit("invoice.refunded")
    requests = deliver_pending()
    has_both_signatures = len(requests) == 1 and all(
        _is_signed_with(requests[0], secret) for secret in (endpoint.secret, rotated.secret)
    )
    yield CheckResult(
        "After a rotation, the old and the new secret both sign",
        "endpoints rotate-secret",
        requests,
        has_both_signatures,
    )

    [replay] = hooks.deliveries.replay(original_id)
    requests = deliver_pending()
    has_new_id = list_verdicts(requests) == [("accepted", replay.id)] and replay.id != original_id
    has_same_body = [request.message.body for request in requests] == [
        request.message.body for request in first_requests
    ]
    yield CheckResult(
        "A replay has a fresh id and the same body",
        f"deliveries replay {original_id}",
        requests,
        has_new_id and has_same_body,
    )


def _is_signed_with(request: RequestResult, secret: str) -> bool:
    try:
        verify(request.message.body, request.message.headers, secret)
    except VerificationError:
        return False
    return request.verdict == "accepted"
