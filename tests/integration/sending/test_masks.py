"""Credential masking in output, and masks in input, which keep the stored value."""

import pytest

from support.sending import deliver_event, get_error_output

pytestmark = pytest.mark.sqlite_only


def test_no_command_prints_a_stored_credential(cli, receiver):
    url = f"http://me:hunter2@127.0.0.1:{receiver.port}/hooks/hunter2Xq9Zk3Jv7?token=hunter2&hunter2"
    created = cli.run_json("endpoints", "create", url, "--name", "billing", "--header", "X-Key: hunter2")
    secret = created.pop("secret")
    receiver.set_responses(410)
    event = cli.run_json("emit", "invoice.paid")
    invalid_urls = url.replace("http", "ftp"), url.replace("2@", "2#@"), url + " x"
    commands = [
        (["deliver"], 0),
        (["endpoints", "show", "billing"], 0),
        *((["endpoints", verb, "billing"], 1) for verb in ("test", "verify")),  # the receiver responds with 410
        *((["endpoints", verb, "billing"], 0) for verb in ("disable", "enable", "expire-secrets")),
        *(([noun, "list"], 0) for noun in ("endpoints", "events", "deliveries")),
        (["endpoints", "update", "billing", "--timeout", "5s"], 0),
        (["events", "show", event["id"]], 0),
        (["deliveries", "show", event["deliveries"][0]], 0),
        *((["endpoints", "create", invalid_url], 1) for invalid_url in invalid_urls),
        (["endpoints", "create", url, "--header", "X-Key hunter2"], 2),
        (["endpoints", "create", url, "--header", "Bearer hunter2: x"], 1),
        (["endpoints", "rotate-secret", "billing"], 0),
    ]

    output = "".join(
        cli(*command, *options, code=code).output for command, code in commands for options in ([], ["--json"])
    )

    assert "Usage:" not in output  # an unknown command or option also exits with 2
    assert created["url"] == f"http://me:***@127.0.0.1:{receiver.port}/hooks/***?token=***&***"
    assert created["url"] in output and "hunter2" not in output + str(created) and secret[6:] not in output


def test_mask_in_update_keeps_stored_value(cli, hooks, receiver):
    origin = f"127.0.0.1:{receiver.port}"
    hooks.endpoints.create(f"http://me:pw@{origin}/old?a=1&b=2", name="billing", headers={"X-Key": "3"})

    cli("endpoints", "update", "billing", "--url", f"http://me:***@{origin}/new?b=***&a=9", "-H", "x-key: ***")

    deliver_event(hooks)
    [request] = receiver.requests
    assert (request.path, request.headers["x-key"]) == ("/new?b=2&a=9", "3")
    assert request.headers["authorization"] == "Basic bWU6cHc="


@pytest.mark.parametrize(
    "arguments", [["http://me:***@localhost/"], ["http://localhost/?a=***"], ["http://localhost/", "-H", "X-Key: ***"]]
)
def test_mask_without_stored_value_is_rejected(cli, arguments):
    assert "hint:" in get_error_output(cli("endpoints", "create", *arguments, code=1))
