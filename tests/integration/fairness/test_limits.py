"""Customer quotas, rate limits and input size limits."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hookctl import Conflict, Hookctl, InvalidInput, RateLimited
from hookctl.core import limits
from hookctl.core.roles import CUSTOMER, Actor
from hookctl.store import endpoints
from hookctl.store.db.database import Database
from support.work import BlockedResponse

URL = "http://127.0.0.1:9/hooks"  # no request is sent to this URL
OVERSIZED_TEXT = "0s" * (16 * 1024 * 1024)


def create_customer_client(hooks, account="noisy", **limit_overrides):
    return hooks.within(
        Actor(CUSTOMER, account, networks=("private",), limits=limits.CustomerLimits(**limit_overrides))
    )


def catch_error(error_type, method, *args, **options):
    with pytest.raises(error_type) as caught:
        method(*args, **options)
    return caught.value


def test_concurrent_creates_do_not_exceed_endpoint_limit(hooks):
    noisy = create_customer_client(hooks)
    hooks.initialize_store()
    with ThreadPoolExecutor(10) as executor:
        errors = [future.exception() for future in [executor.submit(noisy.endpoints.create, URL) for _ in range(30)]]

    assert [error.code for error in errors if error] == ["too_many_endpoints"] * 10
    create_customer_client(hooks, "quiet").endpoints.create(URL)
    extra = hooks.endpoints.create(URL, account="noisy")
    noisy.endpoints.delete(extra.id)
    catch_error(Conflict, noisy.endpoints.create, URL)
    noisy.endpoints.delete(noisy.endpoints.list()[0].id)
    noisy.endpoints.create(URL)


@pytest.mark.sqlite_only
def test_customer_pattern_limit_exempts_unchanged_operator_patterns(hooks):
    noisy = create_customer_client(hooks)
    patterns = [f"t.{index}" for index in range(101)]
    created = noisy.endpoints.create(URL, events=patterns[:100])

    assert catch_error(InvalidInput, noisy.endpoints.create, URL, events=",".join(patterns)).code == "too_many_patterns"
    assert catch_error(InvalidInput, noisy.endpoints.update, created.id, events=patterns).field == "events"
    hooks.endpoints.update(created.id, events=patterns)
    assert noisy.endpoints.update(created.id, events=patterns, name="kept").name == "kept"


def test_endpoint_test_rate_limit_is_per_account_across_clients_and_refills(db, timed_hooks, clock, receiver):
    noisy = create_customer_client(timed_hooks)
    quiet = create_customer_client(timed_hooks, "quiet")
    created = noisy.endpoints.create(receiver.url)
    for _ in range(20):
        noisy.endpoints.test(created.id)

    with Hookctl(db, clock=clock) as other:
        error = catch_error(RateLimited, create_customer_client(other).endpoints.test, created.id)

    assert (error.code, error.values, len(receiver.requests)) == ("rate_limited", {"retry_after": 3}, 20)
    assert (
        quiet.endpoints.test(quiet.endpoints.create(receiver.url).id).ok and timed_hooks.endpoints.test(created.id).ok
    )
    clock.advance_time(3)
    assert noisy.endpoints.test(created.id).ok
    catch_error(RateLimited, noisy.endpoints.test, created.id)


def test_all_challenge_triggers_share_one_rate_limit(timed_hooks, receiver):
    noisy = create_customer_client(timed_hooks, challenge=True).endpoints
    created = noisy.create(receiver.url)
    for _ in range(19):
        noisy.enable(created.id)

    catch_error(RateLimited, noisy.enable, created.id)
    catch_error(RateLimited, noisy.verify, created.id)
    catch_error(RateLimited, noisy.update, created.id, url=URL)
    catch_error(RateLimited, noisy.rotate_secret, created.id)
    catch_error(RateLimited, noisy.create, URL)
    assert [endpoint.url for endpoint in noisy.list()] == [receiver.url] and not receiver.requests
    noisy.disable(created.id)


@pytest.mark.sqlite_only
def test_replay_and_retry_are_rate_limited_but_cancel_is_not(timed_hooks):
    noisy = create_customer_client(timed_hooks)
    noisy.endpoints.create(URL)
    ids = [event.deliveries[0] for event in timed_hooks.emit_many([{"type": "a", "account": "noisy"}] * 101)]

    assert catch_error(InvalidInput, noisy.deliveries.retry, *ids).code == "too_large"
    noisy.deliveries.retry(*ids[:100])
    noisy.deliveries.cancel(all=True)
    catch_error(RateLimited, noisy.deliveries.replay, ids[0])
    for _ in range(5):
        noisy.deliveries.replay(all=True)
    catch_error(RateLimited, noisy.deliveries.replay, all=True)
    noisy.deliveries.replay(all=True, dry_run=True)


@pytest.mark.sqlite_only
def test_customer_is_limited_to_two_concurrent_requests(hooks, receiver):
    noisy = create_customer_client(hooks).endpoints
    created = noisy.create(receiver.url)
    receiver.set_responses(blocked_response := BlockedResponse())
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(noisy.test, created.id) for _ in range(2)]
        receiver.wait_for(2)
        codes = {catch_error(RateLimited, method, created.id).code for method in (noisy.test, noisy.verify)}
        blocked_response.open()

    assert (
        codes == {"too_many_in_progress"}
        and all(future.result().ok for future in futures)
        and noisy.test(created.id).ok
    )


@pytest.mark.sqlite_only
def test_challenge_interval_is_at_least_one_second(db, hooks):
    created = hooks.endpoints.create(URL, challenge=True, retry_schedule=[0] * 1000)
    stored_endpoint = endpoints.load_endpoint(Database(db), created.id)

    stored_endpoint.schedule_challenge(100.0)

    assert stored_endpoint.challenge_at == 101.0


def test_serve_applies_its_limits_to_customers(spawn):
    hooks = Hookctl()
    token = hooks.tokens.create(account="noisy").token
    trusted = hooks.endpoints.create(URL, account="noisy", allow_network="private")
    url = spawn(
        "serve", "--port", "0", "--max-endpoints", "2", "--challenge", "--allow-network", "private"
    ).wait_for_url()
    with httpx.Client(base_url=f"{url}/webhooks", headers={"authorization": f"Bearer {token}"}, trust_env=False) as api:
        created = api.post("/endpoints", json={"url": URL, "challenge": False}).json()
        third = api.post("/endpoints", json={"url": URL})
        renamed = api.patch(f"/endpoints/{trusted.id}", json={"name": "a", "url": URL}).json()
        moved = api.patch(f"/endpoints/{trusted.id}", json={"url": f"{URL}/new"}).json()
        *_, last_response = [api.patch(f"/endpoints/{created['id']}", json={"status": "enabled"}) for _ in range(30)]
        responses = [last_response, api.patch(f"/endpoints/{created['id']}", json={"status": "enabled"})]

    assert [future["disabled_reason"] for future in (created, renamed, moved)] == ["unverified", None, "unverified"]
    assert (third.status_code, third.json()["code"]) == (409, "too_many_endpoints")
    limited_response = next(response for response in responses if response.status_code == 429)
    assert limited_response.json()["code"] == "rate_limited" and 1 <= int(limited_response.headers["retry-after"]) <= 3


@pytest.mark.sqlite_only
def test_oversized_argument_is_rejected_before_parsing(hooks):
    endpoint_id = hooks.endpoints.create(URL).id
    filters = "account type resource since until status endpoint event cursor"
    calls = [
        *((hooks.deliveries.list, (), name) for name in filters.split()),
        *((hooks.emit, ("a",), name) for name in ("account", "resource", "key", "at", "data")),
        *((hooks.endpoints.create, (URL,), name) for name in ("account", "secret", "signing")),
        *((hooks.endpoints.rotate_secret, (endpoint_id,), name) for name in ("secret", "overlap")),
        *((lambda **fields: hooks.tokens.create(account="a", **fields), (), name) for name in ("name", "expires")),
        (hooks.emit, (), "type"),
        (hooks.endpoints.show, (), "endpoint"),
        (hooks.events.show, (), "event_id"),
        (hooks.deliveries.show, (), "delivery_id"),
        (hooks.tokens.revoke, (), "token_id"),
        (lambda event: hooks.events.send(event, endpoint=endpoint_id), (), "event"),
    ]
    for method, args, name in calls:
        error = catch_error(InvalidInput, method, *args, **{name: OVERSIZED_TEXT})
        assert error.field and "over the limit" in error.cause and len(str(error)) < 200, name
