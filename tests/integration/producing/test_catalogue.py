"""The catalogue over HTTP and through an outbox."""


def test_viewer_can_read_catalogue(hooks, create_api_client):
    for name in "a/b", "c":
        hooks.types.add(name, example=b"1.10")
    api = create_api_client("acme", read_only=True)
    first_page = api.get("/webhooks/types?limit=1").json()
    second_page = api.get("/webhooks/types", params={"cursor": first_page["next_cursor"]}).json()
    assert [event_type["name"] for event_type in first_page["data"] + second_page["data"]] == ["a/b", "c"]
    assert '"example":1.10' in api.get("/webhooks/types/a%2Fb").text
    assert api.get("/webhooks/types/x").json()["code"] == "type_not_found"


def test_schema_mismatch_warns_by_default_and_is_rejected_in_strict_mode(hooks, api):
    assert api.post("/webhooks/events", json={"type": "a"}).json()["warnings"] == []
    hooks.types.add("a", schema={"required": ["n"]})
    assert api.post("/webhooks/events", json={"type": "a"}).json()["warnings"]
    hooks.types.strict(True)
    problem = api.post("/webhooks/events", json=[{"type": "a", "data": {"n": 1}}, {"type": "a"}]).json()
    assert [problem[key] for key in ("status", "code", "field", "index")] == [400, "schema_mismatch", "data.n", 1]


def test_rejected_outbox_row_fails_independently_and_fails_status_check(hooks, sqlite_application, receiver, cli):
    hooks.endpoints.create(receiver.url)
    hooks.types.add("order.paid", schema={"required": ["n"]})
    hooks.types.strict(True)
    sqlite_application.create_default_table()
    sqlite_application.insert_rows({}, {"payload": '{"n": 1}'})
    cli("deliver", "--outbox", sqlite_application.source, code=0)
    assert sqlite_application.read_column() == ["failed", "processed"]
    assert "data.n is required" in cli("status", "--check", code=1).stderr


def test_saving_endpoint_warns_about_path_excluded_by_schema(hooks, create_api_client):
    hooks.types.add("a", schema={"properties": {"total": {}}, "additionalProperties": False})
    api = create_api_client("acme")

    created = api.post(
        "/webhooks/endpoints", json={"url": "https://example.com", "filter": {"data": {"totl": 1}}}
    ).json()
    updated = api.patch(f"/webhooks/endpoints/{created['id']}", json={"body": ["{data.sum}"]}).json()

    assert "data.totl" in created["warnings"][0]
    assert "{data.sum}" in updated["warnings"][1]
