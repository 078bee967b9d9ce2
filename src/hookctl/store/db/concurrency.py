"""The identity of the running thread, greenlet and asyncio task, and whether blocking calls yield to greenlets.

Everything is looked up at call time, because gevent may patch the standard library after this module is imported.
"""

import sys
import threading
import time
from typing import NamedTuple


class Owner(NamedTuple):
    thread_id: int  # The kernel's id, which gevent does not patch and a forked child does not inherit.
    greenlet: object  # None in a thread's main greenlet.
    task: object  # None outside an asyncio task.

    def includes_caller(self, caller: Owner) -> bool:
        """Return whether `caller` is this owner, or a task of an event loop that this owner runs with `asyncio.run`."""
        is_same_stack = self.thread_id == caller.thread_id and self.greenlet is caller.greenlet
        return is_same_stack and (self.task is None or self.task is caller.task)

    def is_blocked_by(self, caller: Owner) -> bool:
        """Return whether this owner is unable to run while `caller` waits in a blocking call."""
        return self.thread_id == caller.thread_id and (self.greenlet is caller.greenlet or not is_sleep_patched())


def get_current_owner() -> Owner:
    # A library that has not been imported has no greenlet or task, and importing it would slow start-up.
    get_greenlet = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    greenlet = get_greenlet() if get_greenlet else None
    asyncio = sys.modules.get("asyncio")
    task = (
        asyncio.current_task() if asyncio and hasattr(asyncio, "current_task") and asyncio._get_running_loop() else None
    )
    return Owner(threading.get_native_id(), None if greenlet is None or greenlet.parent is None else greenlet, task)


def is_sleep_patched() -> bool:
    """Return whether `time.sleep` switches to other greenlets, as under gevent or eventlet."""
    return time.sleep.__module__ != "time"


def is_threading_patched() -> bool:
    """Return whether new threads are greenlets, and new locks switch to other greenlets."""
    return threading.get_ident.__module__ != "_thread"
