import json

import e2b
import httpx
import pytest
from support import runtime
from support.daemon import eventually
from support.mcp_client import use_tools
from support.team import Member
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from hutch import AuthError, BuildError, ForbiddenError, Images, Sandbox, Secrets


def test_the_commands(daemon):
    token = daemon.cli("token", "create", "ada", "--role", "read-only", "--ttl", "2h").stdout.strip()
    env = {"HUTCH_URL": daemon.status()["url"], "HUTCH_TOKEN": token}
    assert ["ada", "default", "read-only"] in [
        line.split()[:3] for line in daemon.cli("token", "ls").stdout.splitlines()
    ]
    assert token not in daemon.cli("token", "ls", "--json").stdout
    assert "Revoke that first" in daemon.cli("token", "create", "ada").stderr
    assert "needs the role user" in daemon.cli("create", env=env).stderr
    with pytest.raises(ForbiddenError):
        Sandbox.create(url=env["HUTCH_URL"], token=token)
    assert daemon.cli("token", "revoke", "ada", "admin").stdout == "ada\n"
    assert "revoked" in daemon.cli("ls", env=env).stderr
    assert not daemon.files_with(token)


@pytest.mark.slow
def test_revoking_one_cuts_its_streams_and_ends_what_was_derived_from_it(daemon, monkeypatch):
    member = Member(daemon, project="default")
    for name, value in json.loads(daemon.cli("e2b", "env", "--json", env=member.env).stdout).items():
        monkeypatch.setenv(name, value)
    box = e2b.Sandbox.create()
    box.files.write("a", "kept")
    signed = box.download_url("a", use_signature_expiration=600)
    ticket = member.http.post("/api/v1/dashboard/tickets").json()["ticket"]
    session = member.http.post("/dashboard/sessions", json={"ticket": ticket}).json()["token"]
    daemon.restart()
    url = daemon.status()["url"]
    signed, path = signed.replace(member.url, url), f"/api/v1/sandboxes/{box.sandbox_id}"
    assert httpx.get(signed, trust_env=False).text == "kept"
    sandbox = Sandbox.get(box.sandbox_id, url=url, token=session)
    next((server := sandbox.start("python3 -um http.server 8000")).output())
    with (
        httpx.stream(
            "GET", f"{url}{path}/processes/{server.id}/output", headers=member.http.headers, trust_env=False
        ) as output,
        connect(f"ws{url[4:]}{path}/ports/8000", additional_headers=member.headers, proxy=None) as port,
    ):
        daemon.http.delete(f"/tokens/{member.name}").raise_for_status()
        with pytest.raises(httpx.TransportError):
            output.read()
        with pytest.raises(ConnectionClosed):
            port.recv(5)
    with pytest.raises(AuthError):
        sandbox.info()
    headers = {
        "E2b-Sandbox-Id": box.sandbox_id,
        "X-Access-Token": box.connection_config.sandbox_headers["X-Access-Token"],
    }
    for each in (signed, f"{url}/e2b/sandbox/files?path=a"):
        assert httpx.get(each, headers=headers, trust_env=False).status_code == 401
    other = {"X-API-KEY": f"e2b_{Member(daemon, project='default').token.encode().hex()}"}
    httpx.get(f"{url}/e2b/sandboxes/{box.sandbox_id}", headers=other, trust_env=False).raise_for_status()
    headers["E2b-Traffic-Access-Token"] = box.traffic_access_token
    assert httpx.get(f"{url}/e2b/sandbox/contexts", headers=headers, trust_env=False).status_code == 401


def test_one_expires_and_its_name_is_then_free(daemon):
    member = Member(daemon, project="default", ttl=runtime.PACE)
    assert member.http.get("/api/v1/status").is_success
    eventually(lambda: member.http.get("/api/v1/status").status_code == 401)
    assert daemon.http.post("/tokens", json={"name": member.name}).status_code == 201


@pytest.mark.slow
def test_the_audit_log_has_each_change_through_each_interface_even_after_a_crash(daemon):
    member = Member(daemon, project="default")
    sandbox = Sandbox.create(name="audited", **member.connection)
    sandbox.run("echo a-made-up-password")
    sandbox.files.write("/tmp/a b", "")
    sandbox.files.read("/tmp/a b")
    for _ in range(3):
        member.http.put("/api/v1/sandboxes/audited/lease", json={"lease": 600})
    Secrets(**member.connection).set("KEY", "a-made-up-password", hosts=["a.example.com"])
    member.http.post("/api/v1/gc")
    use_tools(daemon, "http", lambda tools: tools.text("destroy_sandbox", sandbox="audited"), token=member.token)
    key = {"X-API-KEY": f"e2b_{member.token.encode().hex()}"}
    made = member.http.post("/e2b/sandboxes", json={"templateID": "base"}, headers=key).json()["sandboxID"]
    with pytest.raises(BuildError):
        Images(**member.connection).build("bad", dockerfile="FROM base\nRUN false", progress=len)
    ticket = member.http.post("/api/v1/dashboard/tickets").json()
    member.http.post("/dashboard/sessions", json=ticket).raise_for_status()
    other = Member(daemon)
    daemon.restart()
    seen_there = [(each["token"], each["action"]) for each in daemon.report("audit", "--project", other.project)]
    assert seen_there == [(None, "set_project"), (None, "create_token")]
    entries = daemon.report("audit", "--token", member.name)
    assert [(each["interface"], each["action"], each["targets"], each["status"]) for each in entries] == [
        ("api", "create_sandbox", [sandbox.id], 201),
        ("api", "execute", [sandbox.id], 200),
        ("api", "write_file", [sandbox.id], 204),
        ("api", "renew_lease", [sandbox.id], 204),
        ("api", "set_secret", [], 200),
        ("api", "collect_garbage", [], 403),
        ("mcp", "destroy_sandbox", [sandbox.id], 200),
        ("e2b", "create", [made], 201),
        ("api", "build_image", ["bad"], 200),
        ("api", "build_image", ["bad"], BuildError.status),
        ("api", "sign_in", [], 201),
    ]
    assert (entries[2]["path"].endswith("content /tmp/a b"), entries[0]["address"]) == (True, "127.0.0.1")
    shown = daemon.cli("audit").stdout
    assert f"default/{member.name}" in shown and "(socket)" in shown and "a-made-up-password" not in shown
