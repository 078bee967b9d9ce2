"""The entry point. Installs the SIGINT handler before it imports the rest of the program."""

import gc
import os
import signal
import sys
from types import FrameType

lazy from hookctl.cli import app


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # keep SIG_IGN in a background job
        signal.signal(signal.SIGINT, _handle_sigint)
    try:
        app.main()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # skip the garbage collection at exit, which takes 20% of a short command's time


def _handle_sigint(signal_number: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt if `frame` is inside `main` and outside any import; otherwise exit with code 130.

    During an import, KeyboardInterrupt may be printed and ignored, or wrapped in another error. After `main`
    returns, nothing would catch it.
    """
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        if frame.f_code is main.__code__:
            raise KeyboardInterrupt
        frame = frame.f_back
    os._exit(130)
