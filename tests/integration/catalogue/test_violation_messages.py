"""Warnings for the keywords whose validator messages are not about a single value."""

import pytest

from hookctl import Hookctl


@pytest.mark.parametrize(
    ("keyword", "subschema"), [("not", {"anyOf": [{"type": "array"}, {"type": "null"}]}), ("contains", {"const": 2})]
)
def test_warning_names_the_keyword(tmp_path, keyword, subschema):
    with Hookctl(tmp_path / "hooks.db") as hooks:
        hooks.types.add("a.b", schema={"properties": {"tags": {keyword: subschema}}})
        assert hooks.emit("a.b", {"tags": [1]}).warnings == [
            f"the data does not fit the schema of 'a.b': data.tags breaks the rule {keyword}"
        ]
