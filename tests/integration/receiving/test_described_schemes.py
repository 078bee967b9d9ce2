"""The inbox and the probe with described schemes."""

import time

import pytest

from hookctl import verify
from support.described_schemes import ACME_SCHEME, build_acme_headers
from support.listener import SECRET


@pytest.mark.parametrize(("id_field", "retry_verdict"), [(None, "accepted"), ("body.order.n", "duplicate")])
def test_inbox_deduplicates_forwards_and_replays_with_described_scheme(
    listen, hooks, receiver, id_field, retry_verdict
):
    listener = listen(scheme=ACME_SCHEME | {"id": id_field}, tolerance="2h", forward=receiver.url)
    body = b'{"order": {"n": 7}}'
    timestamp = time.time() - 3600

    for signed_at in (timestamp, timestamp, timestamp + 1):
        listener.post(body, build_acme_headers(body, signed_at))
    assert listener.verdicts == ["accepted", "duplicate", retry_verdict]
    accepted_count = listener.verdicts.count("accepted")
    receiver.wait_for(accepted_count)
    listener.stop()
    hooks.inbox.replay(listener.request_results[0].webhook_id)
    listen(scheme=ACME_SCHEME | {"id": id_field}, port=listener.port, forward=receiver.url)

    for request in receiver.wait_for(accepted_count + 1):
        assert verify(request.body, request.headers, SECRET, scheme=ACME_SCHEME) == {"order": {"n": 7}}
        assert request.headers["acme-event"] == "order.paid"


@pytest.mark.parametrize("scheme", [ACME_SCHEME, ACME_SCHEME | {"id": "body.a.b"}, "slack", "paddle", "svix"])
def test_listener_passes_probe_with_described_scheme(listen, hooks, scheme):
    checks = hooks.probe(listen(scheme=scheme).url, SECRET, scheme=scheme)

    assert [check for check in checks if check.result == "fail" and "second" not in check.check] == []
    assert checks[0].result == "pass"
