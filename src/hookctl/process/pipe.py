"""The protocol between a supervisor and a child process.

The child reads one frame from stdin: its pickled `ChildMain`. That may contain secrets, which any user could read in
argv. It writes frames of events to stdout. One more byte on stdin requests a graceful shutdown. EOF without that byte
means that the parent was killed, and also starts a graceful shutdown. EOF after it means that the parent received a
second signal, and the child exits immediately.
"""

import threading
from collections.abc import Callable
from typing import IO

from hookctl.core.deliveries.log_events import WorkerEventHandler

FATAL_EVENT_NAME = "process.failed"

# A child's work. It reports its events to the handler, and returns when it is done or the event is set.
type ChildMain = Callable[[WorkerEventHandler, threading.Event], None]


def encode_frame(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def read_frame(pipe: IO[bytes]) -> bytes | None:
    """Return the next frame's data, or None if the writer has exited."""
    size = int.from_bytes(pipe.read(4))
    return data if size and len(data := pipe.read(size)) == size else None
