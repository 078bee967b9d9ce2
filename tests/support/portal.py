"""A store with `serve` and `ui` in front of it, and ways to visit their pages."""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx

from hookctl import Hookctl
from hookctl.core.roles import Actor
from support.commands import Process
from support.receiver import Receiver

BRAND = "Example Shop"
CHECKOUT = (sys.executable, "-m", "hookctl")
# CI names the `hookctl` that it installed from the wheel.
PROGRAM = (os.environ["HOOKCTL_TEST_PROGRAM"],) if "HOOKCTL_TEST_PROGRAM" in os.environ else CHECKOUT
ORDER = {
    "description": "An order was placed.",
    "schema": {"type": "object", "properties": {"total": {"type": "integer", "description": "In cents."}}},
    "example": {"total": 4200},
}

_numbers = itertools.count(1)


def generate_account_name():
    return f"account{next(_numbers)}"


def get_link_token(link):
    return link.partition("#link=")[2]


class Installation(ExitStack):
    """A store and its servers. No worker runs, so only the test changes deliveries. `site` is the host website."""

    def __init__(self, directory, db=None, program=PROGRAM):
        super().__init__()
        self.db = db or str(directory / "hooks.db")
        self._directory = directory
        self._program = program
        self.hooks = self.enter_context(Hookctl(self.db, key="")).within(Actor(trust_local=True))
        self.hooks.initialize_store()
        self.site = self.enter_context(Receiver())
        self.site_url = f"http://localhost:{self.site.port}"  # to a browser, another site than 127.0.0.1
        self.server = self.start_server(
            *("--allow-network", "127.0.0.0/8", "--frame-origin", self.site_url),
            *("--brand-name", BRAND, "--brand-color", "#ffd400"),  # a colour with too little contrast
        )

    @property
    def url(self):
        return self.server.wait_for_url()

    def start(self, *args):
        process = Process([*args, "--db", self.db], self._directory / f"log-{next(_numbers)}", program=self._program)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_server(self, *options):
        return self.start("serve", "--host", "127.0.0.1", "--port", 0, "--json", *options)

    def create_console_link(self):
        return self.start("ui", "--port", 0, "--no-open").wait_for_output(r"(http://\S+#link=\S+)\n")[1]

    def create_portal_link(self, account, **options):
        options = {"public_url": self.url, "return_url": f"{self.site_url}/settings"} | options
        return self.hooks.portal.link(account=account, **options).url

    def run_worker(self):
        with ThreadPoolExecutor(1) as thread:  # Playwright has this thread's event loop
            thread.submit(self.hooks.deliver).result()

    def emit_event(self, account, type="order.created", data=None, **fields):
        """Emit an event, and return its only delivery."""
        event = self.hooks.emit(type, data or {"total": 1}, account=account, **fields)
        [delivery] = self.hooks.deliveries.list(event=event.id)
        return delivery


@contextmanager
def create_session_client(link):
    """Yield an HTTP client that is signed in through `link`, with the pages' base URL."""
    base = link.partition("#")[0]
    with httpx.Client(base_url=f"{base}pages", timeout=45, verify=False) as client:  # no TLS, so no roots to load
        response = client.post(f"{base}sign-in", headers={"authorization": f"Bearer {get_link_token(link)}"})
        client.headers["authorization"] = f"Bearer {response.raise_for_status().json()['session']}"
        yield client


def open_path(page, path):
    """Navigate to `path`, and wait until the previous page is replaced."""
    page.get_by_role("main").evaluate("(main, path) => { main.dataset.old = ''; location.hash = path; }", path)
    page.locator("main:not([data-old])").wait_for()


def click_button(page, name):
    page.get_by_role("button", name=name, exact=isinstance(name, str)).click()


def click_link(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def confirm_dialog(page, name):
    click_button(page, name)
    click_button(page.get_by_role("dialog"), name)


def get_field(page, label):
    return page.get_by_role("textbox", name=label, exact=True)


def select_option(page, label, value):
    page.get_by_role("combobox", name=label, exact=True).select_option(value)


def expect_text(page, text):
    page.get_by_role("main").get_by_text(text).filter(visible=True).first.wait_for()


def expect_title(page, title):
    page.get_by_role("heading", name=title, level=1).wait_for()
