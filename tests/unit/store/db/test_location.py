"""Parsing of database URLs and file names."""

import pytest

from hookctl.store.db import location


@pytest.mark.parametrize(
    ("url", "expected_query"),
    [
        ("postgresql+asyncpg://h/d?ssl=verify-ca", "sslmode=verify-ca"),
        ("postgres://h/d?ssl=true", "sslmode=require"),
        ("jdbc:postgresql://h/d?ssl=true", "sslmode=verify-full"),
        ("postgres://h/d?sslmode=verify-full&ssl=true", "sslmode=verify-full"),
    ],
)
def test_url_normalisation_never_weakens_tls_mode(url, expected_query):
    assert location.resolve_location(url) == f"postgresql://h/d?{expected_query}"


def test_get_schema_returns_schema_parameter():
    assert location.get_schema("postgresql://me:a?schema=b@h/d?pool=1&schema=my%20app") == "my app"
    assert location.get_schema("postgresql://h/d") is location.get_schema("app.db") is None


@pytest.mark.parametrize("name", ["a=b.db", "data/host=a/hooks.db", "me@work.db"])
def test_file_name_with_url_characters_resolves_to_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert location.resolve_location(name) == str(tmp_path / name)
