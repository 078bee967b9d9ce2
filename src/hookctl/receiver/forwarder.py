"""Forwarding of accepted requests to the application, with the sender's HTTP client and retry logic."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.deliveries.outcome import Outcome, Random, compute_next_state
from hookctl.core.errors import HookctlError, InvalidInput, StoreError, StoreUnavailable, VerificationError
from hookctl.core.formats.schemes import Scheme
from hookctl.core.inbox import NON_SECRET_HEADER, HttpMessage, PendingForward
from hookctl.core.network import urls
from hookctl.core.times import format_duration
from hookctl.net.curl.pools import CurlPoolManager
from hookctl.net.http_client import HttpClient
from hookctl.net.redaction import Redactor
from hookctl.net.transport import OutOfResourcesError, Route
from hookctl.receiver.keyring import Keyring
from hookctl.receiver.listener import ListenerEventHandler
from hookctl.receiver.request import send_message
from hookctl.store.db.database import Database
from hookctl.store.db.lock_retry import StoreOutageReporter
from hookctl.store.inbox.forwarding import ForwardResult, record_and_lease_requests, resume_forwards

_REQUEST_TIMEOUT_SECONDS = 15.0
_MAX_CONCURRENCY = 16
_POLL_INTERVAL_SECONDS = 0.2
_LEASE_SECONDS = 4 * _REQUEST_TIMEOUT_SECONDS


class ForwarderConfig(msgspec.Struct, frozen=True):
    url: urls.Url
    schedule: Sequence[float]
    random: Random
    ca_file: str | None


class Forwarder:
    def __init__(
        self,
        db: Database,
        port: int,
        scheme: Scheme[Any],
        keyring: Keyring,
        config: ForwarderConfig,
        report: ListenerEventHandler,
        grace_seconds: float,
    ) -> None:
        self._grace_seconds = grace_seconds
        self._db = db
        self._port = port
        self._scheme = scheme
        self._keyring = keyring
        self._config = config
        self._report = report
        self._wakeup = asyncio.Event()
        self._in_flight: set[asyncio.Task[None]] = set()
        self._results: list[ForwardResult] = []
        self._outage_reporter = StoreOutageReporter(report)
        self._has_resumed = self._is_draining = False
        self._stopped_at: float | None = None

    def request_poll(self) -> None:
        self._wakeup.set()

    def start_draining(self) -> None:
        """Make `run` return once every due request has been attempted."""
        self._is_draining = True
        self.request_poll()

    def stop(self) -> None:
        """Make `run` return once the in-flight requests are recorded, or the grace period has expired."""
        self._stopped_at = self._stopped_at or time.monotonic()
        self.request_poll()

    async def run(self) -> None:
        route = Route(
            url=self._config.url, timeout=_REQUEST_TIMEOUT_SECONDS, allowed_networks=None, ca_file=self._config.ca_file
        )
        pools = CurlPoolManager()
        routes = [msgspec.structs.replace(route, method=method) for method in self._scheme.methods]
        clients = {route.method: HttpClient(route, time.time, pools) for route in routes}
        try:
            await self._forward_until_stopped(clients)
        except* HookctlError as errors:  # unwrap it, so that it is displayed like any other error
            raise errors.exceptions[0] from None
        finally:
            pools.close()

    async def _forward_until_stopped(self, clients: dict[str, HttpClient]) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wakeup.clear()
                is_ending = self._is_draining or self._stopped_at
                try:
                    for forward in await self._record_and_claim():
                        client = clients[forward.message.method]
                        self._in_flight.add(task := tasks.create_task(self._forward_request(client, forward)))
                        task.add_done_callback(self._remove_finished_task)
                except StoreUnavailable as error:  # keep the results, and start no new request
                    self._outage_reporter.record_error(error)
                    if self._stopped_at and time.monotonic() > self._stopped_at + self._grace_seconds:
                        self._abandon_unrecorded(error)
                        break
                else:
                    self._outage_reporter.record_recovery()
                    if is_ending and not self._in_flight and not self._results:
                        break
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_INTERVAL_SECONDS):
                        await self._wakeup.wait()

    async def _record_and_claim(self) -> list[PendingForward]:
        """Record the finished attempts, and claim and return the due requests."""
        results = self._results[:]
        free_slots = 0 if self._stopped_at else _MAX_CONCURRENCY - len(self._in_flight)
        if not results and not free_slots:
            return []
        if not self._has_resumed:
            await asyncio.to_thread(resume_forwards, self._db, self._port)
            self._has_resumed = True
        due_forwards = await asyncio.to_thread(
            record_and_lease_requests,
            self._db,
            results,
            self._port,
            self._scheme.name,
            free_slots,
            _LEASE_SECONDS,
        )
        if results:
            del self._results[: len(results)]
            self._report([self._build_log_event(*result) for result in results])
        return due_forwards

    def _remove_finished_task(self, task: asyncio.Task[None]) -> None:
        self._in_flight.remove(task)
        self.request_poll()

    def _abandon_unrecorded(self, error: StoreUnavailable) -> None:
        if count := len(self._results) + sum(task.cancel() for task in self._in_flight):
            message = (
                f"Stopping with {count} forwarded but not recorded: {error.cause}. "
                "The next listener that forwards on this port will forward them again."
            )
            self._report([LogEvent("forward.unrecorded", message, {"count": count})])

    async def _forward_request(self, client: HttpClient, forward: PendingForward) -> None:
        try:
            message = await self._resign_request(forward)
            outcome = await send_message(client, message, self._create_redactor(message, forward.webhook_id))
        except (InvalidInput, VerificationError) as error:
            outcome = Outcome("final", time.time(), 0, error=f"the edited copy was not sent: {error.cause}")
            outcome.error_kind = FailureKind.SIGNING_FAILED
        # Not an attempt: the request is claimed again when its lease expires.
        except (OutOfResourcesError, StoreUnavailable) as error:
            text = f"Forwarding {forward.webhook_id} is postponed for {format_duration(_LEASE_SECONDS)}: {error}"
            self._report([LogEvent("forward.postponed", text, {"id": forward.id, "webhook_id": forward.webhook_id})])
            return
        except StoreError:
            raise
        except Exception as error:  # otherwise this request would crash every listener that claims it
            outcome = Outcome("transient", time.time(), 0, error=f"cannot send it: {type(error).__name__}")
            outcome.error_kind = FailureKind.OTHER
        status, next_attempt_at = compute_next_state(
            outcome, forward.attempt_count + 1, self._config.schedule, self._db.get_time(), self._config.random
        )
        status = {"delivered": "processed", "pending": "pending"}.get(status, "failed")
        self._results.append((forward, outcome, status, next_attempt_at))

    async def _resign_request(self, forward: PendingForward) -> HttpMessage:
        """Return the request with a new signature.

        Raises InvalidInput or VerificationError for an edited copy that cannot be signed, because the sender's
        signature does not match its body.
        """
        url = self._config.url
        stored_message = forward.message
        target = urls.append_query(url.target, stored_message.url.partition("?")[2])
        message = HttpMessage(stored_message.headers, stored_message.body, url.origin + target)
        keys = await self._keyring.get_keys(forward.stored_path)
        if len(keys) > 1:  # put the key that signed it first, for schemes that carry one signature
            with suppress(VerificationError):  # the scheme's description may have changed since
                keys = sorted(
                    keys, key=lambda key: not self._scheme.verify_signature(key, forward.original or stored_message)
                )
        if forward.original:
            if not keys:
                raise InvalidInput("the listener has no secret for its path")
            message = self._scheme.sign_edited_copy(keys, forward.webhook_id, time.time(), message)
            stored_message.headers = message.headers
            stored_message.body = message.body
            return message
        with suppress(InvalidInput, VerificationError):  # with only a public key, keep the sender's signature
            message = self._scheme.resign_message(keys, forward.webhook_id, time.time(), message)
        return message

    def _create_redactor(self, message: HttpMessage, webhook_id: str) -> Redactor:
        """Create a redactor for the values that the inbox masks, in case the response quotes the request."""
        masked_values = {value for name, value in message.headers.items() if not NON_SECRET_HEADER.fullmatch(name)}
        return Redactor(message.url, [*masked_values - {webhook_id}, self._config.url.authorization])

    def _build_log_event(
        self, forward: PendingForward, outcome: Outcome, status: str, next_attempt_at: float | None
    ) -> LogEvent:
        retry_text = None
        if next_attempt_at:
            delay_seconds = max(next_attempt_at - self._db.get_time(), 0)
            retry_text = f"again in {format_duration(round(delay_seconds) or delay_seconds, parts=2)}"
        result = "; ".join(filter(None, [outcome.error or str(outcome.status_code), retry_text]))
        details = {"id": forward.id, "webhook_id": forward.webhook_id, "status_code": outcome.status_code}
        return LogEvent(
            "forward.retrying" if next_attempt_at else f"forward.{status}",
            f"Forwarding {forward.webhook_id}: {result}",
            details | {"error": outcome.error, "error_kind": outcome.error_kind, "sequel": retry_text},
        )
