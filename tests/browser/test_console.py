"""The operator console, and the accessibility, layout and escaping of every page."""

import json
import re

import httpx
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from standardwebhooks import Webhook

from support.listener import SECRET, post_request, sign_headers
from support.portal import (
    ORDER,
    Installation,
    click_button,
    click_link,
    expect_text,
    expect_title,
    get_field,
    open_path,
)
from support.receiver import Response

XSS_PAYLOAD = "</textarea></pre>'\"><img/src=x/onerror=alert(1)><xss>{{7*7}}" + "W" * 60
XSS_NAME = XSS_PAYLOAD.replace("/", " ")
DISPLAY_MODES = [("light", 1200), ("dark", 360)]


def start_listener(installation, application):
    """Start a listener that forwards to `application`, and return the process and its port."""
    listener = installation.start(
        "listen", "--host", "127.0.0.1", "--port", 0, "--secret", SECRET, "--forward", application.url
    )
    return listener, httpx.URL(listener.wait_for_url()).port


def assert_page_is_valid(page):
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    for scheme, width in DISPLAY_MODES:
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        violations = page.evaluate("axe.run({resultTypes: ['violations'], preload: false}).then(it => it.violations)")
        assert [(violation["id"], violation["nodes"][0]["html"]) for violation in violations] == [], (page.url, scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url
    assert page.locator("xss, img[src^=x], [onerror]").count() == 0, page.url


def test_console_requires_its_own_link_and_host_header(installation):
    link = installation.create_console_link()
    base, _, token = link.partition("#link=")
    customer_token = installation.create_portal_link("acme").partition("#link=")[2]

    def sign_in(token, **headers):
        return httpx.post(f"{base}sign-in", headers={"authorization": f"Bearer {token}", **headers}, verify=False)

    assert httpx.get(f"{base}pages/overview").status_code == 401
    assert sign_in(customer_token).status_code == 401
    for host in ("rebound.test", "localhost.rebound.test:8071", "localhost:1@rebound.test"):
        assert sign_in(token, host=host).status_code == 403, host
    assert [sign_in(token).status_code for _ in range(2)] == [200, 401]


def test_operator_accesses_every_account_and_can_edit_locked_fields(
    installation, account, endpoint, open_tab, receiver
):
    installation.hooks.endpoints.update(endpoint.id, name="the-worst", locked=["url"])
    receiver.set_responses(500)
    installation.emit_event(account)
    installation.run_worker()
    page = open_tab(installation.create_console_link())
    expect_title(page, "Overview")

    click_link(page, "the-worst")
    click_link(page, "Edit")
    get_field(page, "URL").fill(f"{receiver.url}/moved")
    click_button(page, "Save changes")
    expect_text(page, "Your changes were saved")
    assert installation.hooks.endpoints.show(endpoint.id).url == f"{receiver.url}/moved"

    open_path(page, "/endpoints/new")
    get_field(page, "Account").fill(account)
    get_field(page, "URL").fill(receiver.url)
    click_button(page, "Create endpoint")
    click_link(page, account)
    expect(page.get_by_role("row", name=account)).to_have_count(2)


def test_inbox_refreshes_automatically_and_replays_through_the_listener(installation, open_tab, receiver):
    receiver.set_responses(Response(body=b"reply one"), Response(body=b"reply two"), Response(body=b"reply three"))
    listener, port = start_listener(installation, receiver)
    page = open_tab(installation.create_console_link())
    click_link(page, "Inbox")
    expect_title(page, "Inbox")

    post_request(port, b'{"total":1}', sign_headers(b'{"total":1}', id="msg_original"), "/live")
    click_link(page, f":{port}/live")
    expect_text(page, "reply one")
    click_button(page, "Replay")
    expect_text(page, "Queued for the listener")
    receiver.wait_for(2)
    page.get_by_text("Edit and replay").click()
    get_field(page, "Body").fill('{"total": 2}')
    click_button(page, "Replay the copy")
    expect_text(page, "reply three")
    listener.stop()

    first, replayed, copy = receiver.requests
    assert (replayed.id, replayed.body) == (first.id, first.body)
    assert copy.id != first.id
    assert Webhook(SECRET).verify(copy.body, copy.headers) == {"total": 2}


@pytest.mark.timeout(300)  # axe is slow on a loaded machine
def test_every_page_is_accessible_fits_360_px_and_escapes_html(tmp_path, open_tab, receiver):
    with Installation(tmp_path) as installation:
        hooks = installation.hooks
        operator = open_tab(installation.create_console_link())
        customer = open_tab(installation.create_portal_link(XSS_PAYLOAD))
        for path in ("/endpoints", "/endpoints/new", "/deliveries", "/catalogue", "/deliveries/msg_x"):
            open_path(customer, path)
            assert_page_is_valid(customer)
        for path in ("/overview", "/inbox"):
            open_path(operator, path)
            assert_page_is_valid(operator)

        schema = {"properties": {XSS_PAYLOAD: {"type": "string", "description": XSS_PAYLOAD}}}
        hooks.types.add(
            "order.created", **ORDER | {"description": XSS_PAYLOAD, "schema": schema, "example": {"a": XSS_PAYLOAD}}
        )
        settings = {"name": XSS_NAME, "filter": {"resource": XSS_PAYLOAD}, "body": {XSS_PAYLOAD: "{data}"}}
        endpoint = hooks.endpoints.create(f"{receiver.url}/<xss>'\"{'w' * 90}", account=XSS_PAYLOAD, **settings)
        receiver.set_responses(200, Response(500, body=XSS_PAYLOAD.encode()))
        for _ in range(2):
            delivery = installation.emit_event(XSS_PAYLOAD, data={"note": XSS_PAYLOAD}, resource=XSS_PAYLOAD)
            installation.run_worker()
        _, port = start_listener(installation, receiver)
        body = json.dumps({"note": XSS_PAYLOAD}, indent=2).encode()
        post_request(port, body, sign_headers(body) | {"x-note": XSS_PAYLOAD}, "/<xss>{{7*7}}")
        [request] = hooks.inbox.list()

        paths_by_page = {
            customer: ["/endpoints", "/deliveries", f"/deliveries/{delivery.id}", "/catalogue"],
            operator: ["/overview", "/inbox", f"/inbox/{request.id}"],
        }
        paths_by_page[customer] += ["/catalogue/type?name=order.created", f"/endpoints/{endpoint.id}"]
        for page, paths in paths_by_page.items():
            for path in paths:
                open_path(page, path)
                expect(page.get_by_role("main")).to_contain_text("<xss>{{7*7}}")
                if path.startswith("/inbox/"):
                    page.get_by_text("Edit and replay").click()
                    expect(get_field(page, "Body")).to_have_value(body.decode())
                if path.startswith("/endpoints/"):
                    page.get_by_text("Rotate the secret").click()
                    click_button(page, "Rotate secret")
                    expect_text(page, "Copy the signing secret now")
                    click_button(page, "Send test")
                    expect(page.get_by_role("group", name="Reply")).to_have_text(XSS_PAYLOAD)
                assert_page_is_valid(page)

        click_link(customer, "Edit")
        expect(get_field(customer, "Name")).to_have_value(XSS_NAME)
        customer.get_by_role("radio", name="Only some").check()
        get_field(customer, "Headers").fill(f"{XSS_PAYLOAD}: x")
        click_button(customer, "Save changes")
        customer.get_by_role("alert").wait_for()
        assert_page_is_valid(customer)
        click_button(customer, "Try it on recent events")
        expect_text(customer, "2 of the last 2")
        assert_page_is_valid(customer)
        click_button(customer, "Sign out")
        expect_title(customer, "Your session has ended")
        assert_page_is_valid(customer)


def test_large_body_is_truncated_in_the_page_and_complete_in_the_download(installation, account, endpoint, open_tab):
    delivery = installation.emit_event(account, data={"lines": ["<" * 61] * 65_000})
    page = open_tab(installation.create_portal_link(account))

    open_path(page, f"/deliveries/{delivery.id}")

    expect(page.get_by_role("group", name="Body")).to_contain_text(re.compile("<<<.*…$", re.DOTALL))
    assert len(page.content()) < 100_000
    with page.expect_download() as download:
        click_link(page, "Download the body")
    assert download.value.path().read_bytes().count(b"<") == 61 * 65_000
