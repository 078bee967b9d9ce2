"""A described scheme with `{signature}` in two headers."""

import pytest

from support.described_schemes import TOTAL_BODY, TWO_HEADER_SCHEME, compute_mac


@pytest.mark.sqlite_only
def test_listener_forwards_request_signed_only_in_second_header(listen, receiver):
    listener = listen(scheme=TWO_HEADER_SCHEME, secret="ours", forward=receiver.url)

    assert listener.post(TOTAL_BODY, {"secondary": f"sha256={compute_mac('ours')}"}).status == 200

    receiver.wait_for(1)
    assert receiver.requests[0].headers["primary"] == compute_mac("ours")


@pytest.mark.sqlite_only
def test_probe_omits_both_headers_from_unsigned_request(hooks, listen, long_probe_timeouts):
    checks = hooks.probe(listen(scheme=TWO_HEADER_SCHEME, secret="ours").url, "ours", scheme=TWO_HEADER_SCHEME)

    assert {check.check: check.result for check in checks}["refuses a missing signature"] == "pass"
