"""Catalogue mismatches: detected before any lock is taken, and then rejected or reported as alerts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import msgspec

from hookctl.core.catalogue.validation import Catalogue, Mismatch, MismatchScan
from hookctl.core.events.event import ALERTS_ACCOUNT, ValidatedEvent
from hookctl.store import accounts, catalogue
from hookctl.store.db.connection import Connection, Row

_ALERT_INTERVAL_SECONDS = 3600.0
_MAX_UNKNOWN_TYPE_ALERTS = 20  # per interval, because the number of unknown types is unbounded
_OVERFLOW_MESSAGE = "the hourly limit of alerts for types that are not in the catalogue was reached"
_OVERFLOW_MISMATCH = Mismatch("", False, "type", _OVERFLOW_MESSAGE, _OVERFLOW_MESSAGE)


class MismatchCollector:
    """Collects the mismatches of one transaction. Only the thread that runs the transaction writes it."""

    mismatch_iterator: Iterator[Mismatch | None] = iter(())  # one item for each event, unless the catalogue is empty
    _may_alert = False
    _recent_alerts: Sequence[Row] = ()

    def __init__(self, type_catalogue: Catalogue, chunks: Iterable[Sequence[ValidatedEvent]]) -> None:
        self.count = 0
        self.first_by_type: dict[str, tuple[Mismatch, str]] = {}  # the first mismatch of each type, and its event id
        self._catalogue = type_catalogue
        self._chunks = chunks
        if type_catalogue.names:
            verdicts = MismatchScan(type_catalogue, chain.from_iterable(chunks))
            self.mismatch_iterator = verdicts.mismatch_iterator
            self._may_alert = verdicts.has_warnings

    def is_outdated(self, connection: Connection) -> bool:
        """Return whether the catalogue has changed. Call it in a write. Alert events are never validated."""
        is_current = catalogue.is_current(connection, self._catalogue)
        return not is_current and any(event.account != ALERTS_ACCOUNT for chunk in self._chunks for event in chunk)

    def read_recent_alerts(self, connection: Connection) -> None:
        """Read which types were recently alerted on. Call it before `claim_due_alerts`."""
        if self._may_alert:
            self._recent_alerts = connection.fetch_all("SELECT type, known, told_at FROM type_alerts")

    def add_mismatch(self, mismatch: Mismatch, event: ValidatedEvent, event_id: str) -> None:
        if self._catalogue.strict and not mismatch.is_unchecked:
            raise mismatch.make_rejection_error(event.location)
        self.count += 1
        self.first_by_type.setdefault(mismatch.type, (mismatch, event_id))

    def claim_due_alerts(self, connection: Connection, now: float) -> list[ValidatedEvent]:
        """Return the due alerts and record them as sent. Most calls find none, and take no lock."""
        if not self.first_by_type or not self._list_due_alerts(now):
            return []
        accounts.lock_accounts(connection, [ALERTS_ACCOUNT])
        self.read_recent_alerts(connection)
        due_alerts = self._list_due_alerts(now)
        connection.execute(t"DELETE FROM type_alerts WHERE told_at <= {now - _ALERT_INTERVAL_SECONDS}")
        connection.insert_rows(
            "type_alerts",
            "type, known, told_at",
            [(mismatch.type, int(mismatch.is_known_type), now) for mismatch, _ in due_alerts],
        )
        return [_build_alert(mismatch, event_id) for mismatch, event_id in due_alerts]

    def _list_due_alerts(self, now: float) -> list[tuple[Mismatch, str]]:
        alerted_types = {
            name: is_known
            for name, is_known, alerted_at in self._recent_alerts
            if alerted_at > now - _ALERT_INTERVAL_SECONDS
        }
        remaining_count = _MAX_UNKNOWN_TYPE_ALERTS - sum(not is_known for is_known in alerted_types.values())
        due_alerts = []
        for name, (mismatch, event_id) in self.first_by_type.items():
            if (
                name not in alerted_types
                and not mismatch.is_known_type
                and (remaining_count := remaining_count - 1) < 0
            ):
                mismatch = _OVERFLOW_MISMATCH
            if mismatch.type not in alerted_types:
                alerted_types[mismatch.type] = mismatch.is_known_type
                due_alerts.append((mismatch, event_id))
        return due_alerts


def _build_alert(mismatch: Mismatch, event_id: str) -> ValidatedEvent:
    event_type = mismatch.type or None
    data = {"type": event_type, "event": event_id, "message": mismatch.summary}
    return ValidatedEvent("type.mismatch", msgspec.json.encode(data), ALERTS_ACCOUNT, resource=event_type)
