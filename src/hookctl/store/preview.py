"""Filter preview: the search for stored events that a filter matches."""

from collections.abc import Callable, Iterator

from hookctl.core.errors import UsageError, parse_field
from hookctl.core.events.routing import parse_stored_event
from hookctl.core.filters import values
from hookctl.core.filters.conditions import EvaluationState
from hookctl.core.filters.filter import load_filter, parse_filter
from hookctl.core.records import Event, Preview
from hookctl.core.selection import Selection
from hookctl.store import events
from hookctl.store.db.database import Database

_STEPS_PER_EVENT = 200
_INITIAL_BATCH_SIZE = 30
_MAX_BATCH_SIZE = 250


class FilterPreview:
    def __init__(
        self, db: Database, selection: Selection, mask_envelope: Callable[[str, bytes], bytes], filter: object
    ) -> None:
        """Parse `filter`. `mask_envelope(account, envelope)` runs first, or a match could reveal a masked value."""
        self._db = db
        self._selection = selection
        self._mask_envelope = mask_envelope
        if filter == "":  # usually an unset shell variable
            raise UsageError("the filter is empty", "give it a value, or leave it out", field="filter")
        filter_text = parse_field("filter", parse_filter, filter)
        self._filter = load_filter(filter_text) if filter_text else None

    def fetch_page(self, cursor: str | None, limit: int) -> Preview:
        """Return the matches after `cursor`, up to `limit` (0 for no limit) or until `preview_max_steps` is reached."""
        matches: list[Event] = []
        step_count = 0
        for event, body in self._iterate_events(cursor):
            if step_count >= self._db.config.preview_max_steps or 0 < limit == len(matches):
                return Preview(matches, cursor)
            state = EvaluationState()
            cursor = event.id
            if self._filter is None or self._filter.matches_fields(
                values.parse_event_fields(parse_stored_event(body)), state
            ):
                matches.append(event)
            step_count += _STEPS_PER_EVENT + values.estimate_parse_steps(len(body)) + state.steps
        return Preview(matches, None)

    def _iterate_events(self, cursor: str | None) -> Iterator[tuple[Event, bytes]]:
        batch_size = _INITIAL_BATCH_SIZE  # start small, since a small page often fills before a full batch is read
        while batch := events.fetch_page(self._db, self._selection, cursor, batch_size):
            for event, body in events.iterate_with_bodies(self._db, batch):
                yield event, self._mask_envelope(event.account, body)
            cursor = batch[-1].id
            batch_size = min(2 * batch_size, _MAX_BATCH_SIZE)
