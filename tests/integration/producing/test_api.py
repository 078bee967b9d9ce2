import queue
import re
import shutil
import socket
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from standardwebhooks import Webhook

from hookctl.store.queue import ingestion


def test_api_creates_endpoint_emits_lists_and_replays(db, cli, spawn, receiver):
    server = spawn("serve", "--port", 0, "--deliver", "--allow-network", "private")
    headers = {"authorization": f"Bearer {cli.run_json('tokens', 'create', '--all-accounts')['token']}"}
    with httpx.Client(base_url=server.wait_for_url(), headers=headers, trust_env=False, timeout=60) as api:
        created = api.post("/webhooks/endpoints", json={"url": receiver.url, "account": "acme"})
        data = '{"z":18446744073709551617,"a":19.90,"s":"\\u00e9é"}'
        emitted = api.post("/webhooks/events", content=f'{{"type":"a.b","account":"acme","data":{data}}}')
        [request] = receiver.wait_for(1)

        assert (created.status_code, emitted.status_code) == (201, 201)
        assert request.body.endswith(f'"data":{data}}}'.encode())
        assert data in api.get(f"/webhooks/events/{emitted.json()['id']}").text
        Webhook(created.json()["secret"]).verify(request.body, dict(request.headers))
        server.wait_for_output("delivered")
        for collection, record_id in (
            ("endpoints", created.json()["id"]),
            ("events", request.json["id"]),
            ("deliveries", request.id),
        ):
            assert api.get(f"/webhooks/{collection}/{record_id}").json() == cli.run_json(collection, "show", record_id)
            assert api.get(f"/webhooks/{collection}").json() == {
                "data": cli.run_json(collection, "list"),
                "next_cursor": None,
            }
        replay = api.post(f"/webhooks/deliveries/{request.id}/replay")
        assert (replay.status_code, replay.json()["id"]) == (201, receiver.wait_for(2)[1].id)
    server.stop()


def test_idempotency_key_returns_201_then_200_then_409(api):
    def post_event(data, **fields):
        return api.post(
            "/webhooks/events", json={"type": "a.b", "data": data, **fields}, headers={"Idempotency-Key": "k"}
        )

    first = post_event(1)
    duplicate = post_event(1, key="k")
    conflict = post_event(2)

    assert (first.status_code, duplicate.status_code, conflict.status_code) == (201, 200, 409)
    assert duplicate.json() == first.json() | {"duplicate": True}
    assert (
        conflict.headers["content-type"] == "application/problem+json" and "other content" in conflict.json()["detail"]
    )
    assert post_event(1, key="another").status_code == 400


def test_event_array_is_atomic_and_idempotent(api, hooks):
    events = [{"type": "a.b", "data": n} for n in range(3)]
    rejected = api.post("/webhooks/events", json=[*events, {"type": "a.b", "dta": 1}])
    assert api.post("/webhooks/events", json=[], headers={"Idempotency-Key": ""}).status_code == 400
    assert rejected.status_code == 400 and "index 3" in rejected.json()["detail"] and not hooks.events.list()

    responses = [api.post("/webhooks/events", json=events, headers={"Idempotency-Key": "batch"}) for _ in range(2)]

    assert [response.status_code for response in responses] == [201, 200]
    assert [[event["sequence"] for event in response.json()] for response in responses] == [[1, 2, 3]] * 2


@pytest.mark.sqlite_only
def test_concurrent_emits_wait_for_group_commit_and_fail_independently(db, api, hooks, monkeypatch):
    hooks.emit("a.b", "first", key="k0")
    batch_sizes = []
    emit_groups = ingestion.emit_groups
    monkeypatch.setattr(
        ingestion,
        "emit_groups",
        lambda db, groups, **options: batch_sizes.append(len(groups)) or emit_groups(db, groups, **options),
    )
    with ThreadPoolExecutor(20) as executor, closing(sqlite3.connect(db, isolation_level=None)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        futures = [
            executor.submit(api.post, "/webhooks/events", json={"type": "a.b", "key": f"k{n}"}) for n in range(20)
        ]
        assert not wait(futures, timeout=1.5).done
        lock.execute("ROLLBACK")

    assert [future.result().status_code for future in futures] == [409] + [201] * 19
    assert sorted(future.result().json()["sequence"] for future in futures[1:]) == list(range(2, 21))
    assert max(batch_sizes) > 1


@pytest.mark.parametrize("collection", ["endpoints", "events", "deliveries"])
def test_pagination_returns_each_record_once(api, hooks, cli, receiver, collection):
    for _ in range(4):
        hooks.endpoints.create(receiver.url)
        hooks.emit("a.b")
    records = []
    query = {"limit": 2}
    while query.get("cursor", "") is not None:
        page = api.get(f"/webhooks/{collection}", params=query).json()
        assert page["data"]
        records = records + page["data"]
        query["cursor"] = page["next_cursor"]

    assert records == cli.run_json(collection, "list")


def test_endpoint_supports_atomic_update_secret_rotation_and_deletion(api, receiver):
    created = api.post("/webhooks/endpoints", json={"url": receiver.url, "name": "a", "rate_limit": 5}).json()
    path = f"/webhooks/endpoints/{created['id']}"

    assert api.patch(path, json={"status": "disabled", "timeout": "never"}).status_code == 400
    assert api.get(path).json()["status"] == "enabled"
    changed = api.patch(path, json={"status": "disabled", "timeout": 3, "name": None, "rate_limit": None}).json()
    assert (changed["status"], changed["timeout"], changed["name"], changed["rate_limit"]) == (
        "disabled",
        3,
        None,
        None,
    )
    assert api.patch(path, json={"status": "enabled"}).json()["status"] == "enabled"
    rotated = api.post(f"{path}/rotate-secret").json()
    assert rotated["secret"] != created["secret"] and len(rotated["old_secrets_expire_at"]) == 1
    assert "whsec_" not in api.get(path).text
    assert (api.delete(path).status_code, api.get(path).status_code) == (204, 404)


@pytest.mark.sqlite_only
def test_oversized_body_is_rejected_before_upload(api):
    with socket.create_connection((api.base_url.host, api.base_url.port), timeout=60) as connection:
        request_head = f"POST /webhooks/events HTTP/1.1\r\nhost: x\r\nauthorization: {api.headers['authorization']}\r\n"
        connection.sendall(f"{request_head}content-length: 999999999\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")

    assert api.post("/webhooks/events", json={"type": "a.b", "data": "x" * 5_000_000}).status_code == 413
    assert api.post("/webhooks/events", json=[{"type": "a"}] * 10_001).status_code == 413


def test_invalid_input_returns_problem_document(api):
    responses = [
        *(
            api.post("/webhooks/events", content=body)
            for body in (b"", b"\xff", b'{"type":"a","data":NaN}', b"[" * 9999)
        ),
        api.post("/webhooks/events", json={"type": "a\x00b"}),
        api.post("/webhooks/events", json={"type": "a", "account": "hookctl"}),
        api.post("/webhooks/endpoints", json={"url": "ftp://x"}),
        api.get("/webhooks/deliveries", params={"limit": 0}),
        api.get("/webhooks/deliveries", params={"since": "yesterday"}),
        api.get("/webhooks/events/%00"),
        api.put("/webhooks/events"),
    ]

    assert [response.json()["status"] for response in responses[:9]] == [400] * 9
    assert responses[9].status_code in (400, 404) and responses[10].headers["allow"] == "GET, POST"
    assert api.put("/webhooks/events/batch").headers["allow"] == "POST"
    assert {response.headers["content-type"] for response in responses} == {"application/problem+json"}


ENDPOINT = {"url": "https://example.com"}
EVENT = {"type": "a"}
# Each row has the request, its body, and the expected status, code, field and index.
PROBLEMS = [
    ("POST events", None, 400, "not_json", None, None),
    ("POST events", {}, 400, "invalid_input", "type", None),
    ("POST events", {"type": 1}, 400, "invalid_input", "type", None),
    ("POST events", EVENT | {"a` - at `$.b": 1}, 400, "invalid_input", "a` - at `$.b", None),
    ("POST events", EVENT | {"at": "soon"}, 400, "invalid_input", "at", None),
    ("POST events", EVENT | {"data": "x" * 5_000_000}, 413, "too_large", "data", None),
    ("POST events", {"type": " "}, 400, "invalid_input", "type", None),
    ("POST events", EVENT | {"account": "hookctl"}, 400, "invalid_input", "account", None),
    ("POST events", [EVENT, 1], 400, "invalid_input", None, 1),
    ("POST events", [EVENT, EVENT | {"dta": 1}], 400, "invalid_input", "dta", 1),
    ("POST events", [EVENT | {"resource": []}], 400, "invalid_input", "resource", 0),
    ("POST events", [EVENT, EVENT | {"at": "soon"}], 400, "invalid_input", "at", 1),
    ("POST events", [EVENT, {"type": "b", "key": "used"}], 409, "key_conflict", "key", 1),
    ("POST endpoints", {}, 400, "invalid_input", "url", None),
    ("POST endpoints", {"url": "ftp://x"}, 400, "invalid_input", "url", None),
    ("POST endpoints", {"url": "http://10.0.0.1"}, 400, "address_not_allowed", "url", None),
    ("POST endpoints", ENDPOINT | {"events": ["a", 1]}, 400, "invalid_input", "events", None),
    ("POST endpoints", ENDPOINT | {"headers": {"a": 1}}, 400, "invalid_input", "headers", None),
    ("POST endpoints", ENDPOINT | {"headers": {"a": None}}, 400, "header_not_found", "headers", None),
    ("POST endpoints", ENDPOINT | {"timeout": "never"}, 400, "invalid_input", "timeout", None),
    ("POST endpoints", ENDPOINT | {"account": "hookctl"}, 403, "forbidden", "account", None),
    ("POST endpoints", ENDPOINT | {"events": ["a\nb"]}, 400, "invalid_input", "events", None),
    ("POST endpoints", ENDPOINT | {"secret": "short"}, 400, "invalid_input", "secret", None),
    ("POST endpoints", ENDPOINT | {"name": "taken"}, 409, "conflict", "name", None),
    ("POST endpoints/taken/rotate-secret", {"overlap": "long"}, 400, "invalid_input", "overlap", None),
    ("POST deliveries/{pending_id}/replay", None, 409, "delivery_waiting", None, None),
    ("GET events?since=then", None, 400, "invalid_input", "since", None),
    ("GET events?type=", None, 400, "invalid_input", "type", None),
    ("GET events?limit=0", None, 400, "invalid_input", "limit", None),
    ("GET events?limit=1&limit=2", None, 400, "invalid_input", "limit", None),
    ("GET events?tpye=a", None, 400, "invalid_input", "tpye", None),
    ("GET deliveries?status_code=null", None, 400, "invalid_input", "status_code", None),
    ("GET deliveries?status=lost", None, 400, "invalid_input", "status", None),
    ("GET endpoints/none", None, 404, "endpoint_not_found", None, None),
    ("GET events/none", None, 404, "event_not_found", None, None),
    ("GET deliveries/none", None, 404, "delivery_not_found", None, None),
    ("GET nothing", None, 404, "route_not_found", None, None),
    ("PUT events", None, 405, "method_not_allowed", None, None),
]


@pytest.mark.sqlite_only
def test_problem_has_documented_code_field_and_index(start_api, hooks):
    api = start_api(networks=[])()
    manual = (Path(__file__).parents[3] / "docs/api.md").read_text("utf-8")
    hooks.endpoints.create(**ENDPOINT, name="taken")
    [pending_id] = hooks.emit("a", key="used").deliveries

    for request, body, *expected in PROBLEMS:
        method, path = request.format(pending_id=pending_id).split()
        problem = api.request(method, f"/webhooks/{path}", json=body).json()

        assert [problem.get(key) for key in ("status", "code", "field", "index")] == expected, problem
        assert re.search(rf"\| {problem['status']} \|.*`{problem['code']}`", manual)
        assert not re.search(r"--[a-z]|`hookctl ", problem["detail"])


@pytest.mark.sqlite_only
def test_openapi_document_requires_only_mandatory_fields(api):
    document = api.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    emit_operation = document["paths"]["/webhooks/events"]["post"]
    required_fields = {"NewEvent": ["type"], "NewEndpoint": ["url"], "EndpointChanges": [], "Rotation": []}

    assert {name: schemas[name]["required"] for name in required_fields} == required_fields
    assert not any("default" in field for name in required_fields for field in schemas[name]["properties"].values())
    assert emit_operation["operationId"] == "emit"
    assert [
        (parameter["name"], parameter["in"], parameter["required"]) for parameter in emit_operation["parameters"]
    ] == [
        ("Idempotency-Key", "header", False),
        ("traceparent", "header", False),
    ]


@pytest.mark.sqlite_only
def test_client_disconnect_during_upload_emits_nothing_and_logs_no_error(start_api, hooks, caplog):
    log_events = queue.SimpleQueue()
    api = start_api(log=log_events.put)()
    with socket.create_connection((api.base_url.host, api.base_url.port), timeout=60) as connection:
        request_head = f"POST /webhooks/events HTTP/1.1\r\nhost: x\r\nauthorization: {api.headers['authorization']}\r\n"
        connection.sendall(f'{request_head}content-length: 99\r\n\r\n{{"type": "a"}}'.encode())

    assert log_events.get(timeout=60)[0].details["status_code"] is None
    assert not hooks.events.list() and not caplog.records


def test_schemathesis_finds_no_server_error_or_schema_mismatch(
    require_dependency, api, hooks, receiver, spawn, tmp_path
):
    """Send nothing to the generated URLs: no worker runs, and the `test` and `verify` routes are excluded."""
    hooks.endpoints.create(receiver.url)
    hooks.emit("a.b")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", f"{checks},ignored_auth,unsupported_method", "--phases", "examples,fuzzing"]
    options += ["--max-examples", 12, "--seed", 1, "--header", f"Authorization: {api.headers['authorization']}"]
    options += ["--exclude-path-regex", "/(test|verify)$"]
    program = [
        require_dependency(
            shutil.which("schemathesis", path=Path(sys.prefix, "schemathesis/bin")), "Schemathesis: make test"
        )
    ]

    process = spawn("run", f"{api.base_url}/openapi.json", *options, program=program, cwd=tmp_path)

    assert process.wait(140) == 0, process.out
    operation_count = sum(map(len, api.get("/openapi.json").json()["paths"].values()))
    assert f"Tested: {operation_count - 2}" in process.out
