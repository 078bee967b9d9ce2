"""Recovery over HTTP."""

import pytest

from support.sending import deliver_event

pytestmark = pytest.mark.sqlite_only


def test_recovery_routes_accept_until_and_all(hooks, api, receiver):
    receiver.set_responses(400)
    for account in ("a", "b"):
        hooks.endpoints.create(receiver.url, account=account, name="recover" if account == "a" else None)
        deliver_event(hooks, account=account)

    def count_replays(**body):
        return [result["replayed"] for result in api.post("/webhooks/endpoints/recover", json=body).json()["data"]]

    assert api.get("/webhooks/endpoints/recover").json()["account"] == "a"
    assert api.post("/webhooks/endpoints/recover/recover", json={"until": "1h"}).json()["replayed"] == 0
    assert api.post("/webhooks/endpoints/recover", json={}).json()["code"] == "recovery_unclear"
    assert count_replays(all=True, until="1h") == [0, 0]
    assert count_replays(account="a", dry_run=True) == [1]
    assert count_replays(all=True) == [1, 1]
