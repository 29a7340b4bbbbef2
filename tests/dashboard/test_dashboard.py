"""In headless Chromium."""

import re
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import pytest
from playwright.sync_api import expect
from support.tasks import GATE, let_go, submit
from support.team import Member

from hutch import HostError, Sandbox
from hutch.api.dashboard.vendor import vendored
from hutch.host.cache import Cache

pytestmark = [pytest.mark.slow, pytest.mark.heavy]
MARKUP = "<img src=x onerror=alert(1)>"


def press(page, name, role="button"):
    """By keyboard."""
    page.get_by_role(role, name=name, exact=True).last.press("Enter")


def shows(page, text):
    expect(page.locator("main")).to_contain_text(text)


def test_a_task_is_followed_to_its_patch(page, picture):
    shows(page, "Tasks succeed")
    picture(page, "overview")
    press(page, "Tasks", "link")
    shows(page, "No tasks yet")
    work = f"printf '\\033[1m%s\\033[0m\\n' '{MARKUP}'; {GATE}; echo later; "
    work += f'echo "{MARKUP} $HUTCH_ATTEMPT" >>a; echo r >report; touch "日本 \\"ü"'
    about = {"metadata": {"name": "markup", "labels": {"team": MARKUP}}, "lifecycle": {"artifact_patterns": ["report"]}}
    task = submit(work, setup="echo first >a", attempts=2, select="all", **about)
    other = submit("sleep 600", metadata={"name": "other"})
    shows(page, "other")
    picture(page, "tasks")
    page.get_by_role("searchbox").press_sequentially("MARK")
    expect(page.get_by_role("row")).to_have_count(2)
    press(page, "markup", "link")
    expect(page.get_by_role("log").locator(".stdout")).to_have_text([MARKUP] * 2)
    expect(page.locator("[aria-current=step]")).to_contain_text("running")
    for attempt in (1, 2):
        let_go(task, attempt)
    shows(page, "later")
    expect(page.locator("[aria-current=step]")).to_contain_text("completed")
    picture(page, "log")
    press(page, "attempts", "link")
    expect(page.locator(".added", has_text="img")).to_have_text([f"2+{MARKUP} {number}" for number in (1, 2)])
    expect(page.locator("summary .mono", has_text='日本 "ü')).to_have_count(2)
    left, right = (each.bounding_box() for each in page.locator(".side-by-side > div").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    picture(page, "attempts")
    press(page, "artifacts", "link")
    with page.expect_download() as saved:
        press(page, "Download report")
    assert saved.value.path().read_text() == "r\n"
    expect(page.locator("main img")).to_have_count(0)

    page.goto(f"{page.url.partition('#')[0]}#/tasks/{other.id}")
    press(page, "Cancel task")
    expect(page.get_by_role("dialog")).to_be_visible()
    press(page, "Cancel task")
    shows(page, "It was cancelled: someone asked on the dashboard")
    press(page, "Retry")
    shows(page, "Retry of")
    assert page.url.endswith(other.info().retried_as)
    page.goto(f"{page.url.partition('#')[0]}#/tasks/absent")
    expect(page.get_by_role("alert")).to_have_text("There is no task 'absent'.")


def test_a_sandbox_is_worked_in_forked_and_rewound(page, picture, daemon):
    sandbox = Sandbox.create(name="box")
    sandbox.files.write(f"dir/{MARKUP}\udcff", MARKUP)
    sandbox.run("getent hosts refused.example.com")
    page.get_by_label("Theme").select_option("dark")
    page.get_by_role("navigation", name="Main").get_by_role("link", name="Sandboxes").press("Enter")
    press(page, "box", "link")
    expect(page.get_by_role("img", name=re.compile(r"Memory: now [\d.]+ MiB of 1 GiB"))).to_be_visible()
    picture(page, "resources")
    press(page, "network", "link")
    shows(page, "refused.example.com")
    press(page, "files", "link")
    press(page, "dir/")
    page.get_by_role("button", name=MARKUP).press("Enter")
    expect(page.get_by_role("document", name="The file's text")).to_have_text(MARKUP)

    press(page, "snapshots", "link")
    press(page, "Take a snapshot")
    shows(page, "you are here")
    first = sandbox.info().head
    press(page, "terminal", "link")
    press(page, "Open a shell")
    shows(page, "root@")
    page.keyboard.type("echo é$((6 * 7)) | tee typed; printf '\\033[38;2;9;200;9mgreen\\033[0m\\n'; stty size\n")
    shows(page, "é42")
    expect(page.locator(".xterm-rows span", has_text=re.compile("^green$"))).to_have_css("color", "rgb(9, 200, 9)")
    shows(page, re.compile(r"\d\d 1\d\d"))
    picture(page, "terminal")
    page.keyboard.press("F6")
    expect(page.get_by_role("link", name="terminal")).to_be_focused()
    press(page, "snapshots", "link")
    press(page, f"Rewind to {first}")
    press(page, "Rewind")
    shows(page, "left by a rewind")
    assert sandbox.run("ls").stdout == "dir\n"
    sandbox.snapshot("second-try")
    shows(page, "second-try")
    picture(page, "snapshots")
    press(page, "Fork second-try")
    expect(page.get_by_role("heading", level=1)).not_to_have_text("box")
    assert len(Sandbox.list()) == 2
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 21)")


def test_a_link_works_once_and_a_session_has_its_tokens_role_and_life(visitor, daemon, sandbox, picture):
    reader = Member(daemon, "read-only", "default")
    link = daemon.cli("dashboard", "--no-open", env=reader.env).stdout.strip()
    visitor.goto(link)
    shows(visitor, "Warm pools")
    assert "ticket" not in visitor.url
    press(visitor, "Sign out")
    visitor.goto(link)
    shows(visitor, "This link has been used")
    picture(visitor, "sign-in")
    visitor.get_by_label("Token").fill(reader.token)
    visitor.keyboard.press("Enter")
    shows(visitor, "Warm pools")
    visitor.goto(f"{reader.url}/#/sandboxes/{sandbox.id}/terminal")
    shows(visitor, "A read-only token cannot")
    expect(visitor.get_by_role("button", name="Destroy")).to_have_count(0)
    visitor.context.set_offline(True)
    shows(visitor, "The daemon does not answer")
    visitor.context.set_offline(False)
    daemon.http.delete(f"/tokens/{reader.name}")
    shows(visitor, "Your session has ended")


def test_another_site_can_neither_drive_the_api_nor_frame_the_page(page, daemon, tmp_path):
    url = daemon.status()["url"]
    with HTTPServer(("127.0.0.1", 0), lambda *given: SimpleHTTPRequestHandler(*given, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        (tmp_path / "index.html").write_text(f'<iframe src="{url}/"></iframe>')
        with page.context.browser.new_context(storage_state=page.context.storage_state()) as same_user:
            (other := same_user.new_page()).goto(f"http://127.0.0.1:{site.server_port}/")
            with other.expect_response(f"{url}/api/v1/sandboxes") as answer:
                other.evaluate(
                    "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'}).catch(() => {})",
                    f"{url}/api/v1/sandboxes",
                )
            assert (answer.value.status, same_user.cookies()) == (401, [])
            assert other.frames[1].url.startswith("chrome-error:")
        site.shutdown()
    assert Sandbox.list() == []
    assert "TrustedHTML" in page.evaluate(
        "() => { try { document.body.innerHTML = 'x' } catch (error) { return error.message } }"
    )
    assert httpx.get(f"{url}/dashboard/..%2Froutes.py", trust_env=False).status_code == 404


def test_a_long_log_opens_at_its_end(page):
    (task := submit("seq 1500000; echo the-end")).wait()
    page.goto(f"{page.url}tasks/{task.id}")
    shows(page, "This is its end")
    expect(page.get_by_role("log").get_by_text("completed")).to_be_in_viewport()
    assert len(page.get_by_role("log").inner_text()) < 1 << 20
    tail = b"".join(entry.data for entry in task.logs(tail=1000, streams=["stdout"]))
    assert tail.endswith(b"1500000\nthe-end\n") and len(tail) < 3 << 20


def test_browser_code_that_lacks_its_hash_is_not_used(tmp_path):
    (package := tmp_path / "registry/preact/-/preact-11.3.1.tgz").parent.mkdir(parents=True)
    package.write_text("something else")
    with pytest.raises(HostError, match="does not have the hash"):
        vendored(Cache(tmp_path / "cache"), (tmp_path / "registry").as_uri())
