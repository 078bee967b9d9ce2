"""`probe` passes correct receivers, and reports the specific defect of each faulty one."""

import base64
import hmac
import json
import time

import pytest
import stripe
from standardwebhooks import WebhookAsymmetricSigner

from hookctl import Hookctl
from support.listener import OTHER_SECRET, SCHEMES, SECRET, provider_accepts
from support.network import find_free_port
from support.receiver import Response

pytestmark = pytest.mark.usefixtures("long_probe_timeouts")


class CorrectReceiver:
    """A receiver that uses no webhook library. `build_faulty_receiver` overrides one of its methods."""

    def __init__(self):
        self.seen_ids = set()
        self.latest_sequences = {}

    def __call__(self, request):
        if "webhook-signature" not in request.headers:
            return self.handle_unsigned()
        timestamp = request.headers["webhook-timestamp"]
        content = f"{request.id}.{timestamp}.".encode() + self.get_body(request)
        expected = "v1," + base64.b64encode(hmac.digest(base64.b64decode(SECRET[6:]), content, "sha256")).decode()
        if not self.is_recent(int(timestamp)) or not self.has_signature(expected, request.headers["webhook-signature"]):
            return self.handle_invalid()
        if request.id in self.seen_ids:
            return self.handle_duplicate()
        self.seen_ids.add(request.id)
        resource = request.json.get("resource")
        sequence = request.json["sequence"]
        if resource and sequence < self.latest_sequences.setdefault(resource, sequence):
            return self.handle_stale()
        return 204

    def handle_unsigned(self):
        return 400

    def get_body(self, request):
        return request.body

    def is_recent(self, timestamp):
        return abs(time.time() - timestamp) < 300

    def has_signature(self, expected, header):
        return expected in header.split()

    def handle_invalid(self):
        return 401

    def handle_duplicate(self):
        return 200

    def handle_stale(self):
        return 200


def build_faulty_receiver(**methods):
    return type(
        "FaultyReceiver", (CorrectReceiver,), {name: staticmethod(method) for name, method in methods.items()}
    )()


def reserialise_body(request):
    return json.dumps(request.json, separators=(",", ":")).encode()


FIRST_SIGNATURE_CHECK = "accepts two signatures, ours first"
LAST_SIGNATURE_CHECK = "accepts two signatures, ours last"
WRONG_SIGNATURE_CHECK = "refuses a wrong signature"
CHANGED_BODY_CHECK = "refuses a changed body"
OLD_TIMESTAMP_CHECK = "refuses an old timestamp"
MISSING_SIGNATURE_CHECK = "refuses a missing signature"
VALID_REQUEST_CHECK = "accepts a valid request"
FAULTY_RECEIVERS = {
    "no verification": (
        lambda request: 200,
        [WRONG_SIGNATURE_CHECK, MISSING_SIGNATURE_CHECK, CHANGED_BODY_CHECK, OLD_TIMESTAMP_CHECK],
        "compute the signature",
    ),
    "no signature comparison": (
        build_faulty_receiver(has_signature=lambda *_: True),
        [WRONG_SIGNATURE_CHECK, CHANGED_BODY_CHECK],
        "compute the signature",
    ),
    "accepts unsigned request": (
        build_faulty_receiver(handle_unsigned=lambda: 200),
        [MISSING_SIGNATURE_CHECK],
        "never skip the check",
    ),
    "500 for unsigned request": (
        build_faulty_receiver(handle_unsigned=lambda: 500),
        [MISSING_SIGNATURE_CHECK],
        "respond with 4xx",
    ),
    "disconnects on invalid signature": (
        build_faulty_receiver(handle_invalid=lambda: b""),
        [WRONG_SIGNATURE_CHECK, CHANGED_BODY_CHECK, OLD_TIMESTAMP_CHECK],
        "respond with 4xx",
    ),
    "ignores timestamp": (build_faulty_receiver(is_recent=lambda _: True), [OLD_TIMESTAMP_CHECK], "five minutes"),
    "compares the whole header": (
        build_faulty_receiver(has_signature=str.__eq__),
        [FIRST_SIGNATURE_CHECK, LAST_SIGNATURE_CHECK],
        "split the signature",
    ),
    "checks first signature only": (
        build_faulty_receiver(has_signature=lambda expected, header: header.startswith(expected)),
        [LAST_SIGNATURE_CHECK],
        "split the",
    ),
    "checks last signature only": (
        build_faulty_receiver(has_signature=lambda expected, header: header.endswith(expected)),
        [FIRST_SIGNATURE_CHECK],
        "split the",
    ),
    "verifies re-serialised body": (
        build_faulty_receiver(get_body=reserialise_body),
        ["accepts non-ASCII and odd spacing"],
        "raw bytes",
    ),
    "409 for duplicate": (
        build_faulty_receiver(handle_duplicate=lambda: 409),
        ["accepts a duplicate"],
        "an id you have seen",
    ),
    "500 for duplicate": (
        build_faulty_receiver(handle_duplicate=lambda: 500),
        ["accepts a duplicate"],
        "an id you have seen",
    ),
    "422 for stale event": (
        build_faulty_receiver(handle_stale=lambda: 422),
        ["accepts events out of order"],
        "by its sequence",
    ),
    "redirects": (Response(308, {"location": "/hooks/"}), [VALID_REQUEST_CHECK, "does not redirect"], "the final URL"),
    "always 401": (401, [VALID_REQUEST_CHECK], "the secret"),
    "always disconnects": (b"", [VALID_REQUEST_CHECK], "see its log"),
}


def run_probe(url, secret=SECRET, **options):
    return Hookctl().probe(url, secret, **options)


def get_check_names(checks, result):
    return [check.check for check in checks if check.result == result]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("data", [{}, {"id": "x", "timestamp": "now", "action": "opened"}])
def test_listener_passes_probe(listen, scheme, data):
    checks = run_probe(listen(scheme=scheme).url + "?a=1", scheme=scheme, data=data)

    assert get_check_names(checks, "fail") == []
    assert get_check_names(checks, "skip") == (
        [] if scheme in ("standard", "stripe") else [FIRST_SIGNATURE_CHECK, LAST_SIGNATURE_CHECK, OLD_TIMESTAMP_CHECK]
    )


def test_listener_passes_probe_with_ed25519(listen):
    private_key = "whsk_" + base64.b64encode(bytes(32)).decode()
    listener = listen(secret=WebhookAsymmetricSigner(private_key).public_key(), endpoint_id="ep_1")

    assert len(get_check_names(run_probe(listener.url, private_key, endpoint_id="ep_1"), "pass")) == 12
    assert not any(
        "v1," in receipt.message.headers.get("webhook-signature", "") for receipt in listener.request_results
    )
    assert {"duplicate", "stale"} < set(listener.verdicts)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("data", [{}, {"action": "opened"}])
def test_receiver_using_provider_library_passes_probe(receiver, scheme, data):
    def handle_request(request):
        try:
            if scheme == "stripe":
                stripe.Webhook.construct_event(request.body, request.headers["stripe-signature"], SECRET)
            is_accepted = provider_accepts(scheme, request.body, request.headers, receiver.origin + request.path)
        except Exception:
            return 400
        return 200 if is_accepted else 403

    receiver.set_responses(handle_request)

    assert get_check_names(run_probe(receiver.url, scheme=scheme, data=data), "fail") == []


def test_correct_receiver_passes_every_check(receiver):
    receiver.set_responses(CorrectReceiver())

    assert len(get_check_names(run_probe(receiver.url), "pass")) == 12


@pytest.mark.parametrize("fault", FAULTY_RECEIVERS)
def test_faulty_receiver_fails_expected_checks(receiver, fault):
    response, expected_failures, expected_fix = FAULTY_RECEIVERS[fault]
    receiver.set_responses(response)

    checks = run_probe(receiver.url)

    assert get_check_names(checks, "fail") == expected_failures
    assert expected_fix in next(check.fix for check in checks if check.fix)
    assert {request.path for request in receiver.requests} == {"/hooks"}


def test_rejection_checks_do_not_pass_when_receiver_rejects_every_request(listen):
    checks = run_probe(listen(secret=OTHER_SECRET).url)

    assert get_check_names(checks, "pass") == ["answers within a second", "does not redirect"]


def test_slow_receiver_fails_latency_check(receiver):
    receiver.set_responses(build_faulty_receiver(handle_duplicate=lambda: time.sleep(0.15) or 200))

    assert get_check_names(run_probe(receiver.url, max_latency="100ms"), "fail") == ["answers within a second"]


def test_probe_stops_after_first_timeout(receiver):
    receiver.set_responses(receiver.block_until_closed)

    first_check, *_ = run_probe(receiver.url, timeout="1s")

    assert first_check.saw.startswith("timeout") and "do the work afterwards" in first_check.fix
    assert len(receiver.wait_for(1)) == 1


def test_probe_command_prints_fixes_and_untestable_properties(cli, receiver, tmp_path):
    receiver.set_responses(build_faulty_receiver(is_recent=lambda _: True))

    result = cli("probe", receiver.url, "--secret", SECRET, code=1)

    rows = [line.split("\t") for line in result.stdout.splitlines()]
    [(_, check, observed, fix)] = [row for row in rows if row[0] != "pass"]
    assert (len(rows), check, observed) == (12, OLD_TIMESTAMP_CHECK, "204") and "five minutes" in fix
    assert "whether a duplicate was processed twice" in result.stderr
    assert not (tmp_path / "hooks.db").exists()


def test_probe_command_sends_data_and_header_options(cli, receiver, tmp_path):
    receiver.set_responses(CorrectReceiver())
    (tmp_path / "data.json").write_text('{"total": 19.90}')
    options = ("--data", f"@{tmp_path}/data.json", "--type", "invoice.paid", "--header", "X-Key: hush")

    checks = cli.run_json("probe", receiver.url, *options, env={"HOOKCTL_SECRET": SECRET})

    assert checks[0] == {"check": VALID_REQUEST_CHECK, "result": "pass", "saw": "204", "fix": None}
    for request in receiver.requests:
        assert b'"data":{"total":19.90}' in request.body
        assert (request.json["type"], request.headers["x-key"]) == ("invoice.paid", "hush")


def test_probe_command_reports_unreachable_receiver_and_missing_secret(cli):
    url = f"http://127.0.0.1:{find_free_port()}/"

    assert "cannot reach the receiver" in cli("probe", url, "--secret", SECRET, code=1).stderr
    assert "a secret is needed" in cli("probe", url, code=2).stderr
