"""Runs the child processes of `--workers N`, replaces those that die, and leaves no orphans."""

import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import msgspec

from hookctl.core.deliveries.log_events import LogEvent, WorkerEvent, WorkerEventHandler
from hookctl.core.errors import StoreError
from hookctl.process.pipe import FATAL_EVENT_NAME, ChildMain, encode_frame, read_frame

_decode_events = msgspec.msgpack.Decoder(list[WorkerEvent]).decode


class ChildSpec(NamedTuple):
    main: ChildMain  # must be picklable
    inherited_descriptors: Sequence[int] = ()


class Supervisor:
    def __init__(
        self, child_name: str, stop: threading.Event, report: WorkerEventHandler, restart_delay_seconds: float
    ) -> None:
        """`child_name` is used in the log. `report` receives the children's events, one batch at a time."""
        self._child_name = child_name
        self._stop = stop
        self._report = report
        self._restart_delay_seconds = restart_delay_seconds
        self._shutdown = threading.Event()
        self._children: set[subprocess.Popen[bytes]] = set()
        self._children_lock = threading.Lock()
        self._report_lock = threading.Lock()

    def run_children(self, specs: Sequence[ChildSpec], on_shutdown: Callable[[], None] = lambda: None) -> None:
        """Run a process for each of `specs`, until all have finished or `stop` is set. Raise a child's fatal error.

        `on_shutdown` is called once no further child will be started, before waiting for those that are running.
        """
        with ThreadPoolExecutor(len(specs), "hookctl-child") as executor:
            futures = [executor.submit(self._supervise_child, spec) for spec in specs]
            try:
                while wait(futures, 0.05).not_done and not self._stop.is_set() and not self._shutdown.is_set():
                    pass
            finally:
                self._stop_children()
                on_shutdown()
        for future in futures:
            future.result()

    def _stop_children(self) -> None:
        with self._children_lock:
            self._shutdown.set()
            for child in self._children:
                with suppress(OSError):
                    child.stdin.write(b"\n")  # type: ignore[union-attr]

    def _supervise_child(self, spec: ChildSpec) -> None:
        if sys.platform != "win32":  # children inherit the mask, so SIGINT cannot kill one during start-up
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            while (status := self._run_child(spec)) and not self._shutdown.is_set() and not self._stop.is_set():
                message = f"A {self._child_name} ended with status {status}; starting another."
                self._report_events([LogEvent(f"{self._child_name}.replaced", message)])
                self._shutdown.wait(self._restart_delay_seconds)
        except BaseException:
            self._shutdown.set()
            raise

    def _run_child(self, spec: ChildSpec) -> int:
        with self._children_lock:
            if self._shutdown.is_set():
                return 0
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "hookctl.process.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=spec.inherited_descriptors,
            )
            assert child.stdin and child.stdout
            self._children.add(child)
            with suppress(OSError):
                child.stdin.write(encode_frame(pickle.dumps(spec.main)))
        try:
            with open(child.stdout.fileno(), "rb", closefd=False) as pipe:
                while frame := read_frame(pipe):
                    self._report_events(_decode_events(frame))
        except BaseException:
            self._shutdown.set()
            raise
        finally:
            child.stdout.close()
            child.wait()
            with self._children_lock:
                self._children.remove(child)
                child.stdin.close()
        return child.returncode

    def _report_events(self, events: list[WorkerEvent]) -> None:
        if isinstance(last_event := events[-1], LogEvent) and last_event.name == FATAL_EVENT_NAME:
            raise StoreError(last_event.message, last_event.details["hint"], code=last_event.details["code"])
        with self._report_lock:
            self._report(events)
