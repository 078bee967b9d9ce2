"""The events that a running worker reports to its caller."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from hookctl.core.deliveries.outcome import Attempt


class LogEvent(msgspec.Struct, array_like=True, tag_field="report"):
    """Any event other than an attempt. `name` is a stable identifier, and `message` is human-readable."""

    name: str
    message: str
    details: dict[str, Any] = {}


HEARTBEAT_EVENT = LogEvent("worker.alive", "")  # for liveness probes, not for logs

WorkerEvent = Attempt | LogEvent
WorkerEventHandler = Callable[[Sequence[WorkerEvent]], None]
