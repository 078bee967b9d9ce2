"""An auto-refreshing page reports stale data, and every fetch has a timeout."""

import pytest
from playwright.sync_api import expect

from support.portal import click_button, click_link, expect_text, expect_title, get_field

REFRESH_MS = 2500


def open_with_fake_clock(open_tab, link):
    page = open_tab(link)
    page.clock.install()
    page.reload()
    page.locator("main[data-title]").wait_for()
    return page


def get_stale_notice(page):
    return page.get_by_role("alert").filter(has_text="Not updated since")


def test_the_overview_reports_that_the_console_has_stopped(installation, open_tab):
    console = installation.start("ui", "--port", 0, "--no-open")
    page = open_with_fake_clock(open_tab, console.wait_for_output(r"(http://\S+#link=\S+)\n")[1])
    expect(get_stale_notice(page)).to_be_hidden()

    console.stop()
    page.clock.fast_forward(REFRESH_MS)

    expect(get_stale_notice(page)).to_contain_text("The server cannot be reached")


@pytest.mark.parametrize(
    ("response", "expected_reason"),
    [
        ({"status": 502, "body": "Bad Gateway"}, "502"),
        ({"status": 200, "body": "<h1>Sign in to the proxy</h1>"}, "not a portal page"),
        (None, "did not respond within 10 seconds"),
    ],
)
def test_stale_notice_is_shown_until_a_refresh_succeeds(
    installation, account, endpoint, open_tab, response, expected_reason
):
    installation.emit_event(account)
    page = open_with_fake_clock(open_tab, installation.create_portal_link(account))
    click_link(page, "orders")
    expect_title(page, "orders")
    page.route("**/pages/**", lambda route: response and route.fulfill(**response))

    with page.expect_request("**/pages/**"):
        page.clock.fast_forward(REFRESH_MS)
    if response is None:
        page.clock.fast_forward(10_000)

    expect(get_stale_notice(page)).to_contain_text(expected_reason)
    times = page.locator("main time").all_text_contents()
    page.clock.fast_forward("05:00")
    assert page.locator("main time").all_text_contents() == times != []

    page.unroute_all(behavior="ignoreErrors")
    page.keyboard.press("Shift")  # an idle page refreshes less often
    page.clock.run_for(13_000)
    expect(get_stale_notice(page)).to_be_hidden()


def test_a_submission_times_out_and_keeps_the_form(installation, account, open_tab):
    page = open_with_fake_clock(open_tab, installation.create_portal_link(account))
    click_link(page, "Add your first endpoint")
    get_field(page, "Name").fill("typed")
    page.route("**/pages/endpoints", lambda route: None)

    with page.expect_request("**/pages/endpoints"):
        click_button(page, "Create endpoint")
    page.clock.fast_forward("05:00")

    expect_text(page, "may or may not have taken effect")
    expect(get_field(page, "Name")).to_have_value("typed")
