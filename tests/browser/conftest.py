"""The tests share one store and its servers. Each test has its own account."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from hookctl.core.roles import CUSTOMER, Actor
from support.portal import ORDER, Installation, generate_account_name

_TIMEOUT_MS = 30_000


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("portal")) as installation:
        installation.hooks.types.add("order.created", **ORDER)
        installation.hooks.types.add("invoice.paid")
        yield installation
        assert "Traceback" not in installation.server.err + installation.server.out


@pytest.fixture
def account(installation):
    yield (name := generate_account_name())
    for endpoint in installation.hooks.endpoints.list(account=name):  # prevents deliveries to a released port
        installation.hooks.endpoints.delete(endpoint.id)


@pytest.fixture
def endpoint(installation, account, receiver):
    """Create an endpoint in the customer role, with one-hour retry delays."""
    customer = installation.hooks.within(Actor(CUSTOMER, account, networks=("127.0.0.0/8",)))
    return installation.hooks.endpoints.update(
        customer.endpoints.create(receiver.url, name="orders").id, retry_schedule=["1h", "1h"]
    )


@pytest.fixture(scope="module")  # not session scope, because Playwright keeps an event loop running in this thread
def browser(require_dependency, tmp_path_factory):
    """Yield a browser context whose tabs share cookies and storage, and which blocks third-party cookies."""
    chromium = require_dependency(shutil.which("chromium"), "Chromium")
    profile = tmp_path_factory.mktemp("profile")
    (profile / "Default").mkdir()
    (profile / "Default/Preferences").write_text('{"profile": {"cookie_controls_mode": 1}}')
    expect.set_options(timeout=_TIMEOUT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch_persistent_context(
            profile, executable_path=chromium, reduced_motion="reduce"
        ) as context,
    ):
        context.set_default_timeout(_TIMEOUT_MS)
        yield context


@pytest.fixture
def page_errors():
    """Collect script errors, CSP violations and requests to unexpected hosts, and assert that there are none."""
    yield (errors := [])
    assert errors == []


@pytest.fixture
def open_tab(browser, page_errors):
    """Return a function that opens `url` in a new tab, which may request only the hosts of `url` and `other_urls`."""
    pages = []

    def open_page(url, *other_urls):
        hosts = {urlsplit(allowed_url).netloc for allowed_url in (url, *other_urls)}
        pages.append(page := browser.new_page())
        page.on("pageerror", lambda error: page_errors.append(str(error)))
        page.on(
            "console", lambda message: "Content Security Policy" in message.text and page_errors.append(message.text)
        )
        page.on("request", lambda request: urlsplit(request.url).netloc in hosts or page_errors.append(request.url))
        page.goto(url)
        if "/portal" in url:
            page.locator("main[data-title]").wait_for()
        return page

    yield open_page
    for page in pages:
        page.close()
