import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import runtime

from hutch.host import packages

# Or it would try to reach its makers' hosts.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    packages.require({"chromium": "chromium", "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf": "fonts-dejavu-core"})
    expect.set_options(timeout=15_000 * runtime.PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


@pytest.fixture
def visitor(browser, daemon):
    """A page that is not signed in. The test fails if a script does, or breaks the page's policy."""
    faults = []
    with browser.new_context(viewport={"width": 1280, "height": 860}) as context:
        context.set_default_timeout(15_000 * runtime.PATIENCE)
        context.on("weberror", lambda fault: faults.append(fault.error.stack))
        context.on("console", lambda said: faults.append(said.text) if "Content Security" in said.text else None)
        yield context.new_page()
    assert faults == []


@pytest.fixture
def page(visitor, daemon):
    visitor.goto(daemon.report("dashboard")["url"])
    expect(visitor.get_by_role("heading", name="Overview")).to_be_visible()
    return visitor


@pytest.fixture
def picture():
    """With HUTCH_TEST_PICTURES set to a directory, it saves what the page shows there."""

    def save(page, name):
        if directory := os.environ.get("HUTCH_TEST_PICTURES"):
            page.screenshot(path=f"{directory}/{name}.png")

    return save
