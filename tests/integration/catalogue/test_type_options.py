"""Errors in the JSON options of `types add`."""

import pytest


@pytest.mark.parametrize("name", ["schema", "example"])
def test_invalid_json_error_names_the_option(cli, tmp_path, name):
    inline_error = cli("types", "add", "a.b", f"--{name}", "{total: 1}", code=1).stderr
    assert f"the {name} is not valid JSON" in inline_error
    assert f"--{name} @FILE" in inline_error
    assert "data" not in inline_error

    path = tmp_path / "invalid.json"
    path.write_text("{total: 1}")
    assert f"the {name} is not valid JSON" in cli("types", "add", "a.b", f"--{name}", f"@{path}", code=1).stderr
