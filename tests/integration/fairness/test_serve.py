"""In `serve`, a blocked account delays no other. Each test blocks `noisy` until `quiet` has its response."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hookctl import Hookctl, StoreUnavailable
from hookctl.client.endpoints import Endpoints
from hookctl.core.events.routing import Subscription
from hookctl.net.batcher import AsyncBatcher
from hookctl.web.api.app import create_app
from hookctl.web.api.routing import Operation
from support.work import BlockedResponse

URL = "http://127.0.0.1:9/hooks"  # no request is sent to this URL
EXPENSIVE_PATTERNS = [f"{'*?' * 120}{index}" for index in range(1000)]
TIMEOUT_SECONDS = 20  # reached only when a test fails


def create_api_client(app, hooks, account=None):
    token = hooks.tokens.create(account=account, all_accounts=account is None).token
    headers = {"authorization": f"Bearer {token}"}
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://api/webhooks", headers=headers)


def post_event(api, account):
    return api.post("/events", json={"type": "a.b", "account": account})


def start_requests(*requests):
    return [asyncio.ensure_future(request) for request in requests]


async def gather_statuses(*requests):
    return [response.status_code for response in await asyncio.wait_for(asyncio.gather(*requests), TIMEOUT_SECONDS)]


@pytest.fixture
def start_import(db):
    """Yield a function that starts an import, blocks it with `accounts` locked, and returns an unblock function."""
    lock_acquired = threading.Event()
    unblocked = threading.Event()

    def block_on_progress(stage, done, total):
        if stage == "Emitting":
            lock_acquired.set()
            unblocked.wait(60)

    def start_blocked_import(*accounts):
        lines = "".join(f'{{"type": "a.b", "account": "{account}"}}\n' for account in accounts)
        executor.submit(importer.emit_file, io.BytesIO(lines.encode()), progress=block_on_progress)
        assert lock_acquired.wait(TIMEOUT_SECONDS)
        return unblocked.set

    with Hookctl(db) as importer, ThreadPoolExecutor(1) as executor:
        yield start_blocked_import
        unblocked.set()


@pytest.mark.postgres_only
def test_import_delays_only_its_own_accounts(hooks, start_import):
    noisy_id, quiet_id = (hooks.endpoints.create(URL, account=name).id for name in ("noisy", "quiet"))
    app = create_app(hooks)
    api, noisy, quiet = (create_api_client(app, hooks, account) for account in (None, "noisy", "quiet"))
    finish_import = start_import("noisy", "new_locked")

    async def run_scenario():
        blocked_requests = start_requests(
            *(post_event(api, account) for account in ["noisy", "new_locked"] * 15),
            api.post("/events", json=[{"type": "a.b", "account": name} for name in ("noisy", "other")]),
            *(client.patch(f"/endpoints/{noisy_id}", json={"name": "n"}) for client in [noisy, api] * 22),
        )
        for _ in range(3):
            assert await gather_statuses(
                post_event(api, "quiet"),
                post_event(api, "new_unlocked"),
                quiet.get("/deliveries"),
                *(client.patch(f"/endpoints/{quiet_id}", json={"name": "q"}) for client in (quiet, api)),
            ) == [201, 201, 200, 200, 200]
        assert not any(task.done() for task in blocked_requests)
        finish_import()
        assert await gather_statuses(*blocked_requests) == [201] * 31 + [200] * 44

    asyncio.run(run_scenario())
    assert sorted(event.sequence for event in hooks.events.list(account="noisy")) == list(range(1, 18))


@pytest.mark.postgres_only
def test_locked_account_gets_503_after_lock_timeout(db, hooks, start_import):
    endpoint = hooks.endpoints.create(URL, account="noisy")
    start_import("noisy")
    with Hookctl(db, lock_timeout="2s") as server:
        api = create_api_client(create_app(server), hooks)

        async def run_scenario():
            return await gather_statuses(
                post_event(api, "noisy"), api.delete(f"/endpoints/{endpoint.id}"), post_event(api, "quiet")
            )

        assert asyncio.run(run_scenario()) == [503, 503, 201]
        with pytest.raises(StoreUnavailable):
            server.emit("a.b", account="noisy")


def test_expensive_patterns_delay_only_their_own_account(hooks, monkeypatch):
    for index in range(3):
        hooks.endpoints.create(URL, account="noisy", events=[*EXPENSIVE_PATTERNS[index + 1 :], "a.*"])
    hooks.endpoints.create(URL, account="quiet")
    api = create_api_client(create_app(hooks), hooks)
    matches_type = Subscription.matches_type
    matching_started = threading.Event()
    unblocked = threading.Event()

    def block_noisy_match(self, event):
        if event.account == "noisy":
            matching_started.set()
            unblocked.wait(2 * TIMEOUT_SECONDS)
        return matches_type(self, event)

    async def run_scenario():
        [blocked_request] = start_requests(post_event(api, "noisy"))
        try:
            assert await asyncio.to_thread(matching_started.wait, TIMEOUT_SECONDS)
            assert await gather_statuses(post_event(api, "quiet")) == [201]
        finally:
            unblocked.set()
        assert len((await blocked_request).json()["deliveries"]) == 3

    monkeypatch.setattr(Subscription, "matches_type", block_noisy_match)
    asyncio.run(run_scenario())


def test_emits_of_many_accounts_share_one_batcher(hooks, monkeypatch):
    api = create_api_client(create_app(hooks), hooks)
    batchers = set()
    submit = AsyncBatcher.submit
    monkeypatch.setattr(AsyncBatcher, "submit", lambda self, item: batchers.add(self) or submit(self, item))

    async def run_scenario():
        return await gather_statuses(*(post_event(api, f"account{index}") for index in range(50)))

    assert asyncio.run(run_scenario()) == [201] * 50
    assert len(batchers) == 2  # one for the tokens, and one for the events


@pytest.mark.sqlite_only
def test_blocked_endpoint_tests_do_not_exhaust_request_threads(hooks, receiver):
    def send_test(hooks: Hookctl, id: str) -> bool:
        return hooks.endpoints.test(id).ok

    app = create_app(hooks)
    app.routes.append(Operation("POST", "/webhooks/endpoints/{id}/test", send_test, calls=Endpoints.test))
    accounts = [f"noisy{index}" for index in range(21)]
    for account in accounts:
        hooks.endpoints.create(receiver.url, account=account, name="e", timeout="1m")
    customers = [create_api_client(app, hooks, account) for account in accounts]
    quiet = create_api_client(app, hooks, "quiet")
    receiver.set_responses(blocked_response := BlockedResponse())

    async def run_scenario():
        blocked_requests = start_requests(*(client.post("/endpoints/e/test") for client in customers * 2))
        try:
            await asyncio.to_thread(receiver.wait_for, 42)
            assert await gather_statuses(quiet.get("/endpoints"), customers[0].post("/endpoints/e/test")) == [200, 429]
        finally:
            blocked_response.open()
        assert await gather_statuses(*blocked_requests) == [200] * 42

    asyncio.run(run_scenario())


@pytest.mark.sqlite_only
def test_only_event_routes_accept_large_bodies(hooks):
    app = create_app(hooks)
    api = create_api_client(app, hooks)
    noisy = create_api_client(app, hooks, "noisy")

    async def run_scenario():
        return [
            await noisy.post("/endpoints", json={"url": URL, "timeout": "0s" * 16_000_000}),
            await noisy.post("/endpoints", json={"url": URL, "timeout": "0s" * 500_000}),
            await api.post("/endpoints", json={"url": URL, "timeout": "0s" * 500_000}),
            await noisy.post("/endpoints", json={"url": URL, "x" * 500_000: 1}),
            await api.post("/events", json={"type": "a.b", "data": "x" * 2_000_000}),
        ]

    responses = asyncio.run(run_scenario())
    assert [response.status_code for response in responses] == [413, 403, 400, 400, 201]
    assert "1 MiB" in responses[0].text and max(len(response.text) for response in responses) < 300
