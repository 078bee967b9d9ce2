"""The listener reports a rejection's reason to the operator, but not to the sender."""

import time

from support.invalid_signatures import BODY, INVALID_REQUESTS, sign_manually


def test_rejection_response_omits_reason(listen):
    listener = listen()
    for build_headers, status, reason in INVALID_REQUESTS.values():
        response = listener.post(BODY, build_headers())

        assert (response.status, response.body) == (status, {400: b"Bad Request\n", 401: b"Unauthorized\n"}[status])
        assert set(response.headers) == {"date", "content-length"}
        assert listener.verdicts[-1] == "rejected" and reason in listener.request_results[-1].reason
    assert listener.post(BODY, sign_manually()).status == 200


def test_timestamp_tolerance_is_configurable(listen):
    listener = listen(tolerance="2h")

    assert [listener.send(at=time.time() + offset_seconds)[0] for offset_seconds in (-7000, 7000, -7400, 7400)] == [
        200,
        200,
        401,
        401,
    ]
