"""`apply` and `export`: endpoints declared in a YAML file."""

import io

import pytest
from standardwebhooks import Webhook

from hookctl import Forbidden, InvalidInput
from hookctl.core.formats.signatures import generate_secret
from hookctl.core.roles import APPLICATION, CUSTOMER, Actor

ENDPOINTS_YAML = """\
endpoints:
  - name: billing
    account: acme
    url: https://me:${PASSWORD}@example.com/hooks?key=abc123
    events: [invoice.*, payout.*]
    timeout: 30s
    retry_schedule: 1m,1h
    rate_limit: 2.5
    headers:
      X-Token: ${TOKEN}
  - name: audit
    url: https://example.com/audit
"""


@pytest.fixture
def apply_yaml(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "hunter2")
    monkeypatch.setenv("TOKEN", "tok-123")

    def write_and_apply(text, *options, code=0):
        (path := tmp_path / "endpoints.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("apply", path, *options, code=code)

    return write_and_apply


def test_apply_creates_endpoints_and_prints_secrets_only_once(hooks, apply_yaml):
    first_output = apply_yaml(ENDPOINTS_YAML).stdout
    second_output = apply_yaml(ENDPOINTS_YAML).stdout

    assert first_output.count("whsec_") == 2 and "2 created" in first_output
    assert second_output == "0 created, 0 updated, 0 deleted, 2 unchanged.\n"
    assert not any(credential in first_output for credential in ("hunter2", "tok-123", "abc123"))
    billing = hooks.endpoints.show("acme/billing")
    assert (billing.events, billing.retry_schedule, billing.rate_limit) == (("invoice.*", "payout.*"), (60, 3600), 2.5)


def test_diff_lists_changes_and_omitted_settings_reset_to_defaults(hooks, apply_yaml, monkeypatch):
    apply_yaml(ENDPOINTS_YAML)
    monkeypatch.setenv("TOKEN", "tok-456")
    changed_yaml = ENDPOINTS_YAML.replace("    timeout: 30s\n", "").replace(
        "    rate_limit: 2.5\n", "    concurrency: 4\n"
    )

    diff = apply_yaml(changed_yaml, "--dry-run").stdout

    assert "timeout: 30s -> 15s" in diff and "concurrency: 32 -> 4" in diff and "header X-Token" in diff
    assert "tok-" not in diff and hooks.endpoints.show("billing").timeout == 30
    apply_yaml(changed_yaml)
    assert (hooks.endpoints.show("billing").timeout, hooks.endpoints.show("billing").rate_limit) == (15, None)


def test_export_applies_as_unchanged_and_preserves_credentials(hooks, apply_yaml, cli, receiver):
    secret = generate_secret()
    url = receiver.url.replace("//", "//me:pw@") + "?key=abc123"
    apply_yaml(
        f"endpoints:\n- {{name: 'no', account: '0123', url: '{url}', secret: '{secret}', headers: {{X-A: hid}}}}"
    )
    hooks.endpoints.create(receiver.url, events="${odd}", retry_schedule="none", signing="ed25519", challenge=True)

    exported = cli("export").stdout

    assert not any(credential in exported for credential in ("whsec_", "pw@", "abc123", "hid"))
    assert "2 unchanged" in apply_yaml(exported).stdout
    assert "1 updated" in apply_yaml(exported.replace("  headers:", "  timeout: 5s\n  headers:")).stdout
    hooks.endpoints.test("0123/no")
    [request] = receiver.requests
    assert (request.path, request.headers["x-a"]) == ("/hooks?key=abc123", "hid")
    assert request.headers["authorization"] == "Basic bWU6cHc="
    Webhook(secret).verify(request.body, dict(request.headers))


def test_prune_deletes_only_endpoints_created_by_apply(hooks, apply_yaml):
    hooks.endpoints.create("https://example.com/manual", name="manual")
    hooks.endpoints.create("https://example.com/audit", name="audit")
    apply_yaml(ENDPOINTS_YAML)

    assert "0 deleted" in apply_yaml("endpoints: []").stdout
    assert "- acme/billing" in apply_yaml("endpoints: []", "--prune").stdout
    assert [endpoint.name for endpoint in hooks.endpoints.list()] == ["manual", "audit"]


def test_apply_changes_nothing_when_one_endpoint_is_invalid(hooks, apply_yaml):
    apply_yaml(ENDPOINTS_YAML)
    invalid_yaml = (
        ENDPOINTS_YAML.replace("30s", "5s")
        + "  - name: new\n    url: https://example.com\n  - name: bad\n    url: ftp://x\n"
    )

    assert "line 15: the URL must start with http" in apply_yaml(invalid_yaml, code=1).stderr
    assert [endpoint.timeout for endpoint in hooks.endpoints.list()] == [30, 15]


@pytest.mark.sqlite_only
def test_apply_rejects_retired_secret(hooks, apply_yaml):
    text = f"endpoints:\n- name: a\n  url: https://example.com\n  secret: {generate_secret()}\n"
    assert "whsec_" not in apply_yaml(text).stdout
    hooks.endpoints.rotate_secret("a", overlap=0)

    assert "rotate-secret" in apply_yaml(text, code=1).stderr


def test_ambiguous_yaml_scalars_remain_strings(apply_yaml, cli):
    apply_yaml("endpoints:\n- name: no\n  account: 0123\n  url: https://example.com\n  events: [12:30, null, 1.10]\n")

    [endpoint] = cli.run_json("endpoints", "list")
    assert (endpoint["name"], endpoint["account"], endpoint["events"]) == ("no", "0123", ["12:30", "null", "1.10"])


@pytest.mark.parametrize(
    "file_content",
    [
        ENDPOINTS_YAML.encode("utf-8-sig"),
        ENDPOINTS_YAML.replace("\n", "\r\n"),
        ENDPOINTS_YAML.encode("utf-16"),
        ENDPOINTS_YAML.strip(),
    ],
)
def test_apply_ignores_encoding_and_line_endings(apply_yaml, file_content):
    apply_yaml(ENDPOINTS_YAML)
    assert "2 unchanged" in apply_yaml(file_content).stdout


def test_yaml_anchors_share_settings(apply_yaml, cli):
    base = "x-base: &base {timeout: 3s, concurrency: 2}\n"
    apply_yaml(base + "endpoints:\n- {<<: *base, name: a, url: 'https://a.test', timeout: 4s}")

    assert [(endpoint["timeout"], endpoint["concurrency"]) for endpoint in cli.run_json("endpoints", "list")] == [
        (4, 2)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENDPOINTS_YAML.replace("timeout", "timeuot"), "line 6: unknown key 'timeuot'"),
        (ENDPOINTS_YAML + "    url: https://example.com/other\n", "line 13: the key 'url' is repeated"),
        (ENDPOINTS_YAML + "  - {name: audit, url: 'https://a.test'}\n", "line 13: default/audit is already on line 11"),
        (ENDPOINTS_YAML.replace("${TOKEN}", "${UNSET_TOKEN}"), "line 10: the variable UNSET_TOKEN is not set"),
        (ENDPOINTS_YAML.replace("${TOKEN}", "hunter2: [oops"), "line 10: not valid YAML"),
        (ENDPOINTS_YAML.replace("2.5", "fast"), "line 8: expected a number"),
        (ENDPOINTS_YAML.replace("30s", "30"), "'30' is not a duration"),
        (ENDPOINTS_YAML.replace("acme", ""), "the account is empty"),
        ("endpoints:\n- name: a\n", "line 2: this endpoint has no url"),
        ("", "no `endpoints:` list"),
        ("endpoints: " + "[" * 50, "nested too deep"),
        (
            ENDPOINTS_YAML.replace("headers:", "headers: &shared") + "    <<: *shared\n",
            "line 10: unknown key 'X-Token'",
        ),
        (ENDPOINTS_YAML + "    ca_file: ~no-such-user/ca.pem\n", "there is no file at"),
        ("endpoints:\n- &a {<<: *a}", "merges itself"),
        (ENDPOINTS_YAML.replace("acme", "café").encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_file_error_names_line_and_creates_no_store(apply_yaml, tmp_path, text, message):
    error = apply_yaml(text, code=1).stderr

    assert message in error and "hunter2" not in error
    assert not (tmp_path / "hooks.db").exists()


def test_revealed_export_applies_to_same_and_other_store(hooks, cli, receiver, tmp_path):
    path = "/services/k3JxQ9vTz81LmNpW4yHbC7dE?key=abc123"
    url = f"http://me:pw@127.0.0.1:{receiver.port}{path}"
    headers = {"X-A": "${HOME} $${x}", "X-B": "no"}
    for name in ("billing", None):
        hooks.endpoints.create(url, name=name, headers=headers)
    text, json_text = (cli("export", "--reveal", *format_options).stdout for format_options in ([], ["--json"]))
    other_db_options = ["--db", tmp_path / "other.db"]

    assert "k3Jx" not in cli("export").stdout + cli("export", "--json").stdout
    assert "2 unchanged" in cli("apply", "-", input=text).stdout
    created = cli("apply", "-", *other_db_options, input=text).stdout
    assert "2 created" in created and "k3Jx" not in created
    assert "2 unchanged" in cli("apply", "-", *other_db_options, input=json_text).stdout
    cli("emit", "a.b", *other_db_options)
    cli("deliver", *other_db_options)
    assert [(request.path, request.headers["x-a"]) for request in receiver.requests] == [(path, headers["X-A"])] * 2


@pytest.mark.parametrize("actor", [Actor(APPLICATION), Actor(CUSTOMER, "default")])
def test_only_operator_can_export_with_reveal(hooks, actor):
    with pytest.raises(Forbidden):
        hooks.within(actor).export(reveal=True)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_file_is_equivalent_to_utf_8(hooks, apply_yaml, encoding):
    text = ENDPOINTS_YAML.replace("acme", "café𝄞")
    apply_yaml(text)
    assert "2 unchanged" in apply_yaml(f"\ufeff{text}".replace("\n", "\r\n").encode(encoding)).stdout


@pytest.mark.sqlite_only
def test_filter_accepts_alternative_yaml_boolean_null_and_float_literals(hooks):
    text = "endpoints: [{name: a, url: 'https://a.example', filter: {data: {a: True, b: ~, c: .5, d: 'TRUE', e: no}}}]"
    hooks.apply(io.BytesIO(text.encode()))
    assert hooks.endpoints.list()[0].filter == '{"data":{"a":true,"b":null,"c":0.5,"d":"TRUE","e":"no"}}'


@pytest.mark.sqlite_only
def test_chain_of_over_100_merge_keys_is_rejected(hooks):
    chain = "".join(f"x-{n + 1}: &a{n + 1} {{<<: *a{n}}}\n" for n in range(2000))
    with pytest.raises(InvalidInput, match="chain of over 100 merges"):
        hooks.apply(io.BytesIO(f"x-0: &a0 {{}}\n{chain}endpoints: [*a2000]".encode()))
