"""Model-based test: random operation sequences, compared with a minimal reference model."""

import itertools
from dataclasses import dataclass
from datetime import UTC, datetime

import httpx
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from standardwebhooks import Webhook

from hookctl import HookctlError
from support.counts import find_count_mismatches
from support.faults import fetch_rows

RETRY_SCHEDULE = (10, 100)
OVERLAP_SECONDS = 50
INFINITY = float("inf")

endpoint_indexes = st.integers(0, 1)
delivery_indexes = st.integers(0, 99)
url_counter = itertools.count()
account_names = (f"account{number}" for number in itertools.count())


@dataclass
class EndpointModel:
    id: str
    secrets: dict  # maps each secret to its expiry time
    enabled: bool = True
    verified: bool = True  # also true if no challenge is required
    challenges: int = 0
    challenge_at: float = 0

    def reset_challenges(self):
        self.challenges = self.challenge_at = 0


@dataclass
class DeliveryModel:
    endpoint: EndpointModel
    event: str
    due: float
    state: str = "pending"
    attempts: int = 0

    @property
    def status(self):
        return (
            "held" if self.state == "pending" and not (self.endpoint.enabled and self.endpoint.verified) else self.state
        )


class SenderStateMachine(RuleBasedStateMachine):
    """Each run uses its own account in a shared store."""

    def __init__(self, db, hooks, clock, receiver):
        super().__init__()
        self.db = db
        self.url = receiver.url
        self.hooks = hooks
        self.clock = clock
        self.account = next(account_names)
        created_endpoints = [
            hooks.endpoints.create(receiver.url, account=self.account, retry_schedule=RETRY_SCHEDULE) for _ in range(2)
        ]
        self.endpoints = [EndpointModel(endpoint.id, {endpoint.secret: INFINITY}) for endpoint in created_endpoints]
        self.deliveries = {}
        self.bodies = {}
        self.keys = {}
        self.sequence = 0

    def teardown(self):
        for endpoint in self.endpoints:
            self.hooks.endpoints.delete(endpoint.id)

    def select_delivery(self, index):
        return list(self.deliveries.items())[index % len(self.deliveries)]

    @rule(key=st.sampled_from([None, None, "a", "b"]))
    def emit_event(self, key):
        event = self.hooks.emit("a.b", account=self.account, key=key)
        assert event.duplicate == (key in self.keys)
        if event.duplicate:
            assert event.id == self.keys[key]
            return
        self.sequence += 1
        assert event.sequence == self.sequence
        if key:
            self.keys[key] = event.id
        by_endpoint = {self.hooks.deliveries.show(delivery).endpoint: delivery for delivery in event.deliveries}
        for endpoint in self.endpoints:
            self.deliveries[by_endpoint[endpoint.id]] = DeliveryModel(endpoint, event.id, self.clock.now)

    @precondition(lambda self: self.deliveries)
    @rule(
        delay_seconds=st.sampled_from([0, 9, 10, 100]),
        status_code=st.sampled_from([500, 500, 429, 200, 404, 410]),
        is_proof_valid=st.booleans(),
    )
    def run_delivery(self, delay_seconds, status_code, is_proof_valid):
        self.clock.advance_time(delay_seconds)
        sent_requests = []
        challenged_endpoints = []

        def handle_request(request):
            if not (challenge := request.headers.get("webhook-challenge")):
                sent_requests.append(request)
                return httpx.Response(status_code)
            challenged_endpoints.append(endpoint := self.endpoints[int(request.url.path.split("/")[-1])])
            proof = Webhook([*endpoint.secrets][-1]).endpoint_verification_response(challenge)
            return httpx.Response(200, headers={"webhook-challenge-response": proof if is_proof_valid else "v1,no"})

        self.hooks.deliver(transport=httpx.MockTransport(handle_request))

        unverified = [endpoint for endpoint in self.endpoints if endpoint.enabled and not endpoint.verified]
        expected = [endpoint.id for endpoint in unverified if endpoint.challenge_at <= self.clock.now]
        assert sorted(endpoint.id for endpoint in challenged_endpoints) == sorted(expected)
        for endpoint in challenged_endpoints:
            endpoint.verified = is_proof_valid
            endpoint.challenge_at = self.clock.now + (*RETRY_SCHEDULE, INFINITY)[endpoint.challenges]
            endpoint.challenges += 1

        due = {
            delivery_id: delivery
            for delivery_id, delivery in self.deliveries.items()
            if delivery.status == "pending" and delivery.due <= self.clock()
        }
        ids = [request.headers["webhook-id"] for request in sent_requests]
        assert len(set(ids)) == len(ids) and set(ids) <= due.keys()
        if status_code == 410:  # the first 410 disables the endpoint
            assert {due[delivery_id].endpoint.id for delivery_id in ids} == {
                delivery.endpoint.id for delivery in due.values()
            }
        else:
            assert set(ids) == due.keys()
        for delivery_id, request in zip(ids, sent_requests, strict=True):
            self.check_request(due[delivery_id], request)
            self.apply_response(due[delivery_id], status_code)

    def check_request(self, delivery, request):
        assert self.bodies.setdefault(delivery.event, request.content) == request.content
        active_secrets = [
            secret for secret, expires_at in delivery.endpoint.secrets.items() if expires_at > self.clock.now
        ]
        delivery_id = request.headers["webhook-id"]
        signed_at = datetime.fromtimestamp(self.clock.now, UTC)
        expected = [Webhook(secret).sign(delivery_id, signed_at, request.content.decode()) for secret in active_secrets]
        assert sorted(request.headers["webhook-signature"].split(" ")) == sorted(expected)

    def apply_response(self, delivery, status_code):
        delivery.attempts += 1
        delivery.endpoint.enabled &= status_code != 410
        if status_code in (200, 404, 410):
            delivery.state = "delivered" if status_code == 200 else "failed"
        elif delivery.attempts > len(RETRY_SCHEDULE):
            delivery.state = "abandoned"
        else:
            delivery.due = self.clock.now + RETRY_SCHEDULE[delivery.attempts - 1]

    def call_operation(self, operation, delivery_id, *, allowed):
        if allowed:
            return operation(delivery_id)
        with pytest.raises(HookctlError):
            operation(delivery_id)
        return []

    @precondition(lambda self: self.deliveries)
    @rule(index=delivery_indexes)
    def replay_delivery(self, index):
        delivery_id, original = self.select_delivery(index)
        for replay in self.call_operation(
            self.hooks.deliveries.replay, delivery_id, allowed=original.state != "pending"
        ):
            assert replay.id not in self.deliveries and replay.replay_of == delivery_id
            self.deliveries[replay.id] = DeliveryModel(original.endpoint, original.event, self.clock.now)

    @precondition(lambda self: self.deliveries)
    @rule(index=delivery_indexes)
    def retry_delivery(self, index):
        delivery_id, delivery = self.select_delivery(index)
        if self.call_operation(self.hooks.deliveries.retry, delivery_id, allowed=delivery.status == "pending"):
            delivery.due = min(delivery.due, self.clock.now)

    @precondition(lambda self: self.deliveries)
    @rule(index=delivery_indexes)
    def cancel_delivery(self, index):
        delivery_id, delivery = self.select_delivery(index)
        if self.call_operation(self.hooks.deliveries.cancel, delivery_id, allowed=delivery.state == "pending"):
            delivery.state = "cancelled"

    @rule(index=endpoint_indexes, enabled=st.booleans())
    def set_enabled(self, index, enabled):
        endpoint = self.endpoints[index]
        (self.hooks.endpoints.enable if enabled else self.hooks.endpoints.disable)(endpoint.id)
        endpoint.enabled = enabled
        endpoint.reset_challenges()

    @rule(index=endpoint_indexes, challenge=st.booleans())
    def change_url(self, index, challenge):
        endpoint = self.endpoints[index]
        self.hooks.endpoints.update(endpoint.id, url=f"{self.url}/{next(url_counter)}/{index}", challenge=challenge)
        endpoint.verified = not challenge
        endpoint.reset_challenges()

    @rule(index=endpoint_indexes, overlap=st.sampled_from([OVERLAP_SECONDS, 0]))
    def rotate_secret(self, index, overlap):
        endpoint = self.endpoints[index]
        new_secret = self.hooks.endpoints.rotate_secret(endpoint.id, overlap=overlap).secret
        overlapping_secrets = {
            old_secret: min(expires_at, self.clock.now + overlap)
            for old_secret, expires_at in endpoint.secrets.items()
            if overlap
        }
        endpoint.secrets = overlapping_secrets | {new_secret: INFINITY}
        endpoint.reset_challenges()

    @invariant()
    def assert_due_at_is_earliest_due_time(self):
        earliest_due_times = {}
        for delivery in sorted(self.deliveries.values(), key=lambda delivery: delivery.due):
            if delivery.state == "pending":
                earliest_due_times.setdefault(delivery.endpoint.id, delivery.due)
        assert (
            dict(fetch_rows(self.db, "SELECT id, due_at FROM endpoints WHERE due_at IS NOT NULL")) == earliest_due_times
        )

    @invariant()
    def assert_counts_match(self):
        assert not find_count_mismatches(self.db)

    @invariant()
    def assert_store_matches_model(self):
        stored = self.hooks.deliveries.list(account=self.account, limit=0)
        assert {delivery.id: (delivery.status, delivery.attempt_count) for delivery in stored} == {
            delivery_id: (delivery.status, delivery.attempts) for delivery_id, delivery in self.deliveries.items()
        }
        newest = {
            (delivery.endpoint.id, delivery.event): delivery_id for delivery_id, delivery in self.deliveries.items()
        }
        dead = {
            delivery_id
            for delivery_id in newest.values()
            if self.deliveries[delivery_id].state in ("failed", "abandoned")
        }
        assert {
            delivery.id for delivery in self.hooks.deliveries.list(account=self.account, dead=True, limit=0)
        } == dead


def test_sender_matches_the_reference_model(db, timed_hooks, clock, receiver):
    run_state_machine_as_test(
        lambda: SenderStateMachine(db, timed_hooks, clock, receiver),
        settings=settings(max_examples=15, stateful_step_count=30),
    )
