"""Explain why each endpoint does or does not match an event."""

from functools import cached_property
from typing import Any

from hookctl.core import ids
from hookctl.core.events.event import ValidatedEvent
from hookctl.core.events.patterns import matches_any
from hookctl.core.events.routing import Subscription
from hookctl.core.filters import values
from hookctl.core.filters.conditions import EvaluationState
from hookctl.core.filters.filter import load_filter
from hookctl.core.records import Endpoint, EventDetail, Match, MatchReason

MAX_EXPLAINED_ENDPOINTS = 100
_MAX_STEPS = 2_500_000  # no further endpoint is evaluated after this step count
_MAX_LISTED_PATTERNS = 5


class MatchExplainer:
    def __init__(self, event: EventDetail) -> None:
        self._event = ValidatedEvent(event.type, bytes(event.data), event.account, event.resource)
        self._emitted_at = ids.get_id_timestamp(event.id)
        self._state = EvaluationState()

    def explain_matches(self, endpoints: list[Endpoint], delivery_ids: dict[str, str]) -> list[Match]:
        """Return a `Match` for each of `endpoints`, stopping once `_MAX_STEPS` is exceeded.

        `delivery_ids` maps an endpoint id to the id of its delivery of this event.
        """
        matches = []
        for endpoint in endpoints:
            if self._state.steps > _MAX_STEPS:
                break
            reason, detail = self._explain_match(endpoint, delivery_id := delivery_ids.get(endpoint.id))
            is_match = reason in ("matches", "changed")
            matches.append(Match(endpoint.id, endpoint.name, is_match, reason, detail, delivery_id))
        return matches

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return values.parse_event_fields(self._event)

    def _explain_match(self, endpoint: Endpoint, delivery_id: str | None) -> tuple[MatchReason, str]:
        patterns = endpoint.events
        state = self._state
        state.add_steps(Subscription(patterns, endpoint.filter).estimate_steps())
        if (pattern := next((glob for glob in patterns if matches_any(self._event.type, [glob])), None)) is None:
            suffix = f" and {len(patterns) - _MAX_LISTED_PATTERNS} more" * (len(patterns) > _MAX_LISTED_PATTERNS)
            return "type", f"it subscribes only to {', '.join(patterns[:_MAX_LISTED_PATTERNS])}{suffix}"
        if endpoint.filter is not None and not (event_filter := load_filter(endpoint.filter)).matches_fields(
            self._fields, state
        ):
            return "filter", event_filter.describe_mismatch(self._fields, state)
        if delivery_id is None and endpoint.created_at.timestamp() > self._emitted_at:
            return "made_later", "it was created after the event"
        if delivery_id is None:
            return "changed", "it matches now, but was changed since, or its delivery was pruned"
        return "matches", f"the type matches {pattern}" + ", and the filter is met" * (endpoint.filter is not None)
