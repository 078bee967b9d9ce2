"""The tests in this directory run the commands of docs/runbook.md verbatim, on both databases."""

import pytest

from support.manual import find_code_blocks, parse_commands


@pytest.fixture
def run_runbook_block(db, cli, tmp_path, monkeypatch):
    """Return a function that runs code block `block_index` under `heading` in `tmp_path`, and returns the results."""
    monkeypatch.chdir(tmp_path)

    def run_block(heading, block_index=0):
        commands = parse_commands(find_code_blocks("docs/runbook.md", "sh", f"## {heading}")[block_index])
        assert commands
        return [cli(*command) for command in commands]

    return run_block
