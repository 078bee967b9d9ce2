"""Errors in YAML and JSON files name the character or the setting that caused them."""

import pytest

pytestmark = pytest.mark.sqlite_only

DOCUMENT = """\
endpoints:
  - name: billing
    url: https://example.com/hooks
    filter:
      data:
        total: 5
"""


@pytest.mark.parametrize(
    ("original", "replacement", "line_number"),
    [
        ("endpoints:", "endpoints:\xa0", 1),
        ("name: ", "name:\xa0", 2),
        ("- name", "-\xa0name", 2),
        ("url: ", "url:\xa0", 3),
        ("url: ", "url\xa0: ", 3),
        ("url: ", "url: \xa0", 3),
        ("    url", "\xa0\xa0\xa0\xa0url", 3),
        ("filter:", "filter:\xa0", 4),
        ("total: ", "total:\xa0", 6),
        ("total: ", "total\xa0: ", 6),
        ("total: 5", "{total:\xa05, count: 1}", 6),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_break_space_in_yaml_syntax_is_named(cli, original, replacement, line_number, encoding):
    stderr = cli("apply", "-", input=DOCUMENT.replace(original, replacement).encode(encoding), code=1).stderr
    assert "U+00A0 NO-BREAK SPACE" in stderr and f"line {line_number}:" in stderr


def test_other_invisible_characters_are_named(cli):
    stderr = cli("apply", "-", input=DOCUMENT.replace("total:", "total\u200b:").encode(), code=1).stderr
    assert "U+200B ZERO WIDTH SPACE" in stderr


@pytest.mark.parametrize("value", ["Prix:\xa05\xa0€", '"\xa0Prix:\xa05"', "|-\n          Prix:\xa05"])
def test_no_break_space_in_yaml_text_is_preserved(cli, hooks, value):
    cli("apply", "-", input=DOCUMENT.replace("total: 5", f"total: {value}").encode())
    assert "Prix:\xa05" in hooks.endpoints.show("billing").filter


@pytest.mark.parametrize(
    ("arguments", "setting_name"),
    [
        (["endpoints", "create", "https://example.com", "--filter"], "filter"),
        (["endpoints", "create", "https://example.com", "--body"], "body"),
        (["endpoints", "create", "https://example.com", "--oauth2"], "oauth2"),
        (["events", "list", "--filter"], "filter"),
    ],
)
def test_invalid_json_file_error_names_setting(cli, tmp_path, arguments, setting_name):
    (file := tmp_path / "input.json").write_text('{"data":\n {"total": 5,}}')
    stderr = cli(*arguments, f"@{file}", code=1).stderr
    assert f"the {setting_name} is not valid JSON" in stderr and "line 2" in stderr


def test_no_break_space_in_json_is_named(cli):
    assert "U+00A0 NO-BREAK SPACE" in cli("emit", "a", "--data", '{"total":\xa05}', code=1).stderr
