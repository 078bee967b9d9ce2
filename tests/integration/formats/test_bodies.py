"""The `body` setting, from configuration to the delivered request."""

import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from standardwebhooks import Webhook

from hookctl import Forbidden
from hookctl.core.roles import Actor, Role
from hookctl.sender.scheduling.scheduler import Scheduler
from support.receiver import Receiver
from support.sending import deliver_event, emit_deliveries, get_error_output
from support.settings import URL, write_sample_files


def test_signature_covers_rendered_body_and_retry_uses_updated_template(timed_hooks, clock, receiver):
    created = timed_hooks.endpoints.create(receiver.url, body="data")
    receiver.set_responses(500, 200)
    deliver_event(timed_hooks, data=b'{"total":19.90}')
    timed_hooks.endpoints.update(created.id, body={"sum": "{data.total}", "text": "{type}: {data.total}"})
    clock.advance_time(10)
    timed_hooks.deliver()

    first, second = receiver.requests
    assert (first.body, second.body) == (b'{"total":19.90}', b'{"sum":19.90,"text":"invoice.paid: 19.90"}')
    assert first.id == second.id


@pytest.mark.sqlite_only
@pytest.mark.parametrize("body", ["data", "slack", "discord", "cloudevents", '["{type}"]'])
def test_endpoint_test_is_rendered_and_signed_like_delivery(hooks, receiver, body):
    created = hooks.endpoints.create(receiver.url, body=body)
    assert hooks.endpoints.test(created.id).ok and deliver_event(hooks).status == "delivered"

    for request in receiver.requests:
        assert "account" not in Webhook(created.secret).verify(request.body, dict(request.headers))


@pytest.mark.sqlite_only
def test_cloudevents_sdk_parses_delivery_and_challenge_is_unformatted(hooks, receiver):
    hooks.endpoints.create(receiver.url, account="a b/c", body="cloudevents")
    delivery = deliver_event(hooks, data={"total": 5}, account="a b/c", resource="order_7")
    hooks.endpoints.update(delivery.endpoint, challenge=True)
    hooks.deliver()

    request, challenge = receiver.requests
    event = from_http_event(HTTPMessage(dict(request.headers), request.body))
    assert request.headers.get_all("content-type") == ["application/cloudevents+json"]
    assert (event.get_id(), event.get_type(), event.get_data()) == (delivery.event, "invoice.paid", {"total": 5})
    assert (event.get_source(), event.get_subject()) == ("/accounts/a%20b%2Fc", "order_7")
    assert int(event.get_extension("sequence")) == 1 and event.get_time().tzinfo
    assert (challenge.body, challenge.headers["content-type"]) == (b"{}", "application/json")


def test_oversized_body_is_dead_lettered_and_replayable_after_template_update(hooks, receiver):
    created = hooks.endpoints.create(receiver.url, body=["{data}"] * 60)
    dead_letter = deliver_event(hooks, data="x" * 100_000)
    assert dead_letter.status == "failed" and not receiver.requests
    assert "over the limit of 5 MiB" in hooks.endpoints.show(created.id).last_error

    hooks.endpoints.update(created.id, body=["{data}"])
    hooks.deliveries.replay(dead_letter.id)
    hooks.deliver()

    assert [request.json for request in receiver.requests] == [["x" * 100_000]]


@pytest.mark.sqlite_only
def test_slack_alert_lists_type_message_and_fields(hooks, receiver):
    created = hooks.endpoints.create(receiver.url, name="billing")
    receiver.set_responses(404)
    with Receiver() as slack:
        hooks.endpoints.create(slack.url, account="hookctl", body="slack")
        deliver_event(hooks)

    assert slack.requests[0].json["text"].splitlines() == [
        "hookctl: deliveries.dead",
        "default/billing has 1 new dead letter: 404 Not Found",
        f"endpoint: {created.id}",
        f"url: {receiver.url}",
    ]


def test_template_numbers_keep_precision_in_files(cli, tmp_path):
    (tmp_path / "body.json").write_text('{\n  "rate": 1.50,\n  "text": "${data.total}"\n}')
    expected = '{"rate":1.50,"text":"${data.total}"}'
    assert (
        cli.run_json("endpoints", "create", URL, "--name", "a", "--body", f"@{tmp_path}/body.json")["body"] == expected
    )

    document = f"endpoints:\n- name: a\n  url: {URL}\n  body:\n    rate: 1.50\n    text: $${{data.total}}\n"
    for text in document, cli("export").stdout:
        assert [change["action"] for change in cli.run_json("apply", "-", input=text)] == ["unchanged"]


def test_unquoted_yaml_placeholder_is_rejected(cli):
    document = f"endpoints:\n- name: a\n  url: {URL}\n  body:\n    total: {{data.total}}\n"
    assert "line 5" in get_error_output(cli("apply", "-", input=document, code=1))


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "operator_settings",
    [{"allow_network": "10.0.0.0/8"}, {"ca_file": "ca.pem"}, {"url": "http://localhost:1"}, {"locked": "body"}],
)
def test_body_is_locked_for_customer_when_endpoint_has_operator_settings(
    hooks, operator_settings, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_sample_files(tmp_path)
    customer = hooks.within(Actor(Role.CUSTOMER, "acme", networks=("192.168.0.0/16",)))
    created = customer.endpoints.create(URL, body="slack")
    customer.endpoints.update(created.id, body="data")
    hooks.endpoints.update(created.id, **operator_settings)

    with pytest.raises(Forbidden) as raised:
        customer.endpoints.update(created.id, body=["{id}"])

    assert (raised.value.code, raised.value.field) == ("locked", "body")
    assert customer.endpoints.update(created.id, body="data", name="new").body == "data"


@pytest.mark.sqlite_only
def test_only_expensive_templates_are_charged_to_account(hooks, receiver, monkeypatch):
    charged_accounts = []
    monkeypatch.setattr(
        Scheduler,
        "charge_cpu_time",
        lambda self, delivery, account, seconds: charged_accounts.append(account),
    )
    for account, body in ("plain", "envelope"), ("cheap", ["{id}"]), ("costly", ["{data}"] * 100):
        hooks.endpoints.create(receiver.url, account=account, body=body)
        emit_deliveries(hooks, 2, account=account)
    hooks.deliver()

    assert charged_accounts == ["costly"] * 2
