"""Arrays of events over HTTP: their length limit, and the keys derived from `Idempotency-Key`."""

import tracemalloc

import pytest

EVENT = b'{"type":"a"}'


@pytest.mark.sqlite_only
@pytest.mark.parametrize("path", ["/webhooks/events", "/webhooks/events/batch"])
def test_oversized_array_is_rejected_before_decoding(api, path):
    body = b" [" + b",".join([EVENT] * 300_000) + b"]"

    tracemalloc.start()
    try:
        response = api.post(path, content=body)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert (response.status_code, response.json()["code"]) == (413, "too_large")
    assert peak_bytes < 4 * len(body)


@pytest.mark.sqlite_only
def test_nested_objects_do_not_count_as_events(api):
    event = {"type": "a", "data": [{}] * 10_001}

    assert api.post("/webhooks/events", json=event).status_code == 201
    assert api.post("/webhooks/events", json=[event, event]).status_code == 201
    assert api.post("/webhooks/events", json=[event, 7]).json()["index"] == 1


@pytest.mark.parametrize("key_length", [253, 254, 255])
def test_array_accepts_long_idempotency_key(api, key_length):
    def emit_array(key):
        return api.post("/webhooks/events/batch", json=[{"type": "a"}] * 12, headers={"idempotency-key": key})

    prefix = "k" * (key_length - 1)
    responses = [emit_array(prefix + "1"), emit_array(prefix + "1"), emit_array(prefix + "2")]

    assert [response.status_code for response in responses] == [201, 200, 201]
    assert len({event["id"] for response in responses for event in response.json()}) == 24


def test_derived_key_within_length_limit_is_not_hashed(api, hooks):
    key = "k" * 253
    earlier = hooks.emit("a", {}, key=f"{key}:0")

    [repeated] = api.post("/webhooks/events", json=[{"type": "a"}], headers={"idempotency-key": key}).json()

    assert (repeated["id"], repeated["duplicate"]) == (earlier.id, True)
