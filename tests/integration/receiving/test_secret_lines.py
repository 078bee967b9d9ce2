"""The command line reads one secret per line."""

import pytest

from support.listener import build_provider_headers, post_request


def test_listen_accepts_secret_on_any_line(spawn):
    listener = spawn("listen", "--scheme", "github", "--port", 0, env={"HOOKCTL_SECRET": "one\ntwo\n"})
    port = int(listener.wait_for_url().rpartition(":")[2])

    header_sets = [
        build_provider_headers("github", secret, "", b"{}", secret=secret) for secret in ("one", "two", "three")
    ]

    assert [post_request(port, b"{}", headers, host="localhost").status for headers in header_sets] == [200, 200, 401]


def test_listen_does_not_use_stored_secrets_when_every_line_is_blank(cli):
    result = cli("listen", "--port", 0, "--timeout", "1s", env={"HOOKCTL_SECRET": "\n\n"}, code=1)

    assert "the secret is empty" in result.stderr


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "command", ["endpoints create https://example.com --scheme github", "endpoints rotate-secret a"]
)
def test_single_secret_commands_reject_two_lines(hooks, cli, command):
    hooks.endpoints.create("https://example.com", name="a", scheme="github")

    result = cli(*command.split(), "--secret", "-", input="hunter1\nhunter2\n", code=1)

    assert "2 lines" in result.stderr and "hunter" not in result.stderr
    assert len(hooks.endpoints.list()) == 1
