"""Errors in scheme files."""

import re

import pytest

from hookctl import HookctlError, InvalidInput
from hookctl.client.files.scheme_file import load_scheme


def capture_error(function, *args, **options):
    with pytest.raises(HookctlError) as raised:
        function(*args, **options)
    return raised.value


def test_nested_locations_are_outermost_first(tmp_path):
    path = tmp_path / "scheme.yaml"
    path.write_text("content: '{body}'\ncontent: '{body}'\n")

    error = capture_error(load_scheme, path)

    assert error.location == (("name", str(path)), ("line", 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('headers: {A: "{signature}"}\n\ncontent: "{id}"', "line 3: the scheme's `content` has no {body}"),
        ('content: "{body}"\nheaders:\n  A: {signature}', "line 3: the scheme's `headers.A` must be text; put it in"),
        ('content: "{body}"\ncontent: "{body}"', "line 2: the key 'content' is repeated"),
        ('content: "{body}"\nheaders:\n  A:', "line 3: the scheme's `headers.A` is empty; give it a value"),
        ("", "must describe a scheme"),
    ],
)
def test_scheme_file_error_names_line(tmp_path, text, message):
    (tmp_path / "acme.yaml").write_text(text)

    with pytest.raises(InvalidInput, match=re.escape(message)):
        load_scheme(tmp_path / "acme.yaml")
