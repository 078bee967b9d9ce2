"""Export the README's picture: `hookctl demo`, as a terminal of 80 columns shows it."""

import io
import os
import pty
import re
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

terminal_output = bytearray()


def record_output(fd):
    terminal_output.extend(data := os.read(fd, 65536))
    return data


os.environ |= {"COLUMNS": "80", "TERM": "xterm-256color"}
if pty.spawn([sys.executable, "-m", "hookctl", "demo"], record_output):
    sys.exit("the demo failed")
console = Console(record=True, width=80, file=io.StringIO())
console.print(Text.from_ansi(terminal_output.decode().replace("\r\n", "\n").rstrip()))
svg = re.sub(r"\s*@font-face \{.*?\}", "", console.export_svg(title="hookctl demo"), flags=re.DOTALL)  # no remote fonts
(Path(__file__).parent.parent / "docs/images/demo.svg").write_text(svg, "utf-8")
