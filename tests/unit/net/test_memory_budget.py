"""Reading request bodies under a memory budget."""

import asyncio

from hookctl.net.memory_budget import MemoryBudget, Reservation


def test_read_body_accepts_asgi_event_without_optional_keys():
    events = [{"type": "http.request", "body": b"a", "more_body": True}, {"type": "http.request"}]

    async def receive():
        return events.pop(0)

    assert asyncio.run(Reservation(MemoryBudget()).read_body({"headers": []}, receive)) == b"a"
