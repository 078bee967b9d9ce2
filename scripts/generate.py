"""Generate the shell completions and the command reference from the CLI definition."""

import os
import subprocess
import sys
from pathlib import Path

import typer
from typer.testing import CliRunner

from hookctl.cli.app import app

ROOT = Path(__file__).parent.parent
COMPLETIONS = {"bash": "hookctl.bash", "zsh": "_hookctl", "fish": "hookctl.fish", "powershell": "hookctl.ps1"}
PREFACE = """# Command reference

Made from `--help` by `make generate`. [The command line](commands.md) has the shared rules.
"""


def generate_completion(shell):
    env = os.environ | {"_HOOKCTL_COMPLETE": f"source_{shell}"}
    script = subprocess.run([sys.executable, "-m", "hookctl"], env=env, capture_output=True, text=True, check=True)
    return script.stdout.strip() + "\n"  # zsh looks for #compdef on the very first line


def command_paths(command=None, path=()):
    command = command or typer.main.get_command(app)
    yield path
    for name, child in getattr(command, "commands", {}).items():
        yield from command_paths(child, (*path, name))


def generate_reference():
    sections = [PREFACE]
    for path in command_paths():
        text = CliRunner().invoke(app, [*path, "--help"], terminal_width=100, max_content_width=100).stdout
        sections.append(f"{'###' if len(path) > 1 else '##'} {' '.join(['hookctl', *path])}\n\n```\n{text}```\n")
    return "\n".join(sections)


def generate_files():
    completion_files = {ROOT / "completions" / name: generate_completion(shell) for shell, name in COMPLETIONS.items()}
    return completion_files | {ROOT / "docs/reference.md": generate_reference()}


if __name__ == "__main__":
    for file, content in generate_files().items():
        file.write_text(content, "utf-8")
