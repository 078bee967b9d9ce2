"""Creating, naming, updating and testing endpoints."""

import pytest
from standardwebhooks import Webhook

from support.receiver import Response
from support.sending import deliver_event, get_error_output

URL = "http://127.0.0.1:9/hooks"  # never connected to


def test_create_applies_default_settings(db, cli):
    created = cli.run_json("endpoints", "create", URL)

    defaults = {
        "account": "default",
        "name": None,
        "url": URL,
        "events": ["*"],
        "status": "enabled",
        "disabled_reason": None,
        "old_secrets_expire_at": [],
        "timeout": 15,
        "disable_after": 43200,
        "concurrency": 32,
        "rate_limit": None,
        "allow_network": [],
        "retry_schedule": [5, 30, 300, 900, 2400, 3600, 7200, 21600],
    }
    assert created.items() >= defaults.items()
    del created["secret"]
    assert cli.run_json("endpoints", "list") == [created] == [cli.run_json("endpoints", "show", created["id"])]


def test_every_option_is_accepted_by_create_and_update(db, cli):
    options = [
        *("--events", "invoice.*, user.created", "--events", "ping", "--header", "X-Team: billing"),
        *("--timeout", "500ms", "--retry-schedule", "30s,1h30m", "--disable-after", "7d", "--concurrency", 2),
        *("--rate-limit", 0.5, "--allow-network", "10.1.2.3/16", "--allow-network", "private"),
    ]
    expected = {
        "events": ["invoice.*", "user.created", "ping"],
        "headers": {"X-Team": "***"},
        "timeout": 0.5,
        "retry_schedule": [30, 5400],
        "disable_after": 604800,
        "concurrency": 2,
        "rate_limit": 0.5,
        "allow_network": ["10.1.0.0/16", "private"],
    }
    endpoint_id = cli.run_json("endpoints", "create", URL)["id"]

    assert cli.run_json("endpoints", "create", URL, *options).items() >= expected.items()
    assert cli.run_json("endpoints", "update", endpoint_id, *options).items() >= expected.items()
    assert cli.run_json("endpoints", "update", endpoint_id, "--name", "x").items() >= (expected | {"name": "x"}).items()
    cleared = cli.run_json(
        "endpoints", "update", endpoint_id, "--name", "", "--rate-limit", 0, "--allow-network", "none"
    )
    assert (cleared["name"], cleared["rate_limit"], cleared["allow_network"]) == (None, None, [])


def test_account_and_secret_cannot_be_updated(cli):
    cli("endpoints", "create", URL, "--name", "billing")

    cli("endpoints", "update", "billing", "--account", "acme", code=2)
    cli("endpoints", "update", "billing", "--secret", "whsec_" + "A" * 32, code=2)
    assert "nothing to change" in get_error_output(cli("endpoints", "update", "billing", code=2))


@pytest.mark.sqlite_only
def test_header_updates_are_case_insensitive(cli, hooks, receiver):
    cli("endpoints", "create", receiver.url, "--name", "billing", "-H", "A: 1", "-H", "B: 2", "-H", "C: x:y")

    cli("endpoints", "update", "billing", "-H", "a: one", "-H", "User-Agent: ours", "--remove-header", "b")

    deliver_event(hooks)
    headers = receiver.requests[0].headers
    assert [headers.get_all(name) for name in ("a", "b", "c", "user-agent")] == [["one"], None, ["x:y"], ["ours"]]


def test_endpoint_name_is_accepted_as_reference(db, cli):
    first_id = cli.run_json("endpoints", "create", URL, "--name", "billing", "--account", "acme/eu")["id"]
    assert cli.run_json("endpoints", "show", "billing")["id"] == first_id
    second_id = cli.run_json("endpoints", "create", URL, "--name", "billing")["id"]
    cli("emit", "invoice.paid")

    assert "/billing" in get_error_output(cli("endpoints", "disable", "billing", code=1))
    assert cli.run_json("endpoints", "show", "acme/eu/billing")["id"] == first_id
    for filters in ["--endpoint", "default/billing"], ["--endpoint", "billing", "--account", "default"]:
        assert [delivery["endpoint"] for delivery in cli.run_json("deliveries", "list", *filters)] == [second_id]
    assert [endpoint["id"] for endpoint in cli.run_json("endpoints", "list", "--account", "acme/eu")] == [first_id]


def test_endpoint_name_is_unique_per_account_until_deletion(db, cli):
    cli("endpoints", "create", URL, "--name", "billing")
    cli("endpoints", "create", URL, "--name", "other")

    assert "already has" in get_error_output(cli("endpoints", "create", URL, "--name", "billing", code=1))
    assert "already has" in get_error_output(cli("endpoints", "update", "other", "--name", "billing", code=1))
    cli("endpoints", "delete", "billing", "--yes")
    cli("endpoints", "update", "other", "--name", "billing")


def test_delete_without_terminal_requires_yes_flag(cli):
    cli("endpoints", "create", URL, "--name", "billing")

    assert "--yes" in get_error_output(cli("endpoints", "delete", "billing", input="y\n", code=2))

    cli("endpoints", "show", "billing")


@pytest.mark.parametrize("host", ["web_1", "worker", "bücher.test", "Example.TEST.", "xn--bcher-kva.test"])
def test_unusual_hosts_are_accepted(cli, host):
    assert cli.run_json("endpoints", "create", f"http://{host}/hooks")["url"] == f"http://{host}/hooks"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["http://a..b/"], "host"),
        (["http:///hooks"], "host"),
        (["http://127.1/"], "host"),
        (["http://2130706433/"], "host"),
        (["http://localhost:99999/"], "port"),
        (["http://localhost:0/"], "port"),
        (["ftp://localhost/"], "http://"),
        (["localhost:8080/hooks"], "http://"),
        (["http://localhost/a b"], "space"),
        (["http://localhost/" + "🙂" * 8000], "limit"),
        ([URL, "--header", "X-Team: a\r\nX-Other: b"], "line break"),
        ([URL, "--header", "Webhook-Id: mine"], "set by hookctl"),
        ([URL, "--header", "Content-Length: 0"], "set by hookctl"),
        ([URL, "--header", "X Team: a"], "name"),
        ([URL, "--name", "a/b"], "slash"),
        ([URL, "--account", ""], "empty"),
        ([URL, "--events", ","], "no event"),
        ([URL, "--timeout", "0s"], "between"),
        ([URL, "--concurrency", "0"], "from 1"),
        ([URL, "--rate-limit", "nan"], "positive"),
        ([URL, "--allow-network", "lan"], "10.0.0.0/8"),
    ],
)
def test_create_rejects_invalid_settings_without_creating_store(cli, tmp_path, arguments, cause):
    assert cause in get_error_output(cli("endpoints", "create", *arguments, code=1))
    assert list(tmp_path.iterdir()) == []


def test_rejected_update_changes_nothing(db, cli):
    created = cli.run_json("endpoints", "create", URL)

    cli("endpoints", "update", created["id"], "--name", "billing", "--url", "ftp://localhost/", code=1)

    assert cli.run_json("endpoints", "show", created["id"]).items() <= created.items()


@pytest.mark.sqlite_only
def test_endpoint_test_sends_one_signed_request_even_when_disabled(cli, hooks, receiver):
    created = hooks.endpoints.create(receiver.url, events="invoice.*", headers={"X-Team": "billing"})
    hooks.endpoints.disable(created.id)

    result = cli.run_json("endpoints", "test", created.id)

    [request] = receiver.requests
    assert (result["id"], result["status_code"], request.headers["x-team"]) == (request.id, 200, "billing")
    assert Webhook(created.secret).verify(request.body, dict(request.headers))["type"] == "endpoint.test"


@pytest.mark.parametrize("status", [500, 410])
def test_failed_endpoint_test_is_reported_but_not_retried_or_recorded(db, cli, hooks, receiver, status):
    before = hooks.endpoints.show(hooks.endpoints.create(receiver.url).id)
    receiver.set_responses(Response(status, body=b"not today"))

    output = cli("endpoints", "test", before.id, code=1).stdout

    assert str(status) in output and "not today" in output
    assert hooks.deliver(drain=True).attempts == 0
    assert (hooks.endpoints.show(before.id), hooks.events.list(), hooks.deliveries.list()) == (before, [], [])
