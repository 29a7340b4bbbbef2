import asyncio
import contextlib
import re

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import MCPError
from support.daemon import eventually
from support.mcp_client import use_tools

from hutch import Sandbox
from hutch.api.mcp.output import LIMIT, Clipped

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("transport", "mode"), [("stdio", "legacy"), ("http", "auto"), ("http", "legacy")])
def test_a_sandboxs_life(daemon, transport, mode):
    async def work(tools):
        listed = (await tools.client.list_tools()).tools
        assert len(listed) == 14 and all(len(tool.description) > 40 for tool in listed)
        assert "create_sandbox" in tools.client.instructions
        assert "(box): running, image base" in await tools.text("create_sandbox", name="box")
        box = {"sandbox": "box"}
        await tools.text("write_file", **box, path="a/note", content="one é\n")
        saved = (await tools.text("snapshot", **box)).split()[1]
        await tools.text("edit_file", **box, path="a/note", old_text="one", new_text="two")
        (fork,) = re.findall(r"sandbox (\w+)", await tools.text("fork", **box))
        await tools.text("restore", **box, snapshot=saved)
        assert await tools.text("read_file", **box, path="a/note") == "one é\n"
        assert await tools.text("run", sandbox=fork, command="cat a/note; exit 3") == "two é\n[exit code 3]"
        await tools.text("destroy_sandbox", sandbox=fork)
        assert fork not in await tools.text("list_sandboxes")
        assert "was destroyed" in await tools.refusal("run", sandbox=fork, command="true")
        assert "is not a size" in await tools.refusal("create_sandbox", memory="lots")

    use_tools(daemon, transport, work, mode)


def test_output_is_bounded_and_says_so(daemon, sandbox):
    async def work(tools):
        box = {"sandbox": sandbox.id}
        said = await tools.text("run", **box, command="seq 300000 | tee many")
        assert said.startswith("1\n2\n") and said.endswith("300000\n[exit code 0]") and len(said) < LIMIT + 100
        assert "characters were cut here" in said
        page = await tools.text("read_file", **box, path="many", first_line=10, max_lines=2)
        assert page == "10\n11\n[cut after line 11 of 300000; go on with first_line=12]"
        assert len(await tools.text("read_file", **box, path="many", max_lines=1 << 20)) < LIMIT + 100
        assert "killed at its timeout" in await tools.text("run", **box, command="sleep 60", timeout=0.2)
        assert "not UTF-8 text" in await tools.refusal("read_file", **box, path="/bin/ls")
        await tools.text("write_file", **box, path="~/at home", content="x")
        assert await tools.text("run", **box, command="pwd; ls", cwd="~") == "/root\nat home\n[exit code 0]"
        with pytest.raises(MCPError, match="over the limit of 1M"):
            await tools.text("write_file", **box, path="large", content="x" * (1 << 20))
        assert "No such file" in await tools.refusal("read_file", **box, path="absent")

    use_tools(daemon, "http", work)


def test_edits_keep_all_else_and_never_guess(daemon, sandbox):
    sandbox.files.write("f", b"\xef\xbb\xbfa\r\nb\r\nb\r\nc\xe9\r\n", mode=0o755)

    async def work(tools):
        file = {"sandbox": sandbox.id, "path": "f"}
        assert "2 times" in await tools.refusal("edit_file", **file, old_text="b", new_text="x")
        assert "is not in" in await tools.refusal("edit_file", **file, old_text="z", new_text="x")
        edits = {"a\nb": "1\n2", "c": "3"}
        await asyncio.gather(*(tools.text("edit_file", **file, old_text=old, new_text=edits[old]) for old in edits))

    use_tools(daemon, "http", work)
    assert (sandbox.files.read("f"), sandbox.files.stat("f").mode) == (b"\xef\xbb\xbf1\r\n2\r\nb\r\n3\xe9\r\n", 0o755)


def test_a_server_a_task_and_a_restart_of_the_daemon(daemon, sandbox):
    async def work(tools):
        box = {"sandbox": sandbox.id}
        assert "still running" in await tools.text("run", **box, command="python3 -m http.server 80", background=True)
        url = httpx.URL(await tools.text("preview", **box, port=80))
        eventually(lambda: httpx.get(url.copy_with(host="127.0.0.1"), headers={"Host": url.host}).status_code == 200)

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(tools.text("run", **box, command="sleep 600"), 1)
        await asyncio.to_thread(eventually, lambda: sandbox.run("pgrep -x sleep").exit_code)

        assert "agent" in await tools.refusal("submit_task", manifest={})
        agent = {"kind": "command", "command": "echo working; echo done >made"}
        opening = {"agent": agent, "sandbox": {"network": {"allow": ["10.0.0.0/8"]}}}
        assert "cannot be given over MCP" in await tools.refusal("submit_task", manifest=opening)
        task = (await tools.text("submit_task", manifest={"agent": agent})).split()[1].rstrip(":")
        daemon.kill()
        said = await tools.text("follow_task", task=task, wait=300)
        assert said.startswith(f"task {task}: completed") and "working\n" in said and said.endswith("+done")

    use_tools(daemon, "stdio", work)
    assert [each.id for each in Sandbox.list()] == [sandbox.id]


def test_http_needs_the_token(daemon):
    assert httpx.post(f"{daemon.status()['url']}/mcp", json={}).status_code == 401


@given(st.lists(st.text("ab", max_size=12)))
def test_what_is_kept_does_not_depend_on_the_pieces(pieces):
    clipped, whole = Clipped(10), "".join(pieces)
    for piece in pieces:
        clipped.add(piece)
    cut = f"{whole[:5]}\n[... {len(whole) - 10} characters were cut here ...]\n{whole[-5:]}"
    assert str(clipped) == (whole if len(whole) <= 10 else cut)
