"""The event loop that the sender and the servers run on."""

import asyncio
import gc
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from hookctl.core.errors import UsageError

_tasks: set[asyncio.Task[None]] = set()

if sys.platform == "win32":
    _create_loop = asyncio.SelectorEventLoop  # the default Windows loop cannot poll libcurl's sockets
else:
    from uvloop import new_event_loop as _create_loop


def run[T](main: Coroutine[Any, Any, T]) -> T:
    """Run `main` on a new event loop and return its result. Raises UsageError if a loop is already running."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        main.close()
        raise UsageError("this call runs its own event loop", "from async code, call it with asyncio.to_thread")
    with asyncio.Runner(loop_factory=_create_loop) as runner:
        return runner.run(main)


@contextmanager
def tune_garbage_collector() -> Iterator[None]:
    """Collect less often, for a dedicated process: requests create many short-lived objects and almost no cycles."""
    old_thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 20, 100)
    try:
        yield
    finally:
        gc.set_threshold(*old_thresholds)


def spawn_task(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run `coroutine` in the background, holding a strong reference because the loop holds only a weak one."""
    _tasks.add(task := asyncio.ensure_future(coroutine))
    task.add_done_callback(_finalize_task)


def _finalize_task(task: asyncio.Task[None]) -> None:
    _tasks.remove(task)
    if not task.cancelled():
        task.result()  # re-raise, so that the loop's exception handler gets the error
