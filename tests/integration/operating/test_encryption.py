"""Encryption of credentials at rest with HOOKCTL_KEY."""

from contextlib import closing
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from hookctl.core.inbox import HttpMessage, VerifiedRequest
from hookctl.store.db import schema
from hookctl.store.db.database import Database
from hookctl.store.inbox import accepting

CREDENTIALS = ("url-password", "query-value", "header-value")


@pytest.fixture
def key_envs(cli):
    return [{"HOOKCTL_KEY": cli("keys", "generate").stdout.strip()} for _ in range(2)]


def create_endpoint(cli, receiver, env=None):
    url = receiver.url.replace("//", "//me:url-password@") + "?k=query-value"
    return cli.run_json("endpoints", "create", url, "--name", "a", "--header", "X-A: header-value", env=env)["secret"]


def dump_store(db):
    """Return the raw content of the store: its files on SQLite, or all rows on PostgreSQL."""
    if Path(db).exists():
        return b"".join(path.read_bytes() for path in Path(db).parent.glob("hooks.db*")).decode("latin-1")
    with closing(Database(db)) as store, store.read() as connection:
        return repr([connection.fetch_all(f"SELECT * FROM {table}") for table in schema.list_tables()])


def test_credentials_are_encrypted_at_rest_and_used_for_delivery(db, cli, receiver, key_envs):
    secret = create_endpoint(cli, receiver, key_envs[0])
    cli("emit", "a.b")
    cli("deliver", env=key_envs[0])

    assert not any(text in dump_store(db) for text in (*CREDENTIALS, secret[6:]))
    [request] = receiver.requests
    assert (request.path, request.headers["x-a"]) == ("/hooks?k=query-value", "header-value")
    Webhook(secret).verify(request.body, dict(request.headers))


def test_missing_or_wrong_key_is_reported_without_consuming_attempt(db, cli, receiver, key_envs):
    create_endpoint(cli, receiver, key_envs[0])
    cli("emit", "a.b")

    assert "HOOKCTL_KEY is not set" in cli("deliver", code=1).stderr
    assert "is not the key" in cli("deliver", "--workers", 2, env=key_envs[1], code=1).stderr
    assert "does not hold a key" in cli("deliver", env={"HOOKCTL_KEY": "password"}, code=1).stderr
    assert "HOOKCTL_KEY is not set" in cli("endpoints", "create", receiver.url, code=1).stderr
    assert [(delivery["status"], delivery["attempt_count"]) for delivery in cli.run_json("deliveries", "list")] == [
        ("pending", 0)
    ]
    assert not receiver.requests
    assert cli.run_json("endpoints", "disable", "a")["status"] == "disabled"


def test_existing_store_is_encrypted_and_rekeyed(db, cli, receiver, key_envs):
    secret = create_endpoint(cli, receiver)
    with closing(Database(db)) as store:
        message = HttpMessage({"x-a": "header-value"}, b"{}", "http://x/?k=query-value")
        accepting.store_requests(store, 1, "standard", [VerifiedRequest("seen", "/", message, None)], forward=False)
    assert all(text in dump_store(db) for text in (*CREDENTIALS, secret[6:]))

    assert cli.run_json("keys", "encrypt", env=key_envs[0]) == {"endpoints": 1, "inbox": 1}
    assert not any(text in dump_store(db) for text in (*CREDENTIALS, secret[6:]))
    assert "HOOKCTL_OLD_KEY" in cli("keys", "encrypt", env=key_envs[1], code=1).stderr
    assert "OLD_KEY does not hold" in cli("keys", "encrypt", "--old-key", "cut-off", env=key_envs[1], code=1).stderr
    for _ in range(2):
        cli("keys", "encrypt", env=key_envs[1] | {"HOOKCTL_OLD_KEY": key_envs[0]["HOOKCTL_KEY"]})

    cli("endpoints", "test", "a", env=key_envs[0], code=1)
    cli("endpoints", "test", "a", env=key_envs[1])
    cli("inbox", "show", "seen", env=key_envs[1])
    Webhook(secret).verify(receiver.requests[0].body, dict(receiver.requests[0].headers))


@pytest.mark.postgres_only
def test_encrypt_removes_credentials_from_planner_statistics(db, hooks, cli, receiver, key_envs):
    for _ in range(2):
        hooks.endpoints.create(receiver.url, headers={"X-A": "header-value"})
    with closing(Database(db)) as store, store.read() as connection:
        statistics_query = "SELECT histogram_bounds::text FROM pg_stats WHERE attname = 'credentials'"
        connection.execute("ANALYZE hookctl.endpoints")
        assert b"header-value".hex() in connection.fetch_value(statistics_query)

        cli("keys", "encrypt", env=key_envs[0])

        assert b"header-value".hex() not in connection.fetch_value(statistics_query)


def test_key_is_rejected_until_plaintext_store_is_encrypted(db, cli, receiver, key_envs):
    create_endpoint(cli, receiver)

    for command in (["deliver"], ["endpoints", "create", receiver.url]):
        assert "hookctl keys encrypt" in cli(*command, env=key_envs[0], code=1).stderr
    cli("deliver")
    cli("keys", "encrypt", env=key_envs[0])
    cli("deliver", env=key_envs[0])


def test_path_token_is_absent_from_store_output_and_alerts(db, cli, receiver, key_envs):
    token = "k3JxQ9vTz81LmNpW4yHbC7dE"
    env = key_envs[0]
    receiver.set_responses(410)
    endpoint = cli.run_json("endpoints", "create", f"{receiver.url}/{token}", env=env)
    cli("emit", "a.b")
    commands = [["deliver"], ["status"], ["export"], ["endpoints", "list"], ["deliveries", "list"], ["events", "list"]]

    output = "".join(
        cli(*command, "--json", env=env).output
        for command in [*commands, ["endpoints", "delete", endpoint["id"], "-y"]]
    )

    assert receiver.requests[0].path.endswith(token) and "/hooks/***" in output
    assert token not in output + dump_store(db)
