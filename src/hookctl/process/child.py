"""The entry point of a supervised child process. `pipe` describes its protocol."""

import os
import pickle
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import IO

import msgspec

from hookctl.core.deliveries.log_events import LogEvent, WorkerEvent
from hookctl.core.errors import HookctlError
from hookctl.process.pipe import FATAL_EVENT_NAME, ChildMain, encode_frame, read_frame


def main() -> None:
    stop = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group; the parent forwards it
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    # These are buffered even with PYTHONUNBUFFERED, so that each frame is read and written whole.
    stdin = os.fdopen(0, "rb", closefd=False)
    report = partial(_report_events, os.fdopen(1, "wb", closefd=False))
    if (frame := read_frame(stdin)) is None:
        return
    threading.Thread(target=_watch_parent_pipe, args=[stdin, stop], daemon=True).start()
    child_main: ChildMain = pickle.loads(frame)
    try:
        child_main(report, stop)
    except HookctlError as error:
        report([LogEvent(FATAL_EVENT_NAME, error.cause, {"hint": error.hint, "code": error.code})])
    # If only this process was signalled, work remains, and the nonzero status makes the supervisor replace it.
    os._exit(128 + signal.SIGTERM if stop.is_set() else 0)


def _watch_parent_pipe(stdin: IO[bytes], stop: threading.Event) -> None:
    stop_request = stdin.read(1)
    stop.set()
    if stop_request:
        stdin.read(1)
        os._exit(1)


def _report_events(stdout: IO[bytes], events: Sequence[WorkerEvent]) -> None:
    with suppress(OSError):  # if the parent has exited, the work in progress must still finish
        stdout.write(encode_frame(msgspec.msgpack.encode(events)))
        stdout.flush()


if __name__ == "__main__":
    main()
