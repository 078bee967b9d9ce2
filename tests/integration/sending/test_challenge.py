"""The endpoint ownership challenge, answered with the Standard Webhooks library."""

import pytest
from standardwebhooks import Webhook, WebhookAsymmetric

from hookctl import Conflict
from support.receiver import Response
from support.sending import deliver_event, get_error_output

DAY = 86400


def build_challenge_handler(verifier):
    """Return a handler that verifies requests and answers challenges with `verifier`."""

    def handle_request(request):
        verifier.verify(request.body, dict(request.headers))
        if challenge := request.headers["webhook-challenge"]:
            return Response(200, {"webhook-challenge-response": verifier.endpoint_verification_response(challenge)})
        return 200

    return handle_request


def list_request_kinds(receiver):
    return [
        (request.path, "challenge" if request.headers["webhook-challenge"] else "event")
        for request in receiver.requests
    ]


@pytest.mark.parametrize("signing", ["hmac", "ed25519"])
def test_deliveries_are_held_until_worker_completes_challenge(hooks, receiver, signing):
    created = hooks.endpoints.create(receiver.url, challenge=True, signing=signing)
    receiver.set_responses(
        build_challenge_handler(
            WebhookAsymmetric(created.id, [created.public_key]) if created.public_key else Webhook(created.secret)
        )
    )
    assert (created.status, created.disabled_reason, hooks.emit("invoice.paid").held) == ("disabled", "unverified", 1)

    assert hooks.deliver().delivered == 1

    assert list_request_kinds(receiver) == [("/hooks", "challenge"), ("/hooks", "event")]
    assert hooks.endpoints.show(created.id).verified


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (200, "no webhook-challenge-response header"),
        (404, "404"),
        (b"", "no reply"),
        (Response(200, {"webhook-challenge-response": "v1,é"}), "not made with this endpoint's key"),
        (
            lambda request: Response(200, {"webhook-challenge-response": request.headers["webhook-challenge"]}),
            "not made with",
        ),
    ],
)
def test_invalid_challenge_response_holds_deliveries_and_reports_cause(cli, hooks, receiver, response, cause):
    hooks.endpoints.create(receiver.url, name="billing", challenge=True)
    receiver.set_responses(response)

    assert deliver_event(hooks).status == "held"
    assert cause in cli("endpoints", "show", "billing").stdout
    assert cause in get_error_output(cli("endpoints", "verify", "billing", code=1))
    assert list_request_kinds(receiver) == [("/hooks", "challenge")] * 2
    assert len({request.headers["webhook-challenge"] for request in receiver.requests}) == 2


def test_verify_command_runs_challenge_immediately(db, cli, receiver):
    created = cli.run_json("endpoints", "create", receiver.url, "--challenge")
    receiver.set_responses(build_challenge_handler(Webhook(created["secret"])))

    verified = cli.run_json("endpoints", "verify", created["id"])

    assert (verified["status"], verified["verified"]) == ("enabled", True)


def test_only_url_change_triggers_new_challenge(hooks, receiver):
    created = hooks.endpoints.create(f"{receiver.origin}/old?token=hunter2#top", challenge=True)
    receiver.set_responses(build_challenge_handler(Webhook(created.secret)))
    hooks.endpoints.verify(created.id)

    assert hooks.endpoints.update(created.id, url=created.url, timeout="5s").status == "enabled"
    assert hooks.endpoints.update(created.id, url=f"{receiver.origin}/new").disabled_reason == "unverified"

    assert deliver_event(hooks).status == "delivered"
    assert list_request_kinds(receiver)[1:] == [("/new", "challenge"), ("/new", "event")]


def test_challenge_retries_follow_retry_schedule_until_exhausted(timed_hooks, clock, receiver):
    created = timed_hooks.endpoints.create(receiver.url, challenge=True, retry_schedule="1m,1h")
    request_counts = []
    for delay_seconds in 0, 59, 1, 3600, 30 * DAY:
        clock.advance_time(delay_seconds)
        timed_hooks.deliver()
        request_counts.append(len(receiver.requests))
    assert request_counts == [1, 1, 2, 3, 3]

    assert (
        timed_hooks.endpoints.enable(created.id).disabled_reason == "unverified"
    )  # enabling does not bypass the challenge
    timed_hooks.deliver()

    assert len(receiver.requests) == 4


@pytest.mark.sqlite_only
def test_disabling_challenge_releases_held_deliveries(timed_hooks, receiver):
    created = timed_hooks.endpoints.create(receiver.url, challenge=True)
    assert deliver_event(timed_hooks).status == "held"

    timed_hooks.endpoints.update(created.id, challenge=False)

    assert timed_hooks.deliver().delivered == 1


@pytest.mark.sqlite_only
def test_successful_challenge_does_not_enable_endpoint_disabled_by_operator(hooks, receiver):
    created = hooks.endpoints.create(receiver.url, challenge=True)
    receiver.set_responses(build_challenge_handler(Webhook(created.secret)))
    hooks.endpoints.disable(created.id)

    assert hooks.endpoints.verify(created.id).disabled_reason == "operator"
    assert hooks.endpoints.enable(created.id).status == "enabled"


@pytest.mark.sqlite_only
def test_challenge_response_from_old_url_does_not_verify_new_url(hooks, receiver):
    created = hooks.endpoints.create(receiver.url, challenge=True)

    def change_url_then_respond(request):
        hooks.endpoints.update(created.id, url=f"{receiver.origin}/new")
        return build_challenge_handler(Webhook(created.secret))(request)

    receiver.set_responses(change_url_then_respond)

    with pytest.raises(Conflict, match="changed meanwhile"):
        hooks.endpoints.verify(created.id)
    assert not hooks.endpoints.show(created.id).verified
