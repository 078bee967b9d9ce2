"""Customer and viewer workflows in Chromium."""

import re
from datetime import datetime, timedelta

import msgspec
import pytest
from playwright.sync_api import expect
from standardwebhooks import Webhook

from support.portal import (
    BRAND,
    click_button,
    click_link,
    confirm_dialog,
    expect_text,
    expect_title,
    get_field,
    open_path,
    select_option,
)
from support.receiver import Response

SECRET_PATTERN = re.compile(r"^whsec_\S{20,}$")


@pytest.fixture
def page(installation, account, open_tab):
    return open_tab(installation.create_portal_link(account))


def get_rows(page):
    return page.get_by_role("row").filter(has=page.get_by_role("link"))


def test_customer_creates_an_endpoint_sends_a_test_and_rotates_the_secret(page, receiver):
    expect(page.get_by_role("banner")).to_contain_text(BRAND)
    click_link(page, "Add your first endpoint")
    get_field(page, "URL").fill(receiver.url)
    click_button(page, "Create endpoint")
    first_secret = page.get_by_text(SECRET_PATTERN).inner_text()
    expect_text(page, "from standardwebhooks import Webhook")

    page.reload()
    receiver.set_responses(Response(body=b"thank you"), Response(503, body=b"come back later"))
    select_option(page, "Event type", "order.created")
    assert first_secret not in page.content() + page.evaluate("JSON.stringify([history.state, {...sessionStorage}])")
    click_button(page, "Send test")
    expect_text(page, "thank you")
    assert Webhook(first_secret).verify(receiver.requests[0].body, receiver.requests[0].headers)["data"] == {
        "total": 4200
    }

    page.get_by_text("Rotate the secret").click()
    click_button(page, "Rotate secret")
    second_secret = page.get_by_text(SECRET_PATTERN).inner_text()
    expect_text(page, "An older secret also signs")
    confirm_dialog(page, "Stop it now")
    expect_text(page, "Only the newest secret signs now")
    click_button(page, "Send test")
    expect_text(page, "come back later")
    last_request = receiver.requests[1]
    assert Webhook(second_secret).verify(last_request.body, last_request.headers)
    assert (second_secret != first_secret, last_request.headers["webhook-signature"].count("v1,")) == (True, 1)


def test_every_setting_can_be_changed_preserved_and_cleared(installation, endpoint, page, receiver):
    def open_edit_form():
        click_link(page, "Edit")
        expect_title(page, "Edit endpoint")

    def save_form():
        click_button(page, "Save changes")
        expect_text(page, "Your changes were saved")
        return installation.hooks.endpoints.show(endpoint.id)

    def export_endpoint():
        document = msgspec.yaml.decode(installation.hooks.export(reveal=True))
        return next(settings for settings in document["endpoints"] if settings["account"] == endpoint.account)

    field_values = {
        "Name": "billing",
        "Filter": '{"data": {"total": {"$gte": 100}}}',
        "Headers": "X-Key: open-sesame",
        "Rate limit": "2.5",
        "Token URL": f"{receiver.origin}/token",
        "Client ID": "me",
        "Client secret": "open-barley",
    }
    open_path(page, f"/endpoints/{endpoint.id}")
    open_edit_form()
    page.get_by_text("More settings").click()
    page.get_by_role("radio", name="Only some").check()
    page.get_by_role("checkbox", name="order.created").check()
    select_option(page, "Body", "template")
    extra_values = {
        "URL": f"{receiver.url}/v2",
        "Other types or patterns": "invoice.*",
        "Template": '{"sum": "{data.total}"}',
    }
    for label, text in (field_values | extra_values).items():
        get_field(page, label).fill(text)
    saved_endpoint = save_form()
    assert (saved_endpoint.name, saved_endpoint.url, saved_endpoint.rate_limit) == (
        "billing",
        f"{receiver.url}/v2",
        2.5,
    )
    assert set(saved_endpoint.events) == {"order.created", "invoice.*"}
    exported_settings = export_endpoint()
    assert (exported_settings["headers"], exported_settings["oauth2"]["client_secret"]) == (
        {"X-Key": "open-sesame"},
        "open-barley",
    )
    assert "$gte" in saved_endpoint.filter and "{data.total}" in saved_endpoint.body

    open_edit_form()
    assert not re.search("open-sesame|open-barley", page.content())
    save_form()
    assert export_endpoint() == exported_settings

    open_edit_form()
    for label in field_values:
        get_field(page, label).clear()
    page.get_by_role("radio", name="All events").check()
    select_option(page, "Body", "envelope")
    saved_endpoint = save_form()
    assert not any(
        [
            saved_endpoint.name,
            saved_endpoint.filter,
            saved_endpoint.headers,
            saved_endpoint.rate_limit,
            saved_endpoint.oauth2,
        ]
    )
    assert (saved_endpoint.events, saved_endpoint.body) == (("*",), "envelope")


def test_validation_error_is_shown_at_its_field_and_preserves_the_input(installation, account, page, receiver):
    valid_values = {"URL": receiver.url, "Name": "mine", "Filter": "", "Headers": "X-A: b", "Rate limit": "3"}
    invalid_values = {"URL": "ftp://x", "Filter": '{"data": {"$near": 1}}', "Headers": "no colon", "Rate limit": "fast"}
    invalid_values |= {"Name": "x" * 300, "Signing secret": "short"}
    click_link(page, "Add your first endpoint")
    page.get_by_text("More settings").click()
    for label, text in valid_values.items():
        get_field(page, label).fill(text)

    for label, text in invalid_values.items():
        (invalid_field := get_field(page, label)).fill(text)
        click_button(page, "Create endpoint")
        expect(invalid_field).to_have_accessible_error_message(re.compile(r"\w+ \w+"))
        expect(invalid_field).to_be_focused()
        expected_values = valid_values | {label: text}
        assert {
            field_label: get_field(page, field_label).input_value() for field_label in expected_values
        } == expected_values
        invalid_field.fill(valid_values.get(label, ""))

    assert not installation.hooks.endpoints.list(account=account)


def test_locked_fields_cannot_be_changed(installation, endpoint, page):
    installation.hooks.endpoints.update(
        endpoint.id, locked=["url", "events", "secret"], events=["order.*"], rate_limit=5
    )
    open_path(page, f"/endpoints/{endpoint.id}/edit")
    for control in (
        get_field(page, "URL"),
        get_field(page, "Rate limit"),
        page.get_by_role("radio", name="All events"),
    ):
        expect(control).to_be_disabled()

    get_field(page, "URL").evaluate("input => { input.closest('fieldset').disabled = false; input.value += '/other'; }")
    click_button(page, "Save changes")
    expect(get_field(page, "URL")).to_have_accessible_error_message(re.compile("locked"))

    page.reload()
    get_field(page, "Name").fill("renamed")
    click_button(page, "Save changes")
    expect_text(page, "The secret is managed for you")
    saved_endpoint = installation.hooks.endpoints.show(endpoint.id)
    assert (saved_endpoint.name, saved_endpoint.url, saved_endpoint.events, saved_endpoint.rate_limit) == (
        "renamed",
        endpoint.url,
        ("order.*",),
        5,
    )


def test_filter_preview_uses_only_the_events_of_the_account(installation, account, page):
    for total in (5, 500):
        installation.hooks.emit("order.created", {"total": total}, account=account, resource=f"worth_{total}")
    installation.hooks.emit("order.created", {"total": 900}, account="stranger")
    click_link(page, "Add your first endpoint")

    get_field(page, "Filter").fill('{"data": {"total": {"$gte": 100}}}')
    click_button(page, "Try it on recent events")

    expect_text(page, "1 of the last 2 events")
    expect(page.get_by_role("row", name="worth_500")).to_contain_text("Passes")


def test_failed_delivery_is_explained_and_recovered(installation, account, endpoint, page, receiver):
    receiver.set_responses(Response(410, body=b"moved away"), 200)
    failed_delivery = installation.emit_event(account)
    installation.run_worker()
    open_path(page, f"/deliveries/{failed_delivery.id}")
    expect_text(page, "moved away")
    expect_text(page, "unless you replay it")

    click_link(page, "orders")
    expect_text(page, "never arrived")
    expect(page.get_by_role("img", name="Last day: 0 attempts succeeded and 1 failed")).to_be_visible()
    confirm_dialog(page, "Recover")
    expect_text(page, "replaying 1 that had failed")
    installation.run_worker()

    assert [request.json["id"] for request in receiver.requests] == [failed_delivery.event] * 2


def test_customer_disables_enables_and_deletes_an_endpoint(installation, account, endpoint, page):
    open_path(page, f"/endpoints/{endpoint.id}")
    click_button(page, "Disable")
    click_button(page, "Enable")
    expect_text(page, "Enabled.")
    click_button(page, "Delete")
    click_button(page.get_by_role("dialog"), "Cancel")
    assert installation.hooks.endpoints.show(endpoint.id).status == "enabled"

    confirm_dialog(page, "Delete")

    expect_text(page, "No endpoints yet")
    assert not installation.hooks.endpoints.list(account=account)


def test_customer_retries_cancels_downloads_and_replays_a_delivery(installation, account, endpoint, page, receiver):
    receiver.set_responses(Response(500, body=b"first reply"), Response(502, body=b"second reply"), 200)
    delivery = installation.emit_event(account)
    installation.run_worker()
    open_path(page, f"/deliveries/{delivery.id}")
    expect_text(page, "The next attempt is due")

    click_button(page, "Retry now")
    expect_text(page, "tried again now")
    installation.run_worker()
    expect_text(page, "second reply")  # appears through the automatic refresh
    expect_text(page, "first reply")
    confirm_dialog(page, "Cancel delivery")
    expect_text(page, "Cancelled")
    with page.expect_download() as download:
        click_link(page, "Download the body")
    assert download.value.path().read_bytes() == receiver.requests[0].body
    click_button(page, "Replay")
    expect_text(page, "This is the replay")

    [replay] = installation.hooks.deliveries.list(account=account, status="pending")
    assert (replay.replay_of, page.url.rpartition("/")[2]) == (delivery.id, replay.id)


def test_delivery_list_supports_search_pagination_refresh_and_bulk_replay(
    installation, account, endpoint, page, receiver
):
    def assert_search_count(label, text, expected_count):
        open_path(page, "/deliveries?")
        page.get_by_role("search").get_by_label(label).fill(text)
        click_button(page, "Search")
        page.get_by_role("link", name="Clear").wait_for()
        expect(get_rows(page)).to_have_count(expected_count)

    installation.hooks.emit_many({"type": "order.created", "data": {}, "account": account} for _ in range(25))
    paid = [installation.emit_event(account, "invoice.paid", resource=f"inv_{number}") for number in range(3)]
    installation.run_worker()
    click_link(page, "Deliveries")
    expect(get_rows(page)).to_have_count(25)
    expect_text(page, installation.emit_event(account).id)  # appears through the automatic refresh
    click_link(page, "Older")
    expect(get_rows(page)).to_have_count(4)
    select_option(page, "Status", "pending")
    click_button(page, "Search")
    expect(get_rows(page)).to_have_count(1)

    for text in (paid[0].id, paid[0].event, "inv_0"):
        assert_search_count("ID or resource", text, 1)
        expect_text(page, paid[0].id)
    assert_search_count("From", f"{datetime.now() + timedelta(hours=2):%Y-%m-%dT%H:%M}", 0)
    assert_search_count("Type", "invoice.*", 3)

    click_button(page, re.compile("Replay all that match"))
    expect_text(page, "3 deliveries")
    assert not installation.hooks.deliveries.list(account=account, type="invoice.*", status="pending")
    click_button(page, "Replay 3")
    expect_text(page, "Replaying 3 deliveries")
    replays = installation.hooks.deliveries.list(account=account, status="pending")
    assert {delivery.replay_of for delivery in replays} == {None, *(delivery.id for delivery in paid)}


def test_catalogue_shows_descriptions_and_example(page):
    click_link(page, "Catalogue")
    click_link(page, "order.created")

    for text in ("In cents.", "An order was placed.", '"total": 4200'):
        expect_text(page, text)


def test_viewer_sees_every_page_without_write_controls(installation, account, endpoint, open_tab, receiver):
    receiver.set_responses(410)
    delivery = installation.emit_event(account)
    installation.run_worker()
    page = open_tab(installation.create_portal_link(account, read_only=True))
    expect(page.get_by_role("banner")).to_contain_text("Read-only")

    for path in ("/endpoints", f"/endpoints/{endpoint.id}", "/deliveries", f"/deliveries/{delivery.id}"):
        open_path(page, path)
        expect_text(page, "orders")
        assert set(page.get_by_role("button").all_inner_texts()) <= {"Sign out", "Search"}, path
        expect(page.get_by_role("link", name=re.compile("Add|Edit|Inbox|Overview"))).to_have_count(0)

    open_path(page, f"/endpoints/{endpoint.id}/edit")
    expect_title(page, "cannot be shown")


def test_portal_is_usable_with_only_the_keyboard(installation, account, page, receiver):
    def focus_with_tab_key(control):
        control.wait_for()
        for _ in range(40):
            page.keyboard.press("Tab")
            if control.evaluate("it => it === document.activeElement"):
                style = control.evaluate("it => [getComputedStyle(it).outlineStyle, getComputedStyle(it).boxShadow]")
                assert style != ["none", "none"], "the focus indicator is not visible"
                return
        pytest.fail(f"40 Tab presses did not focus {control}")

    def activate_control(role, name, container=page):
        focus_with_tab_key(container.get_by_role(role, name=name, exact=True))
        page.keyboard.press("Enter")

    activate_control("link", "Add your first endpoint")
    expect(page.get_by_role("heading", name="Add endpoint")).to_be_focused()
    focus_with_tab_key(get_field(page, "URL"))
    page.keyboard.insert_text(receiver.url)
    focus_with_tab_key(page.get_by_role("radio", name="All events"))
    page.keyboard.press("ArrowDown")
    focus_with_tab_key(page.get_by_role("checkbox", name="order.created"))
    page.keyboard.press("Space")
    activate_control("button", "Create endpoint")
    activate_control("button", "Send test")
    expect_text(page, "The test arrived")
    assert [endpoint.events for endpoint in installation.hooks.endpoints.list(account=account)] == [("order.created",)]
    activate_control("button", "Delete")
    activate_control("button", "Delete", page.get_by_role("dialog"))
    expect(page.get_by_role("status")).to_have_text("The endpoint was deleted.")
