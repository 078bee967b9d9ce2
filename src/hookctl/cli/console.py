"""Runs the web console from a terminal, for `ui` and `demo --ui`."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated
lazy import html
lazy import tempfile
lazy import webbrowser
lazy from pathlib import Path

from hookctl.cli.context import CommandContext
from hookctl.cli.display import output
from hookctl.cli.options import declare_flag
lazy from hookctl.client.hookctl import Hookctl
lazy from hookctl.core.times import as_datetime
lazy from hookctl.web.console import run_console

CONSOLE_PORT = 8071
NoOpen = Annotated[bool, declare_flag("--no-open", "Print the sign-in link without opening a browser.")]


def serve_console(
    context: CommandContext,
    hooks: Hookctl,
    port: int,
    stop: threading.Event,
    *,
    no_open: bool,
    create_portal_link: Callable[[], str] | None = None,
) -> None:
    """Serve the console on `port` until `stop` is set, and print a sign-in link.

    `create_portal_link` returns a customer portal link to print as well.
    """

    def print_links(create_console_link: Callable[[], str]) -> None:
        links = {"url": create_console_link()} | ({"portal_url": create_portal_link()} if create_portal_link else {})
        if context.json:
            output.print_json_lines([{"event": "ui.ready", "at": as_datetime(time.time()), **links}], stderr=False)
            return
        for title, link in zip(
            ("Sign in to the console:", "Or see what a customer sees:"), links.values(), strict=False
        ):
            output.print_message(title)
            print(link, flush=True)

    def on_ready(create_console_link: Callable[[], str]) -> None:
        if not no_open:  # use a separate single-use link, so that the printed one stays valid
            stack.enter_context(_open_in_browser(create_console_link()))
        print_links(create_console_link)
        if sys.stdin.isatty():
            output.print_message("A link works once. Press Enter for a fresh one, or Ctrl-C to stop.")
            threading.Thread(
                target=_call_on_enter, args=[lambda: print_links(create_console_link)], daemon=True
            ).start()

    with ExitStack() as stack:
        run_console(hooks, port, on_ready=on_ready, stop=stop)


def _call_on_enter(callback: Callable[[], None]) -> None:
    if sys.platform != "win32":  # in a background job, make the read fail instead of suspending the process
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    while True:
        try:
            if not os.read(sys.stdin.fileno(), 1024):  # bypass sys.stdin, whose lock would still be held at exit
                return
        except OSError:
            time.sleep(1)
        else:
            callback()


@contextmanager
def _open_in_browser(url: str) -> Iterator[None]:
    """Open `url` in a browser, through a private redirect file that is deleted on exit.

    The URL is a secret, and a process's arguments are visible to other users and to system logs.
    """
    with tempfile.TemporaryDirectory(prefix="hookctl-") as directory:
        page = Path(directory, "sign-in.html")
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">', "utf-8")
        if _has_desktop():  # without one, a text browser would take over the terminal
            threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()  # may block
        yield


def _has_desktop() -> bool:
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
