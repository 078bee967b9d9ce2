"""Database URLs in the formats of common frameworks are accepted, and their passwords are never printed."""

import sqlite3
from contextlib import closing

import pytest

from hookctl.store.db import location


@pytest.mark.postgres_only
def test_framework_postgres_url_formats_are_accepted(db, hooks, cli):
    event = hooks.emit("a.b")
    url_suffix = db.partition("://")[2]
    user, _, address = url_suffix.rpartition("@")
    server, _, database_name = address.partition("/")
    urls = [
        f"postgresql+psycopg://{url_suffix}",
        f"postgresql+asyncpg://{url_suffix}?ssl=prefer&prepared_statement_cache_size=0",
        f"postgis://{url_suffix}?pool=5&encoding=unicode",
        f"POSTGRES://{url_suffix}?options=-c%20search_path=app",
        f"jdbc:postgresql://{url_suffix}?ssl=false&currentSchema=app",
        f' "{db}?schema=public&connection_limit=5&pgbouncer=true"\n',
        f"postgresql://{user}@{server},{server}/{database_name}?target_session_attrs=read-write",
        f"postgresql+psycopg2://{user}@/{database_name}?host={server}&host={server}",
    ]
    for url in urls:
        assert [event_fields["id"] for event_fields in cli.run_json("events", "list", "--db", url)] == [event.id]
        assert location.resolve_location(location.resolve_location(url)) == location.resolve_location(url)


@pytest.mark.parametrize(
    "url_template",
    [
        "sqlite:///a.db",
        "sqlite+aiosqlite:///{}/a.db",
        "sqlite3:a.db",
        "file:./a.db?connection_limit=1",
        "file://{}/a.db",
    ],
)
def test_sqlite_url_resolves_to_file(cli, tmp_path, monkeypatch, url_template):
    monkeypatch.chdir(tmp_path)
    cli("emit", "a.b", "--db", url_template.format(tmp_path.as_posix()))
    with closing(sqlite3.connect("a.db")) as connection:
        assert connection.execute("SELECT count(*) FROM events").fetchone() == (1,)


@pytest.mark.parametrize(
    "url_template",
    [
        "host=SERVER password=hunter2",
        " password = 'a hunter2' dbname=app",
        "'sslpassword=hunter2'",
        "Host=SERVER;Username=me;Password=hunter2",
        "Data Source=SERVER;Pwd=hunter2",
        "pgsql:host=SERVER;password=hunter2",
        "mysql://me:hunter2@SERVER/app",
        "me:hunter2@tcp(SERVER)/app",
        "postgresql:/me:hunter2@SERVER/app",
        "jdbc:postgresql://SERVER/missing?user=me&password=hunter2",
        "'postgresql://me:hunter2@SERVER/missing' ",
        "postgresql://SERVER/missing?sslpassword=hunter2",
        "postgresql://SERVER/missing?Password=hunter2",
        "postgresql://SERVER/missing?pwd=hunter2",
        "postgresql://SERVER/missing?password=a&hunter2",
        "postgresql://SERVER/missing?password=a&hunter2=b",
        "postgresql://SERVER/missing;password=hunter2",
        "postgresql://SERVER/missing?sslmode=prefer?password=hunter2",
        "postgresql://SERVER?user=nobody&password=hunter2@hunter2",
        "postgresql://me:a/hunter2@SERVER/missing",
    ],
)
def test_unusable_url_is_rejected_without_printing_password(
    url_template, cli, postgres_server_url, tmp_path, monkeypatch
):
    url = url_template.replace("SERVER", postgres_server_url.rpartition("@")[2].partition("/")[0])
    (empty_directory := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty_directory)
    cli("emit", "a.b")

    results = [
        cli("emit", "a.b", "--db", url, code=1),
        cli("events", "list", env={"HOOKCTL_DB": url}, code=1),
        cli("migrate", "--to", url, code=1),
        cli("deliver", "--outbox", url, code=1),
    ]

    assert all("hunter2" not in result.output for result in results)
    assert not list(empty_directory.iterdir())


@pytest.mark.postgres_only
@pytest.mark.parametrize("query", ["sslmod=require", "password=x&sslmod=require"])
def test_misspelt_url_parameter_is_named(db, cli, query):
    stderr = cli("status", "--db", f"{db}?{query}", code=1).stderr
    assert "'sslmod'" in stderr and "sslmode?" in stderr
