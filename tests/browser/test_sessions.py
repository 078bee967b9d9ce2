"""Sign-in, session lifetime and sign-out: in tabs, in an iframe and behind a reverse proxy."""

import shutil
import sqlite3
import time
from contextlib import closing

import httpx
import pytest
from playwright.sync_api import expect

from hookctl import Hookctl
from hookctl.core.errors import SessionEnded
from support.commands import Process
from support.manual import find_code_blocks
from support.network import find_free_port, wait_until
from support.portal import (
    BRAND,
    click_button,
    click_link,
    expect_text,
    expect_title,
    generate_account_name,
    get_field,
    get_link_token,
)
from support.receiver import Response

NGINX_CONFIG = """
daemon off; master_process off; pid {directory}/pid; events {{}}
http {{
  log_format with_referer '$request $http_referer';
  access_log {directory}/access.log with_referer;
  client_body_temp_path {directory}; proxy_temp_path {directory};
  fastcgi_temp_path {directory}; uwsgi_temp_path {directory}; scgi_temp_path {directory};
  server {{ listen 127.0.0.1:{port}; {location} }}
}}
"""


@pytest.fixture(scope="module")
def default_server_url(installation):
    """Start `serve` without `--frame-origin`, and return its URL."""
    return installation.start_server().wait_for_url()


def assert_return_link_is_shown(page, installation):
    expect_title(page, "Your session has ended")
    expect(page.get_by_role("link", name=f"Back to {BRAND}")).to_have_attribute(
        "href", f"{installation.site_url}/settings"
    )


def embed_portal(installation, link):
    """Serve the manual's iframe example for `link` from the operator's site."""
    html = find_code_blocks("docs/portal.md", "html")[0].replace("LINK", link)
    installation.site.set_responses(Response(headers={"content-type": "text/html"}, body=html.encode()))


def test_link_survives_a_scanner_is_single_use_and_is_not_logged(installation, account, endpoint, open_tab):
    link = installation.create_portal_link(account)
    assert httpx.get(link).status_code == httpx.head(link).status_code == 200

    page = open_tab(link, installation.site_url)
    expect_text(page, "orders")
    assert get_link_token(link) not in page.url
    page.reload()
    expect_text(page, "orders")
    assert_return_link_is_shown(open_tab(link), installation)

    session = page.evaluate("history.state.session")
    installation.site.set_responses(200)
    click_link(page, "Back")
    return_requests = wait_until(
        lambda: [request for request in installation.site.requests if request.path == "/settings"]
    )
    assert return_requests[-1].headers["referer"] is None
    log = installation.server.out + installation.server.err
    assert "/portal/sign-in" in log
    assert get_link_token(link) not in log and session not in log


def test_expired_link_shows_the_return_link(installation, account, open_tab):
    with Hookctl(installation.db, clock=lambda: time.time() - 3601) as past_hooks:
        link = past_hooks.portal.link(
            account=account, public_url=installation.url, return_url=f"{installation.site_url}/settings"
        )

    assert_return_link_is_shown(open_tab(link.url), installation)


@pytest.mark.parametrize("end_reason", ["revoked", "expired", "signed out"])
def test_ended_session_shows_the_return_link(installation, account, endpoint, open_tab, end_reason):
    page = open_tab(installation.create_portal_link(account))
    click_link(page, "Add endpoint")  # a page that does not refresh itself
    get_field(page, "URL").fill(endpoint.url)

    if end_reason == "revoked":
        installation.hooks.portal.revoke(account=account)
    elif end_reason == "expired":
        with closing(sqlite3.connect(installation.db, timeout=45)) as connection, connection:
            connection.execute("UPDATE tokens SET expires_at = expires_at - 8 * 3600 WHERE account = ?", [account])
    click_button(page, "Sign out" if end_reason == "signed out" else "Create endpoint")

    assert_return_link_is_shown(page, installation)
    page.reload()
    assert_return_link_is_shown(page, installation)
    assert len(installation.hooks.endpoints.list(account=account)) == 1


def test_two_tabs_have_independent_sessions(installation, account, open_tab, receiver):
    tabs = {name: open_tab(installation.create_portal_link(name)) for name in (account, generate_account_name())}

    for name, page in tabs.items():
        page.reload()
        click_link(page, "Add your first endpoint")
        get_field(page, "URL").fill(f"{receiver.url}/{name}")
        click_button(page, "Create endpoint")
        expect_text(page, "was created")
        assert [endpoint.url for endpoint in installation.hooks.endpoints.list(account=name)] == [
            f"{receiver.url}/{name}"
        ]
        click_button(page, "Sign out")
        expect_title(page, "Your session has ended")


@pytest.mark.parametrize("scenario", ["same document", "new document", "no storage", "from the first session"])
def test_sign_out_ends_every_session_of_the_tab(installation, account, open_tab, scenario):
    page = open_tab(installation.create_portal_link(account))
    if scenario == "no storage":
        page.add_init_script("Object.defineProperty(window, 'sessionStorage', {get() { throw new Error(); }})")
        page.reload()
    sessions = [page.evaluate("history.state.session")]
    if scenario == "new document":
        page.goto("about:blank")
    page.goto(installation.create_portal_link(second_account := generate_account_name()))
    expect(page.locator(".account")).to_have_text(second_account)
    sessions.append(page.evaluate("history.state.session"))
    if scenario == "no storage":
        page.reload()
    if scenario == "from the first session":
        page.go_back()
        expect(page.locator(".account")).to_have_text(account)

    click_button(page, "Sign out")

    expect_title(page, "Your session has ended")
    for session in sessions:
        with pytest.raises(SessionEnded):
            installation.hooks.portal.session(session)
    for _ in range(2 if scenario == "new document" else 1):
        page.go_forward() if scenario == "from the first session" else page.go_back()
    page.wait_for_function(
        "session => history.state.session === session", arg=sessions[scenario == "from the first session"]
    )
    expect_title(page, "Your session has ended")


def test_sign_out_ends_a_link_that_the_tab_could_not_redeem(installation, account, open_tab):
    page = open_tab(installation.create_portal_link(account))
    page.route("**/sign-in", lambda route: route.abort(), times=1)
    page.goto(link := installation.create_portal_link(generate_account_name()))
    expect_title(page, "This page cannot be shown")
    page.go_back()

    click_button(page, "Sign out")

    expect_title(page, "Your session has ended")
    with pytest.raises(SessionEnded):
        installation.hooks.portal.sign_in(get_link_token(link))


def test_portal_works_in_a_cross_site_iframe_without_cookies(installation, account, endpoint, open_tab):
    embed_portal(installation, installation.create_portal_link(account))
    page = open_tab(installation.site_url, installation.url)
    expect_text(page.frame_locator("iframe"), "orders")
    frame = page.frames[1]
    assert frame.evaluate("document.cookie = 'a=b; SameSite=None; Secure', document.cookie") == ""

    click_link(frame, "orders")
    click_button(frame, "Disable")
    expect_text(frame, "Its events are held")
    with frame.expect_navigation():
        frame.evaluate("location.reload()")
    click_button(frame, "Enable")

    expect_text(frame, "Enabled.")


@pytest.mark.parametrize("scenario", ["no origin is allowed", "another origin is allowed"])
def test_unlisted_origin_cannot_frame_the_portal(
    installation, account, default_server_url, open_tab, page_errors, scenario
):
    url, site = (
        (default_server_url, installation.site_url)
        if scenario == "no origin is allowed"
        else (installation.url, installation.site.origin)
    )
    embed_portal(installation, link := installation.create_portal_link(account, public_url=url))

    page = open_tab(site, url)

    wait_until(lambda: page.title() is not None and page_errors)  # `title()` makes Playwright dispatch events
    assert all("frame-ancestors" in error for error in page_errors)
    page_errors.clear()
    assert installation.hooks.portal.sign_in(get_link_token(link)), "the link must still be valid"


def test_portal_works_under_a_path_prefix_behind_nginx(
    require_dependency, installation, account, endpoint, open_tab, tmp_path
):
    nginx = require_dependency(shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), "nginx")
    location = find_code_blocks("docs/portal.md", "nginx")[0].replace("http://127.0.0.1:8070", installation.url)
    (tmp_path / "conf").write_text(
        NGINX_CONFIG.format(directory=tmp_path, port=(port := find_free_port()), location=location)
    )
    link = installation.create_portal_link(account, public_url=f"http://127.0.0.1:{port}/hooks")
    proxy = Process(["-e", "stderr", "-c", tmp_path / "conf"], tmp_path / "nginx", program=[nginx])
    try:
        wait_until(lambda: proxy.poll() is not None or (tmp_path / "pid").exists())
        page = open_tab(link)
        click_link(page, "orders")
        click_button(page, "Send test")
        expect_text(page, "The test arrived")
        page.reload()
        click_link(page, "Edit")
        click_button(page, "Save changes")
        expect_text(page, "Your changes were saved")
    finally:
        proxy.stop()

    log = (tmp_path / "access.log").read_text()
    assert get_link_token(link) not in log
    for _, path, _, referer in map(str.split, log.splitlines()):
        assert (path.startswith("/hooks/portal/"), referer) == (True, "-"), path
