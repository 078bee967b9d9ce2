"""Output for long-running commands: a progress bar, and a rate-limited log."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

lazy from rich.progress import BarColumn, Progress, TaskID, TimeRemainingColumn

from hookctl.cli.display import formatters, output
from hookctl.core.formatting import format_count

_PROGRESS_DELAY_SECONDS = 0.3

_MAX_LINES_PER_SECOND = 20


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield a progress callback. The bar appears after `_PROGRESS_DELAY_SECONDS`, if stderr is a terminal."""
    visible_at = time.monotonic() + _PROGRESS_DELAY_SECONDS
    bar = None
    task_ids: dict[str, TaskID] = {}

    def update_progress(stage: str, completed: int, total: int | None) -> None:
        nonlocal bar
        if time.monotonic() < visible_at or not sys.stderr.isatty():
            return
        bar = bar or stack.enter_context(_create_progress_bar())
        if stage not in task_ids:
            for task_id in task_ids.values():
                bar.update(task_id, visible=False)
            task_ids[stage] = bar.add_task(stage, total=total, completed=completed, count="")
        bar.update(
            task_ids[stage],
            completed=completed,
            total=total,
            count=f"{completed:,}" + (f" of {total:,}" if total else ""),
        )

    with ExitStack() as stack:
        yield update_progress


def _create_progress_bar() -> Progress:
    columns = ("{task.description}", BarColumn(30), "{task.fields[count]}", TimeRemainingColumn())
    return Progress(*columns, console=output.create_console(stderr=True), transient=True, redirect_stdout=False)


class ThrottledLog:
    """Prints one line per item, or one summary per second above `_MAX_LINES_PER_SECOND`."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._lock = threading.Lock()
        self._window_start = 0.0
        self._window_count = 0
        self._is_throttled = False
        self._suppressed_counts: Counter[str] = Counter()
        self._timer: threading.Timer | None = None

    def add_item(self, kind: str, print_item: Callable[[], None]) -> None:
        with self._lock:
            if (window_age := time.monotonic() - self._window_start) >= 1:
                self._is_throttled = self._window_count > _MAX_LINES_PER_SECOND and window_age < 2
                self._window_start = time.monotonic()
                self._window_count = 0
            self._window_count += 1
            if self._window_count <= _MAX_LINES_PER_SECOND and not self._is_throttled:
                print_item()
                return
            if not self._suppressed_counts:
                self._timer = threading.Timer(1, self._print_summary)
                self._timer.start()
            self._suppressed_counts[kind] += 1

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._print_summary()

    def _print_summary(self) -> None:
        with self._lock, suppress(OSError):
            suppressed_counts = self._suppressed_counts
            self._suppressed_counts = Counter()
            if suppressed_counts:
                kinds = ", ".join(f"{count:,} {kind}" for kind, count in suppressed_counts.most_common())
                output.print_line(
                    formatters.format_clock_time(time.time()),
                    f"  {format_count(suppressed_counts.total(), self._noun)}: {kinds}",
                )
