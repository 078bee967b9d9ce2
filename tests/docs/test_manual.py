"""Run the manual's examples, and check its links and generated files."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.manual import ROOT, find_code_blocks, parse_commands
from support.network import find_free_port

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "scripts/generate.py"))


def test_reference_and_completions_are_up_to_date(generator):
    assert [
        file.name for file, content in generator["generate_files"]().items() if file.read_text("utf-8") != content
    ] == []


def test_every_help_text_has_an_example(generator, cli):
    for path in generator["command_paths"]():
        assert "hookctl " in cli(*path, "--help").stdout.partition("Example")[2], path


def test_every_link_between_pages_resolves():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            text = (page.parent / target if target else page).read_text(
                "utf-8", "replace"
            )  # the target may be an image
            headings = [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
            ]
            assert anchor in ["", *headings], (page.name, target, anchor)


def test_readme_quick_start_delivers_a_webhook(db, cli, spawn):
    port = find_free_port()
    create, listen, deliver, emit = parse_commands(find_code_blocks("README.md", "sh")[1].replace("8080", str(port)))
    cli(*create)
    listener = spawn(*listen, "--port", port)
    worker = spawn(*deliver)
    listener.wait_for_url()
    cli(*emit)

    listener.wait_for_output(r'accepted.*"total":4200')
    worker.wait_for_output("delivered")
    for process in (listener, worker):
        process.stop()


@pytest.mark.parametrize("page", ["README.md", "docs/producing.md"])
def test_python_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_code_blocks(page, "python")), {})
    assert cli.run_json("events", "list", "--account", "acme", "--type", "invoice.paid")


def test_yaml_example_applies(cli):
    [change] = cli.run_json(
        "apply", "-", input=find_code_blocks("docs/configuration.md", "yaml")[0], env={"ACME_TOKEN": "t"}
    )
    assert (change["action"], change["name"]) == ("create", "billing")


def test_systemd_accepts_the_unit(require_dependency, tmp_path):
    systemd_analyze = require_dependency(shutil.which("systemd-analyze"), "systemd-analyze")
    unit = find_code_blocks("docs/operating.md", "ini")[0].replace("/opt/hookctl/bin", str(Path(sys.executable).parent))
    (path := tmp_path / "hookctl.service").write_text(unit)

    result = subprocess.run([systemd_analyze, "verify", path], capture_output=True, text=True)

    assert result.returncode == 0 and "hookctl.service" not in result.stdout + result.stderr


COMPLETION_SCRIPTS = {
    "bash": "source {}/hookctl.bash; COMP_WORDS=(hookctl endpoints show bi); COMP_CWORD=3; "
    '_hookctl_completion hookctl; echo "${{COMPREPLY[@]}}"',
    # The script runs outside the line editor, so it stubs `compdef` and `_arguments`.
    "zsh": 'compdef() {{ : }}; _arguments() {{ echo "$@" }}; source {}/_hookctl; '
    "words=(hookctl endpoints show bi); CURRENT=4; _hookctl_completion",
    "fish": "source {}/hookctl.fish; complete --do-complete 'hookctl endpoints show bi'",
}


@pytest.mark.parametrize("shell", COMPLETION_SCRIPTS)
def test_shell_completes_endpoint_names(require_dependency, cli, shell):
    for name in ("billing", "audit"):
        cli("endpoints", "create", "https://example.com", "--name", name)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = COMPLETION_SCRIPTS[shell].format(shlex.quote(str(ROOT / "completions")))

    result = subprocess.run(
        [require_dependency(shutil.which(shell), shell), "-c", script], env=env, capture_output=True, text=True
    )

    assert "billing" in result.stdout and "audit" not in result.stdout, result.stderr
