"""Row 21: the dashboard with many tasks and a long log. And a watched daemon, for other rows to run on."""

import contextlib
import json
import shutil
import threading
import urllib.request
from collections.abc import Callable, Iterator

from playwright.sync_api import Page, sync_playwright

from hutch import Task
from hutch.host import packages

from .baselines import PlainGvisor
from .daemon import another_daemon, hutch, status
from .figures import percentiles, timed
from .history import invent_a_past

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_SCRAPE_SECONDS = 15
_NOTE_STALLS = """
window.stalls = [0];
const note = (found) => stalls.push(...found.getEntries().map((each) => each.duration));
new PerformanceObserver(note).observe({type: "longtask"});
"""


@contextlib.contextmanager
def _signed_in() -> Iterator[Page]:
    packages.require({"chromium": "chromium"})
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET).new_page()
        page.goto(json.loads(hutch("dashboard", "--json"))["url"])
        page.get_by_text("Warm pools").wait_for()
        yield page


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """With the overview open in Chromium, and the metrics scraped as often as deploy/prometheus.yml has it."""
    token = hutch("token", "create", "bench", "--role", "read-only").decode().strip()
    scrape = urllib.request.Request(f"{status()['url']}/metrics", headers={"Authorization": f"Bearer {token}"})
    opened, over = threading.Event(), threading.Event()

    def watch() -> None:
        with _signed_in():
            opened.set()
            while not over.wait(_SCRAPE_SECONDS):
                urllib.request.urlopen(scrape).read()

    (watcher := threading.Thread(target=watch)).start()
    try:
        assert opened.wait(600)
        yield
    finally:
        over.set()
        watcher.join()


def large(plain: PlainGvisor, scale: int) -> Iterator[str]:
    lines = f"yes $(seq -s ' ' 30) | head -c {100 * scale}M; echo; echo the-end"
    with another_daemon():
        invent_a_past(10_000 * scale)
        (task := Task.submit({"agent": {"kind": "command", "command": lines}})).wait()
        with _signed_in() as page:
            home, search = page.url, page.get_by_role("searchbox")
            page.evaluate(_NOTE_STALLS)

            def until(text: str, act: Callable[[], object]) -> float:
                def see() -> None:
                    act()
                    page.wait_for_function(
                        "text => document.querySelector('main').textContent.includes(text)", arg=text
                    )

                return timed(see)

            times: dict[str, list[float]] = {"Open the list": [], "Search it": [], "Open the log, at its end": []}
            for _ in range(10):
                times["Open the list"].append(until("Page 1", lambda: page.goto(f"{home}tasks")))
                times["Search it"].append(until("No task matches", lambda: search.fill("absent")))
                times["Open the log, at its end"].append(until("the-end", lambda: page.goto(f"{home}tasks/{task.id}")))
            for title, samples in times.items():
                yield f"21. {title}, with {10_000 * scale:,} tasks and {100 * scale} MiB of log: {percentiles(samples)}"
            page.goto(f"{home}tasks/{(live := Task.submit({'agent': {'kind': 'command', 'command': lines}})).id}")
            live.wait()
            behind = until("the-end", lambda: None)
            stall = max(page.evaluate("stalls"))
            yield f"21. Following one: {behind:.0f} ms behind at its end. Longest stall of the page: {stall:.0f} ms"
