"""The offline commands `sign` and `verify`."""

import base64
import json

import pytest
from standardwebhooks import WebhookAsymmetric, WebhookAsymmetricSigner

import hookctl
from support.header_text import format_headers
from support.listener import (
    OTHER_SECRET,
    SCHEMES,
    SECRET,
    build_provider_headers,
    build_provider_request,
    provider_accepts,
    sign_headers,
)

URL = "https://app.test/hooks"


@pytest.fixture
def run_verify(cli, tmp_path):
    def invoke_verify(body, headers, *options, code=0):
        (tmp_path / "headers.txt").write_bytes(headers.encode())
        return cli("verify", "--headers", tmp_path / "headers.txt", *options, input=body, code=code)

    return invoke_verify


@pytest.mark.parametrize("text", ["one\ntwo", "one\r\ntwo\r\n", "\none\n \n\ntwo\n"])
@pytest.mark.parametrize("source", ["environment", "stdin", "argument"])
def test_verify_accepts_secret_on_any_line(cli, tmp_path, source, text):
    body_file = tmp_path / "body"
    body_file.write_bytes(b"{}")
    arguments = {"environment": [], "stdin": ["--secret", "-"], "argument": ["--secret", text]}[source]
    environment = {"HOOKCTL_SECRET": text} if source == "environment" else {}

    for secret, exit_code in (("one", 0), ("two", 0), ("three", 1), ("", 1)):
        signature = build_provider_headers("github", "id", "", b"{}", secret=secret)["x-hub-signature-256"]
        command = ["verify", body_file, "--scheme", "github", "-H", f"x-hub-signature-256: {signature}", *arguments]
        cli(*command, input=text, env=environment, code=exit_code)


def test_sign_writes_one_signature_per_secret_line(cli):
    environment = {"HOOKCTL_SECRET": f"{SECRET}\n{OTHER_SECRET}\n"}

    headers = cli.run_json("sign", "--id", "msg_1", "--timestamp", 1000, input="{}", env=environment)

    expected = [
        sign_headers(b"{}", secret=secret, id="msg_1", at=1000)["webhook-signature"]
        for secret in (SECRET, OTHER_SECRET)
    ]
    assert headers["webhook-signature"].split() == expected


@pytest.mark.parametrize("scheme", SCHEMES)
def test_sign_and_verify_match_provider_library_and_each_other(cli, run_verify, tmp_path, scheme):
    body, provider_headers = build_provider_request(scheme, "a", URL)
    (tmp_path / "body").write_bytes(body)
    options = ("--scheme", scheme, "--secret", SECRET, "--url", URL)

    assert provider_accepts(scheme, body, cli.run_json("sign", tmp_path / "body", *options), URL)
    assert run_verify(body, format_headers(provider_headers), *options).stdout == "Verified.\n"
    signed_headers = cli("sign", *options, input=body).stdout
    run_verify(body, signed_headers, *options)
    assert "no signature matches" in run_verify(body + b"x", signed_headers, *options, code=1).stderr
    assert not (tmp_path / "hooks.db").exists()


def test_sign_accepts_id_timestamp_and_multiple_secrets_and_signs_raw_bytes(cli):
    body = b"\xef\xbb\xbf\xff\r\n"
    first, second = (sign_headers(body, secret=secret, id="msg_a", at=1000) for secret in (SECRET, OTHER_SECRET))

    options = ("--id", "msg_a", "--timestamp", 1000, "--secret", SECRET, "--secret", OTHER_SECRET)
    headers = cli.run_json("sign", *options, input=body)

    assert headers == first | {"webhook-signature": f"{first['webhook-signature']} {second['webhook-signature']}"}


def test_sign_prints_url_for_twilio_json(cli):
    result = cli("sign", "--json", "--scheme", "twilio", "--secret", SECRET, "--url", URL, input="{}")

    assert provider_accepts("twilio", b"{}", json.loads(result.stdout), result.stderr.split()[-1])


def test_ed25519_requires_endpoint_id_and_private_key_for_signing(cli, run_verify):
    private_key = "whsk_" + base64.b64encode(bytes(32)).decode()
    public_key = WebhookAsymmetricSigner(private_key).public_key()

    headers = cli.run_json("sign", "--secret", private_key, "--endpoint-id", "ep_1", input="{}")

    assert WebhookAsymmetric("ep_1", [public_key]).verify("{}", headers) == {}
    run_verify("{}", format_headers(headers), "--secret", public_key, "--endpoint-id", "ep_1")
    assert "--endpoint-id" in run_verify("{}", format_headers(headers), "--secret", public_key, code=2).stderr
    assert "cannot sign" in cli("sign", "--secret", public_key, "--endpoint-id", "ep_1", input="{}", code=1).stderr


@pytest.mark.parametrize(
    "serialise_headers",
    [
        lambda headers: "\ufeff" + format_headers(headers, " \r\n\r\n"),
        lambda headers: (
            "POST /hooks HTTP/1.1\nVia: a\nVia: b\n" + format_headers({k.title(): v for k, v in headers.items()})
        ),
        lambda headers: format_headers({f"> {name}": value for name, value in headers.items()}),
        lambda headers: json.dumps(headers, indent=2),
        lambda headers: "[12:00:01] POST /hooks\n" + format_headers(headers) * 2,
        lambda headers: json.dumps({"method": "POST", "headers": headers}),
        lambda headers: json.dumps({"request": {"headers": [{"name": k, "value": v} for k, v in headers.items()]}}),
    ],
    ids=["from Windows", "a captured request", "curl -v", "JSON", "a log", "a request as JSON", "a HAR entry"],
)
def test_verify_parses_header_file_formats(run_verify, serialise_headers):
    run_verify("{}", serialise_headers(sign_headers(b"{}", id="msg_é")), "--secret", SECRET)


@pytest.mark.parametrize(
    "convert_headers",
    [
        lambda headers: {name: [value] for name, value in headers.items()},
        lambda headers: headers | {"webhook-signature": ["v1,AAAA", headers["webhook-signature"], "v1,BBBB"]},
        lambda headers: [*headers.items(), ("Webhook-Signature", "v1,AAAA")],
        lambda headers: [{"name": name, "value": value} for name, value in headers.items()],
        lambda headers: [{"key": name, "value": value} for name, value in headers.items()],
        lambda headers: headers | {"webhook-id": 7, "webhook-timestamp": [int(headers["webhook-timestamp"])]},
        lambda headers: headers | {"Webhook-Id": None, "via": [], "te": [None]},
    ],
    ids=["lists", "several values", "pairs", "HAR", "Postman", "numbers", "null"],
)
def test_verify_accepts_json_header_structures(run_verify, convert_headers):
    headers = convert_headers(sign_headers(b"[1]", id="7"))

    run_verify("[1]", json.dumps(headers), "--secret", SECRET)
    assert hookctl.verify(b"[1]", headers, SECRET) == [1]


@pytest.mark.parametrize(
    ("file_content", "message"),
    [
        ('{\n"webhook-id": "a",\n}', "trailing comma in object"),
        ('[["webhook-id", "a"],]', "trailing comma in array"),
        ("{'webhook-id': 'a'}", "single quotes"),
        ('{"webhook-id": "a"', "truncated"),
        ('["webhook-id", "a"]', "not a name with a value"),
        ('// saved\n{\n"webhook-id": "a"}', "not valid JSON"),
        ('```json\n{\n"webhook-id": "a"}\n```', "not valid JSON"),
        ("{}", "no headers"),
    ],
)
def test_verify_names_syntax_error_in_header_file(run_verify, file_content, message):
    error = " ".join(run_verify("{}", file_content, "--secret", SECRET, code=1).stderr.split())

    assert message in error and "headers.txt" in error


def test_header_option_overrides_header_file(run_verify):
    file_content = format_headers(sign_headers(b"{}", id="msg_a") | {"webhook-id": "wrong"})

    run_verify("{}", file_content, "--secret", SECRET, "--header", "Webhook-Id: msg_a")


def test_verify_json_includes_reason(run_verify):
    expired_headers = format_headers(sign_headers(b"{}", at=1_700_000_000))

    rejected_result = json.loads(run_verify("{}", expired_headers, "--secret", SECRET, "--json", code=1).stdout)
    verified_result = json.loads(
        run_verify("{}", expired_headers, "--secret", SECRET, "--json", "--tolerance", "36500d").stdout
    )

    assert rejected_result["verified"] is False and "the tolerance is 5m" in rejected_result["reason"]
    assert verified_result == {"verified": True, "reason": None}


def test_sign_reads_secret_from_stdin_or_environment(cli, tmp_path):
    (tmp_path / "body").write_text("{}")

    for headers in (
        cli.run_json("sign", tmp_path / "body", "--secret", "-", input=SECRET + "\n"),
        cli.run_json("sign", tmp_path / "body", env={"HOOKCTL_SECRET": SECRET}),
    ):
        assert provider_accepts("standard", b"{}", headers, "")


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["sign"], 2, "a secret is needed"),
        (["verify"], 2, "a secret is needed"),
        (["verify", "--secret", ""], 1, "the secret is empty"),
        (["sign", "--secret", "whsec_????"], 1, "base64"),
        (["sign", "--secret", "-"], 2, "stdin"),
        (["verify", "--secret", SECRET, "--headers", "-"], 2, "stdin"),
        (["verify", "--secret", SECRET], 1, "webhook-signature header is missing"),
        (["verify", "--secret", SECRET, "no-such-file"], 1, "cannot read no-such-file"),
        (["sign", "--secret", SECRET, "--id", "a\nb"], 1, "id"),
        (["sign", "--secret", SECRET, "--scheme", "twilio"], 2, "URL"),
    ],
)
def test_invalid_arguments_are_reported_on_stderr(cli, args, code, message):
    result = cli(*args, input="{}", code=code)

    assert message in result.stderr and result.stdout == ""
