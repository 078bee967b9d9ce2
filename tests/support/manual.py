"""Reading the manual's examples."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


def find_code_blocks(page, language, under=""):
    text = (ROOT / page).read_text("utf-8").partition(under)[2] if under else (ROOT / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def parse_commands(block):
    return [shlex.split(line, comments=True)[1:] for line in block.splitlines() if line.startswith("hookctl ")]
