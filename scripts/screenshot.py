"""Take the README's screenshot of the portal, on the sample store. It needs `chromium` on the PATH."""

import shutil
import threading
from io import BytesIO
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from hookctl.cli.sample.traffic import CUSTOMER, open_sample_store, serve_sample_portal

stop = threading.Event()
with open_sample_store(stop) as hooks, serve_sample_portal(hooks, stop) as link, sync_playwright() as playwright:
    endpoints = hooks.endpoints.list(account=CUSTOMER)
    endpoint = next(endpoint for endpoint in endpoints if endpoint.condition in ("failing", "paused"))
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1100, "height": 820})
    page.goto(link())
    page.get_by_role("link", name=endpoint.name, exact=True).click()
    page.get_by_role("img", name="Last week").wait_for()
    image = Image.open(BytesIO(page.screenshot())).convert("RGB")

image.quantize(method=Image.Quantize.MAXCOVERAGE).save(
    Path(__file__).parents[1] / "docs/images/portal.png", optimize=True
)
