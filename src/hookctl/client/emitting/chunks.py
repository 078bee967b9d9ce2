"""Spool a file's validated events in chunks, so that importing it uses constant memory."""

from collections.abc import Callable, Iterable, Iterator

import msgspec

from hookctl.core.events.event import ValidatedEvent
from hookctl.store.queue.spool import Spool

_MAX_CHUNK_BYTES = 4 * 1024 * 1024


class EventChunkSpool(Spool[list[ValidatedEvent]]):
    def __init__(self, max_chunk_events: int) -> None:
        super().__init__(msgspec.msgpack.encode, msgspec.msgpack.Decoder(list[ValidatedEvent]).decode)
        self._max_chunk_events = max_chunk_events
        self.accounts: set[str] = set()
        self.event_count = 0

    def write_events(self, events: Iterable[ValidatedEvent], on_chunk: Callable[[int], None]) -> None:
        """Spool `events`, and call `on_chunk` with `event_count` after each full chunk."""
        self.write_chunks(self._split_into_chunks(events, on_chunk))

    def _split_into_chunks(
        self, events: Iterable[ValidatedEvent], on_chunk: Callable[[int], None]
    ) -> Iterator[list[ValidatedEvent]]:
        chunk: list[ValidatedEvent] = []
        chunk_bytes = 0
        for event in events:
            chunk.append(event)
            self.accounts.add(event.account)
            chunk_bytes += len(event.data)
            if len(chunk) >= self._max_chunk_events or chunk_bytes >= _MAX_CHUNK_BYTES:
                yield chunk
                self.event_count += len(chunk)
                on_chunk(self.event_count)
                chunk = []
                chunk_bytes = 0
        yield chunk
        self.event_count += len(chunk)
