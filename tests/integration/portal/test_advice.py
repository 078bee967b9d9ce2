"""Advice for the errors of real attempts."""

import pytest

from hookctl.core.advice import get_attempt_advice
from support.network import find_free_port


@pytest.mark.sqlite_only
def test_transport_and_oauth2_errors_have_specific_advice(hooks, receiver):
    def get_failure_meaning(url, response=200, **options):
        receiver.set_responses(response)
        result = hooks.endpoints.test(hooks.endpoints.create(url, **options).id)
        return get_attempt_advice(result.status_code, result.error_kind).meaning

    def build_oauth2_settings(url):
        return {"token_url": url, "client_id": "id", "client_secret": "a secret"}

    closed_port_url = f"http://127.0.0.1:{find_free_port()}"
    assert "did not accept the connection" in get_failure_meaning(closed_port_url)
    assert "closed the connection" in get_failure_meaning(receiver.url, b"")
    assert "not in HTTP" in get_failure_meaning(receiver.url, b"SSH-2.0\r\n")
    assert "in time" in get_failure_meaning(receiver.url, receiver.block_until_closed, timeout="100ms")
    assert "refused this client" in get_failure_meaning(receiver.url, 401, oauth2=build_oauth2_settings(receiver.url))
    assert "no usable token" in get_failure_meaning(receiver.url, oauth2=build_oauth2_settings(receiver.url))
    assert "could not be reached" in get_failure_meaning(receiver.url, oauth2=build_oauth2_settings(closed_port_url))
