"""The context of one command invocation: its client, output format, prompts and signal handling."""

import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

from hookctl.cli.display import output
from hookctl.cli.display.output import Column, Field, print_message
from hookctl.core.errors import HookctlError, UsageError
lazy from hookctl.client.hookctl import Hookctl
lazy from hookctl.core.roles import Actor


class CommandContext:
    def __init__(self, db: str | None, *, json: bool) -> None:
        self.db = db
        self.json = json

    @cached_property
    def hooks(self) -> Hookctl:
        return self._open_client()

    def open_for_server(self) -> Hookctl:
        """Open a client with a 30 s lock timeout: HTTP clients time out by then, and shutdown must not wait longer."""
        return self._open_client(lock_timeout="30s")

    def _open_client(self, **options: Any) -> Hookctl:
        return Hookctl(self.db, announce=print_message, **options).within(Actor(trust_local=True))

    def close(self) -> None:
        if "hooks" in self.__dict__:
            self.hooks.close()

    def print_record(self, record: object, fields: Iterable[Field]) -> None:
        """Print `record` with --json, and otherwise `fields`."""
        if self.json:
            output.print_json(record)
        else:
            output.print_fields(fields)

    def print_result(self, record: object, message: str) -> None:
        """Print `record` with --json, and otherwise `message`."""
        if self.json:
            output.print_json(record)
        else:
            output.print_line(message)

    def print_table[T](self, records: Iterable[T], columns: Sequence[Column[T]]) -> int:
        """Print `records` as a table or a JSON array, and return their count."""
        return output.print_json_array(records) if self.json else output.print_table(records, columns)

    def print_list[T](
        self, noun: str, records: Iterator[T], columns: Sequence[Column[T]], limit: int = 0, order_label: str = "newest"
    ) -> None:
        """Print up to `limit` of `records` (0 for all). An extra record shows that the list is truncated."""
        if not self.print_table(islice(records, limit or None), columns) and not self.json:
            print_message(f"No {noun}.")
        if limit and next(records, None) is not None:
            print_message(f"Showing the {order_label} {limit}; there are more. Use --limit 0 for all.")

    def require_confirmation(self, question: str, *, yes: bool) -> None:
        """Ask `question` unless `yes` is set. Raise `HookctlError` if it is declined or stdin is not a terminal."""
        if yes:
            return
        if not sys.stdin.isatty():
            raise UsageError("confirmation is required, but stdin is not a terminal", "add --yes")
        # Avoid typer.confirm, which turns Ctrl-C into exit code 1 and writes part of its prompt to stdout.
        print(f"{output.escape_control_characters(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise HookctlError("it was not confirmed, so nothing was changed")

    @contextmanager
    def trap_stop_signals(self) -> Iterator[threading.Event]:
        """Yield an event that SIGINT or SIGTERM sets. A second signal exits the process immediately."""
        stop = threading.Event()
        received_signals = []

        def handle_signal(signal_number: int, frame: object) -> None:
            received_signals.append(signal_number)
            if len(received_signals) > 1:
                if sys.stderr.isatty():
                    os.write(2, b"\x1b[?25h\n")  # a progress bar may have hidden the cursor
                os._exit(130)
            stop.set()

        if threading.current_thread() is not threading.main_thread():
            yield stop
            return
        previous_handlers = {
            signal_number: signal.signal(signal_number, handle_signal)
            for signal_number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield stop
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
