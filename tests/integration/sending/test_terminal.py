"""Interactive CLI behaviour: SIGINT, shell completion, prompts and help."""

import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="signals and terminals")

URL = "http://127.0.0.1:9/hooks"  # never connected to
PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))["project"]
INSTALLED_PROGRAM = "from {} import {} as main; main()".format(*PROJECT["scripts"]["hookctl"].split(":"))
# Raises SIGINT in a finalizer, where Python prints and ignores exceptions, as parts of the import system do.
SIGINT_DURING_IMPORT = """
class Interrupter:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(lambda event, details: event == "import" and details[0] == {!r} and sys.meta_path.insert(0, Finder))
class Finder:
    def find_spec(*_):
        Interrupter()
"""


@pytest.mark.parametrize(
    "setup_code",
    [
        SIGINT_DURING_IMPORT.format("typer"),
        SIGINT_DURING_IMPORT.format("sqlite3"),
        "atexit.register(lambda: signal.raise_signal(signal.SIGINT))",
    ],
    ids=["starting", "loading-the-command", "exiting"],
)
def test_sigint_during_startup_or_exit_exits_130(spawn, setup_code):
    program = (sys.executable, "-c", f"import atexit, signal, sys\n{setup_code}\n{INSTALLED_PROGRAM}")

    spawn("events", "list", program=program).wait_for_exit(130)


@pytest.mark.parametrize(("user_input", "code"), [(b"y\n", 0), (b"\n", 1), (None, 130)])
def test_confirmation_prompt_handles_yes_default_and_sigint(cli, spawn, user_input, code):
    cli("endpoints", "create", URL, "--name", "billing")
    master_fd, slave_fd = os.openpty()
    process = spawn("endpoints", "delete", "billing", stdin=slave_fd)
    process.wait_for_output(r"\[y/N\]")

    os.write(master_fd, user_input) if user_input else process.send_signal(signal.SIGINT)

    process.wait_for_exit(code)
    os.close(master_fd)
    os.close(slave_fd)
    assert len(cli.run_json("endpoints", "list")) == (1 if code else 0)


def list_completions(spawn, command_line):
    env = {"_HOOKCTL_COMPLETE": "complete_fish", "_TYPER_COMPLETE_FISH_ACTION": "get-args", "COLUMNS": "40"}
    lines = spawn(env=env | {"_TYPER_COMPLETE_ARGS": f"hookctl {command_line}"}).wait_for_exit().out.splitlines()
    return [line.partition("\t")[0] for line in lines]


def test_completion_omits_names_with_shell_metacharacters(cli, spawn):
    for name in "billing", "café-2", "two words", "$HOME", "a;b", "back\\slash":
        cli("endpoints", "create", URL, "--name", name)

    assert list_completions(spawn, "endpoints show ") == ["billing", "café-2"]


def test_completion_does_not_list_wrapped_description_lines(spawn):
    assert list_completions(spawn, "emit --fi") == ["--file"]


@pytest.mark.parametrize("command", ["inbox replay", "sign"])
def test_help_shows_arguments_without_type_markup(cli, command):
    output = cli(*command.split(), "--help").stdout

    assert "[[" not in output and "str>" not in output and "[str]" not in output


def test_emit_succeeds_with_closed_standard_streams(cli, spawn):
    program = ("sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", sys.executable, "-m", "hookctl")

    spawn("emit", "a", program=program).wait_for_exit()

    assert len(cli.run_json("events", "list")) == 1


@pytest.mark.parametrize(
    ("command", "unused_modules"),
    [
        ("--help", {"msgspec", "hookctl.core.endpoints.settings", "hookctl.store"}),
        ("emit a", {"concurrent.futures", "hookctl.sender", "hookctl.store.maintenance"}),
        ("status", {"concurrent.futures", "hookctl.sender", "hookctl.store.maintenance"}),
    ],
)
def test_short_command_does_not_import_unused_modules(tmp_path, command, unused_modules):
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); " + INSTALLED_PROGRAM
    arguments = [sys.executable, "-c", program, "--db", tmp_path / "store.db", *command.split()]
    loaded_modules = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()

    assert "hookctl.cli.app" in loaded_modules and not unused_modules.intersection(loaded_modules)


def test_help_lists_common_commands_first(cli):
    first_section = cli("--help").stdout.partition("Everyday commands:\n")[2].partition("\n\n")[0]

    assert [line.split()[0] for line in first_section.splitlines()] == ["endpoints", "emit", "deliver", "listen"]
