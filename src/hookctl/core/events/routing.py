"""Match events against endpoint subscriptions."""

from collections.abc import Iterable

import msgspec

from hookctl.core.events.event import ValidatedEvent, parse_envelope
from hookctl.core.events.patterns import matches_any
from hookctl.core.filters import values
lazy from hookctl.core.filters.conditions import EvaluationState
lazy from hookctl.core.filters.filter import Filter, load_filter


class Subscription(msgspec.Struct, frozen=True, gc=False):
    """Holds an endpoint's type patterns and filter. Both are untrusted input, so never evaluate them under a lock."""

    patterns: tuple[str, ...]
    filter: str | None = None

    def matches_event(self, event: ValidatedEvent) -> bool:
        """Return whether `event` matches both the patterns and the filter.

        For many subscriptions, use `CandidateEndpoints`, which parses the event only once.
        """
        return self.matches_type(event) and (
            self.filter is None or bool(CandidateEndpoints([(self, [""])]).match_event(event))
        )

    def matches_type(self, event: ValidatedEvent) -> bool:
        """Return whether the type of `event` matches one of the patterns."""
        return matches_any(event.type, self.patterns)

    def estimate_steps(self) -> int:
        """Return an upper bound on the cost of selecting this subscription as a candidate: one step per character."""
        return sum(map(len, self.patterns)) + len(self.filter or "")

    def estimate_filter_size(self) -> int:
        """Return an upper bound on `Filter.size`, without compiling the filter."""
        return 2 * sum(map(self.filter.count, ":,[")) if self.filter else 0


class CandidateEndpoints:
    """Holds the endpoints that subscribe to one event type, before their filters are applied."""

    __slots__ = ("_filtered_ids", "_unfiltered_ids")

    def __init__(self, endpoints: Iterable[tuple[Subscription, list[str]]]) -> None:
        self._unfiltered_ids: list[str] = []
        self._filtered_ids: list[tuple[Filter, list[str]]] = []
        for subscription, endpoint_ids in endpoints:
            if subscription.filter is None:
                self._unfiltered_ids += endpoint_ids
            else:
                self._filtered_ids.append((load_filter(subscription.filter), endpoint_ids))
        self._unfiltered_ids.sort()

    def __len__(self) -> int:
        return len(self._unfiltered_ids) + len(self._filtered_ids)

    def match_event(self, event: ValidatedEvent) -> list[str]:
        """Return the sorted ids of the endpoints that have no filter, or whose filter matches `event`."""
        if not self._filtered_ids:
            return self._unfiltered_ids
        fields = values.parse_event_fields(event)
        matched_ids = self._unfiltered_ids.copy()
        state = EvaluationState()
        for event_filter, endpoint_ids in self._filtered_ids:
            if event_filter.matches_fields(fields, state):
                matched_ids += endpoint_ids
        return sorted(matched_ids)


def parse_stored_event(body: bytes) -> ValidatedEvent:
    """Return the fields of the envelope `body` that subscription matching uses."""
    event = parse_envelope(body)
    return ValidatedEvent(event.type, bytes(event.data), event.account, event.resource)
