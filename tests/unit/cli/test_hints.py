"""Only the CLI's messages and hints name flags and commands."""

import ast
import re
from pathlib import Path

import pytest

import hookctl
from hookctl.cli.app import _MODULES
from hookctl.cli.hints import _HINTS, get_code_hint

SOURCE_DIRECTORY = Path(hookctl.__file__).parent
CLI_DIRECTORIES = {SOURCE_DIRECTORY / "cli", SOURCE_DIRECTORY / "django/management"}
CLI_SYNTAX_PATTERN = re.compile(rf"(^|[\s`])--[a-z]|hookctl ({'|'.join(_MODULES)})\b")
# The `--name: ` alternatives are CSS custom properties.
FALSE_POSITIVE_PATTERN = re.compile(r"not a hookctl backup|--(brand|on-brand|link): ")


def extract_string_literals(file):
    tree = ast.parse(file.read_text("utf-8"))
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def list_non_cli_files():
    return [file for file in SOURCE_DIRECTORY.rglob("*.py") if CLI_DIRECTORIES.isdisjoint(file.parents)]


def test_non_cli_messages_name_no_flag_or_command():
    violations = [
        (file.name, text)
        for file in list_non_cli_files()
        for text in extract_string_literals(file)
        if CLI_SYNTAX_PATTERN.search(FALSE_POSITIVE_PATTERN.sub("", text))
    ]
    assert violations == []


def test_every_hint_code_is_used_in_source():
    literals = {
        text
        for file in SOURCE_DIRECTORY.rglob("*.py")
        if file.name != "hints.py"
        for text in extract_string_literals(file)
    }
    # The first code is built at run time, and the second is for an attempt's stored error.
    assert _HINTS.keys() - literals == {"backup_in_postgres", "token_url_not_operators"}


@pytest.mark.parametrize(("scheme", "expected_argument"), [("stripe", "stripe"), ("custom", "FILE")])
def test_forward_waiting_hint_names_valid_scheme_argument(scheme, expected_argument):
    assert f"--scheme {expected_argument} " in get_code_hint("forward.waiting", {"scheme": scheme})
