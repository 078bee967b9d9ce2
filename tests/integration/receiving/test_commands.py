"""The options, output and exit codes of `hookctl listen` and `hookctl inbox`."""

import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from support.listener import OTHER_SECRET, SECRET, post_request, sign_headers
from support.network import find_free_port, wait_until

CONTROL_SEQUENCES = b"\x1b[2J \r [/bold] \xc2\x9b"
HIGH_PRECISION_JSON = '{"n":18446744073709551617,"d":0.12345678901234567890123,"p":19.90,"10":3,"2":"żółć 🙂"}'


@pytest.fixture
def spawn_listener(spawn):
    def spawn_and_wait(*args, **options):
        port = find_free_port()
        process = spawn("listen", "--port", port, *args, **options)
        process.wait_for_output("ready")
        process.send = lambda body=b"{}", **signing: post_request(port, body, sign_headers(body, **signing)).status
        return process

    return spawn_and_wait


def test_listen_json_flushes_one_line_per_request(spawn_listener):
    listener = spawn_listener(
        "--json", "--respond", "500, 200", "--count", 2, "--timeout", "9m", env={"HOOKCTL_SECRET": SECRET}
    )

    assert [listener.send(HIGH_PRECISION_JSON.encode(), id="msg_a") for _ in range(3)] == [500, 200, 200]
    assert listener.send(secret=OTHER_SECRET) == 401
    assert [line["verdict"] for line in listener.lines] == ["simulated", "accepted", "duplicate", "rejected"]
    listener.send(b"\xff\x00")

    _, accepted, _, rejected, binary = listener.wait_for_exit().lines
    assert accepted.pop("at").endswith("Z")
    assert accepted == {
        "verdict": "accepted",
        "webhook_id": "msg_a",
        "status_code": 200,
        "reason": None,
        "path": "/hooks",
        "body": HIGH_PRECISION_JSON,
        "body_base64": None,
    }
    assert "no signature matches" in rejected["reason"]
    assert base64.b64decode(binary["body_base64"]) == b"\xff\x00"
    assert SECRET[6:] not in listener.out + listener.err


def test_piped_output_has_one_complete_escaped_row_per_concurrent_request(spawn_listener, receiver):
    listener = spawn_listener("--secret", SECRET, "--forward", receiver.url, env={"LC_ALL": "C"})

    listener.send(CONTROL_SEQUENCES + b"\n\t" + HIGH_PRECISION_JSON.encode() + b"x" * 5000, id="msg_a")
    with ThreadPoolExecutor(10) as executor:
        assert set(executor.map(lambda _: listener.send(), range(60))) == {200}
    listener.wait_for_output("Forwarding msg_a: 200")
    listener.send_signal(signal.SIGINT)

    first_row, *other_rows = (line.split("\t") for line in listener.wait_for_exit().out.splitlines())
    body = r"\x1b[2J \r [/bold] \x9b\n\t" + HIGH_PRECISION_JSON + "x" * 5000
    assert (first_row[1:], len(other_rows)) == (["accepted", "msg_a", "200", "/hooks", "", body], 60)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_terminal_output_formats_json_and_escapes_control_sequences(spawn_listener, receiver):
    receiver.set_responses(400)
    master_fd, slave_fd = os.openpty()
    options = ("--secret", SECRET, "--count", 2, "--forward", receiver.url)
    listener = spawn_listener(*options, stdout=slave_fd, env={"NO_COLOR": "1", "TERM": "xterm"})
    os.close(slave_fd)

    listener.send(secret=OTHER_SECRET, id="[/bold]")
    listener.send(CONTROL_SEQUENCES)
    listener.send(HIGH_PRECISION_JSON.encode())

    output = b""
    with os.fdopen(master_fd, "rb", buffering=0) as reader, suppress(OSError):
        while chunk := reader.read(4096):
            output += chunk
    listener.wait_for_exit()
    assert rb"\x1b[2J \r [/bold] \x9b" in output and b"\x1b[2J" not in output and b"\x1b[3" not in output
    for text in (b"0.12345678901234567890123", b"19.90", b"the secret is wrong", b"hookctl inbox replay in_"):
        assert text in output


@pytest.mark.sqlite_only
def test_sender_and_listener_work_in_different_time_zones(hooks, spawn_listener, spawn):
    listener = spawn_listener("--count", 1, "--json", env={"TZ": "America/Denver"})
    suggested_url = listener.wait_for_output(r"endpoints create (\S+)\n")[1]
    hooks.endpoints.create(suggested_url)
    hooks.emit("invoice.paid", HIGH_PRECISION_JSON.encode())

    spawn("deliver", env={"TZ": "Asia/Kolkata"}).wait_for_exit()

    [line] = listener.wait_for_exit().lines
    assert line["verdict"] == "accepted" and line["body"].endswith(f'"data":{HIGH_PRECISION_JSON}}}')


def test_listen_responds_and_exits_0_when_stdout_is_closed(spawn_listener):
    reader, writer = os.pipe()
    listener = spawn_listener("--secret", SECRET, stdout=writer)
    os.close(writer)
    os.close(reader)

    assert listener.send() == 200
    listener.wait_for_exit()


def test_second_signal_exits_without_waiting_for_delayed_response(spawn_listener):
    listener = spawn_listener("--secret", SECRET, "--delay", "1h")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(listener.send)
        listener.wait_for_output("accepted")

        wait_until(lambda: listener.terminate() or listener.poll() is not None)

    listener.wait_for_exit(130)


@pytest.mark.parametrize(("count_options", "message"), [(["--count", 2], "0 of 2 accepted"), ([], "0 accepted")])
def test_listen_exits_1_on_timeout(cli, count_options, message):
    result = cli("listen", "--port", 0, "--timeout", "50ms", *count_options, code=1)

    assert f"--timeout expired with {message}" in result.stderr and result.stdout == ""


def test_listen_reports_port_in_use_without_creating_store(cli, receiver, tmp_path):
    result = cli("listen", "--port", receiver.port, code=1)

    assert f"port {receiver.port} is in use" in result.stderr and "--port" in result.stderr
    assert not (tmp_path / "hooks.db").exists()


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["--respond", "ok"], 2, "--respond"),
        (["--respond", "100"], 2, "--respond"),
        (["--respond", ""], 2, "--respond"),
        (["--delay", "2"], 2, "not a duration"),
        (["--timeout", "soon"], 2, "not a duration"),
        (["--scheme", "github"], 2, "a secret is needed"),
        (["--secret", ""], 1, "the secret is empty"),
        (["--forward", "localhost:3000"], 1, "http://"),
        (["--public-url", "app.test"], 1, "http://"),
        (["--host", "a..b"], 1, "cannot listen on a..b"),
    ],
)
def test_listen_rejects_invalid_option_before_binding(cli, tmp_path, args, code, message):
    assert message in cli("listen", "--port", 0, "--timeout", "30s", *args, code=code).stderr
    assert not (tmp_path / "hooks.db").exists()


def test_listen_rejects_empty_secret_in_environment(cli):
    assert "the secret is empty" in cli("listen", "--port", 0, env={"HOOKCTL_SECRET": ""}, code=1).stderr


def test_inbox_lists_filters_and_replays_requests(db, cli, listen, receiver):
    receiver.set_responses(lambda request: int(request.id))
    listener = listen(forward=receiver.url, retry_schedule="1h", count=3)
    for status in ("200", "500", "400"):
        listener.send(id=status)
    listener.run.result(45)

    def get_webhook_ids(*args):
        return [item["webhook_id"] for item in cli.run_json("inbox", *args)]

    assert get_webhook_ids("list") == ["400", "500", "200"]
    for status, expected in {"processed": "200", "pending": "500", "failed": "400"}.items():
        assert get_webhook_ids("list", "--status", status) == [expected]
    limited_result = cli("inbox", "list", "--limit", 2)
    assert len(limited_result.stdout.splitlines()) == 2 and "there are more" in limited_result.stderr

    assert "no request 'nope'" in cli("inbox", "replay", "200", "nope", code=1).stderr
    assert get_webhook_ids("replay", "--failed") == ["400"]
    assert get_webhook_ids("list", "--status", "pending") == ["400", "500"]
    assert cli.run_json("inbox", "show", "400")["last_error"] is None
    assert get_webhook_ids("replay", cli.run_json("inbox", "show", "200")["id"], "200") == ["200"]
    cli("inbox", "replay", code=2)
    cli("inbox", "replay", "200", "--failed", code=2)


def test_inbox_show_masks_credentials_and_escapes_control_sequences(db, cli, listen):
    body = CONTROL_SEQUENCES + b"\xff"
    headers = sign_headers(body, id="[/bold]") | {
        "authorization": "Bearer hush",
        "x-api-key": "hush",
        "user-agent": "\x9b2J",
    }
    listen().post(body, headers, "/hooks?token=hush")

    text = cli("inbox", "show", "[/bold]").stdout
    document = cli("inbox", "show", "[/bold]", "--json").stdout

    assert "hush" not in text + document
    assert r"\x1b[2J \r [/bold] \x9b\xff" in text and r"user-agent: \x9b2J" in text
    assert base64.b64decode(json.loads(document)["body_base64"]) == body


def test_inbox_commands_do_not_create_store(cli, tmp_path):
    assert cli.run_json("inbox", "list") == cli.run_json("inbox", "replay", "--failed") == []
    assert "There is no store at" in cli("inbox", "show", "msg_a", code=1).stderr
    assert not (tmp_path / "hooks.db").exists()
