"""Evaluate expensive filters on background threads, so that the relay continues with other accounts' rows."""

import threading
from collections.abc import Iterable, Sequence
from itertools import chain

from hookctl.core.events.event import ValidatedEvent
from hookctl.store.db.database import Database
from hookctl.store.queue import routing

_MAX_INLINE_STEPS = 2_000_000  # An estimate for one account in one batch: at most about 0.2 s.
_MAX_ACTIVE_THREADS = 4  # Each thread holds one parsed event in memory.

type _ResultKey = tuple[str, str | None, bytes]


class MatchingDeferredError(Exception):
    """Nothing was emitted. Read the pending rows again, without those of `get_busy_accounts()`."""


class BackgroundMatcher:
    """The threads only compute matches. The relay then reads the same rows again, and emits them in order."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._threads: dict[str, threading.Thread] = {}  # by account; used only by the relay's thread
        self._results: dict[_ResultKey, list[str]] = {}  # endpoint ids; the background threads add to it
        self._active_slots = threading.Semaphore(_MAX_ACTIVE_THREADS)
        self._closed = threading.Event()

    def get_busy_accounts(self) -> list[str]:
        self._threads = {account: thread for account, thread in self._threads.items() if thread.is_alive()}
        return list(self._threads)

    def match_events(
        self, routes: dict[str, routing.RoutingTable], events: Sequence[ValidatedEvent]
    ) -> list[list[str]]:
        """Return each event's endpoint ids. Raise `MatchingDeferredError` if an account's `events` are expensive."""
        results = [self._results.get(_get_result_key(event)) if self._results else None for event in events]
        unmatched = [event for event, result in zip(events, results, strict=True) if result is None]
        if slow_accounts := routing.find_slow_accounts(routes, unmatched, _MAX_INLINE_STEPS):
            # Routes loaded now are newer than the rows, so their results stay valid if a filter is edited meanwhile.
            for account, current_routes in routing.load_tables(self._db, list(slow_accounts)).items():
                self._start_thread(account, current_routes, [event for event in unmatched if event.account == account])
            raise MatchingDeferredError
        accounts = {event.account for event, result in zip(events, results, strict=True) if result}
        existing_ids = {*chain.from_iterable(ids for name in accounts for ids in routes[name].endpoints.values())}
        return [
            routes[event.account].match_event(event) if result is None else sorted(existing_ids.intersection(result))
            for event, result in zip(events, results, strict=True)
        ]

    def discard_results(self, events: Iterable[ValidatedEvent]) -> None:
        if self._results:
            for event in events:
                self._results.pop(_get_result_key(event), None)

    def clear_results(self) -> None:
        """Drop all results. Call it when no row is pending, since another relay must have emitted their rows."""
        self._results.clear()

    def close(self) -> None:
        self._closed.set()

    def _start_thread(self, account: str, routes: routing.RoutingTable, events: list[ValidatedEvent]) -> None:
        def match_in_background() -> None:
            for event in events:
                with self._active_slots:
                    if self._closed.is_set():
                        return
                    self._results[_get_result_key(event)] = routes.match_event(event)

        self._threads[account] = threading.Thread(target=match_in_background, name="hookctl-match", daemon=True)
        self._threads[account].start()


def _get_result_key(event: ValidatedEvent) -> _ResultKey:
    return event.account, event.key, event.compute_fingerprint()
