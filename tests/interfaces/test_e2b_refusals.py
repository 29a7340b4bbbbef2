"""What E2B's SDKs may ask for and Hutch cannot give, and what no SDK would send."""

import gzip
import shlex
from ipaddress import ip_address

import e2b
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.daemon import eventually

from hutch import Sandbox
from hutch.api.e2b.door import E2bDoor
from hutch.api.e2b.network import Egress, rules_for
from hutch.network.egress.policy import Policy


def inside(for_e2b, box):
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "X-Access-Token": box._envd_access_token}
    return httpx.Client(base_url=for_e2b["E2B_SANDBOX_URL"], headers=headers)


def test_the_variables_suit_a_shell_and_a_file(daemon, for_e2b):
    pairs = [f"{name}={value}" for name, value in for_e2b.items()]
    assert shlex.split(daemon.cli("e2b", "env").stdout)[1::2] == pairs
    assert daemon.cli("e2b", "env", "--dotenv").stdout.split() == pairs


def test_every_route_needs_its_own_credential(daemon, box):
    other, volume = e2b.Sandbox.create(), e2b.Volume.create("data")
    wrong = {
        "X-API-KEY": "e2b_" + "0" * 40,
        "Authorization": f"Bearer {box._envd_access_token}",
        "E2b-Sandbox-Id": box.sandbox_id,
        "X-Access-Token": other._envd_access_token,
        "E2B-Traffic-Access-Token": other.traffic_access_token,
    }
    with httpx.Client(base_url=daemon.status()["url"], headers=wrong) as client:
        for route in E2bDoor.routes():
            path = route.path_format.format_map(
                dict.fromkeys(route.param_convertors, box.sandbox_id) | {"volume": volume.volume_id}
            )
            assert {client.request(method, path).status_code for method in route.methods} == {401}, path
        client.headers["E2B-Traffic-Access-Token"] = box.traffic_access_token
        assert client.post("/e2b/sandbox/execute", json={"code": "1"}).status_code == 401


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mcp": {"github": {}}}, "mcp"),
        ({"network": {"mask_request_host": "example.com"}}, "maskRequestHost"),
        ({"network": {"rules": {"a.example.com": [{"transform": {"headers": {"A": "b"}}}]}}}, "rules"),
        ({"network": {"deny_out": ["example.com"]}}, "only addresses"),
        ({"lifecycle": {"on_timeout": {"action": "pause", "keep_memory": False}}}, "autoPauseMemory"),
        ({"network": {"allow_out": ["0.0.0.0/0:443"]}}, "ports"),
        ({"template": "absent"}, "not found"),
        ({"memory_mb": 1}, "between"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(for_e2b, options, named):
    with pytest.raises(e2b.SandboxException, match=named):
        e2b.Sandbox.create(**options)
    assert Sandbox.list() == []


def test_a_call_that_cannot_be_honoured_is_refused(box):
    calls = (lambda: box.pause(mode="filesystem"), lambda: box.set_paused_retention(86400))
    for call in (*calls, lambda: e2b.Template.assign_tags("a:b", "c"), lambda: e2b.Template.remove_tags("a", "b")):
        with pytest.raises(Exception, match="Hutch does not support"):
            call()
    assert box.is_running()


def test_a_broken_upload_changes_nothing(for_e2b, box):
    box.files.write("old", "whole")
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\n' + b"part" * 100_000
    bodies = [
        (form, {"Content-Type": "multipart/form-data; boundary=b"}),
        (b"no form", {"Content-Type": "multipart/form-data; boundary=b"}),
        (gzip.compress(b"part" * 1000)[:-4], {"Content-Encoding": "gzip"}),
        (b"plain", {"Content-Encoding": "gzip"}),
    ]
    for content, headers in bodies:
        for path in ("old", "new"):
            assert (
                inside(for_e2b, box).post("/files", params={"path": path}, content=content, headers=headers).status_code
                == 400
            )
    assert (box.files.read("old"), box.files.exists("new")) == ("whole", False)


def test_an_upload_that_breaks_off_spares_the_one_that_replaced_it(for_e2b, box):
    def stalling():
        yield b"part"
        eventually(lambda: box.files.exists("f"))
        box.files.write("f", "whole")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        inside(for_e2b, box).post("/files", params={"path": "f"}, content=stalling())
    eventually(lambda: "/home/user/f" not in box.commands.run("ls -l /proc/1/fd || :", user="root").stdout)
    assert box.files.read("f") == "whole"


def test_a_crash_in_a_call_on_a_volume_leaves_it_free(daemon, for_e2b):
    def crashing():
        yield b"part"
        eventually(lambda: [each for each in Sandbox.list() if each.last_seen.state == "running"])
        daemon.restart()
        raise KeyboardInterrupt

    volume = e2b.Volume.create("data")
    url, headers = (
        f"{for_e2b['E2B_API_URL']}/volumecontent/{volume.volume_id}/file?path=f",
        {"Authorization": f"Bearer {volume.token}"},
    )
    with pytest.raises(KeyboardInterrupt):
        httpx.put(url, headers=headers, content=crashing())
    eventually(lambda: not Sandbox.list())


def test_a_sandbox_goes_on_after_the_daemons_restart(daemon, box, monkeypatch):
    box.files.make_dir("d")
    watcher = box.files.watch_dir("d")._watcher_id
    command = box.commands.run("read line; echo $line | tee d/f", background=True, stdin=True, timeout=0)
    daemon.restart()
    for name, value in (variables := daemon.report("e2b", "env")).items():
        monkeypatch.setenv(name, value)
    again = e2b.Sandbox.connect(box.sandbox_id)
    attached = again.commands.connect(command.pid)
    again.commands.send_stdin(command.pid, "typed\n")
    assert attached.wait().stdout == "typed\n"
    events = inside(variables, box).post("/filesystem.Filesystem/GetWatcherEvents", json={"watcherId": watcher})
    assert events.json()["events"][0] == {"name": "f", "type": "EVENT_TYPE_CREATE"}


BLOCKS = st.lists(st.sampled_from(["0.0.0.0/0", "8.0.0.0/8", "8.8.0.0/16", "8.8.8.8", "9.0.0.0/8"]), max_size=3)


@given(BLOCKS, BLOCKS, st.sampled_from(["8.8.8.8", "8.8.4.4", "8.1.1.1", "9.9.9.9", "11.0.0.1"]))
def test_as_on_e2b_an_allowance_wins(allow, deny, text):
    rules = rules_for(Egress(allowOut=allow, denyOut=deny), None, "public")

    def covers(blocks):
        return Policy({"allow": blocks, "deny": []}).permits(None, 443, ip_address(text))

    assert Policy(vars(rules)).permits(None, 443, ip_address(text)) == (covers(allow) or not covers(deny))
