"""Every route and tool is tried. One that is added fails here until it is given what it needs to be tried with."""

import json
import pkgutil
import re
from importlib import import_module

import pytest
from fastapi.routing import APIWebSocketRoute
from support.daemon import Daemon
from support.mcp_client import use_tools
from support.team import Member
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from hutch import Images, Pools, Sandbox, Secrets, Task, Volumes
from hutch.api import routes
from hutch.api.app import make_app
from hutch.api.e2b.door import E2bDoor
from hutch.models.e2b import key_for

pytestmark = pytest.mark.slow
ROUTES = [
    (method.upper(), path, operation)
    for path, operations in make_app().openapi()["paths"].items()
    for method, operation in operations.items()
]
SOCKETS = [
    f"/api/v1{route.path}"
    for module in pkgutil.iter_modules(routes.__path__)
    for route in import_module(f"{routes.__name__}.{module.name}").router.routes
    if isinstance(route, APIWebSocketRoute)
]
E2B_ROUTES = [(method, route.path_format) for route in E2bDoor.routes() for method in route.methods - {"HEAD"}]
AGENT = {"kind": "command", "command": "true"}
BODIES = {
    "StartProcess": {"command": "true"},
    "Extend": {"ttl": 1},
    "RenewLease": {"lease": 1},
    "Restore": {"snapshot": "their-snapshot"},
    "FileChange": {"action": "mkdir", "path": "/made"},
    "OpenWatch": {"path": "/"},
    "RunCode": {"code": "1"},
    "CreatePreview": {"port": 80},
    "OpenTunnel": {"port": 80},
    "MountBucket": {"url": "s3://bucket", "path": "/bucket"},
    "Unmount": {"path": "/bucket"},
    "SetPool": {"size": 1},
    "SaveImage": {"snapshot": "their-snapshot", "name": "copy"},
    "SetSecret": {"value": "a-made-up-value", "hosts": ["a.example.com"]},
    "CreateVolume": {"size": "16M"},
}
# They make something under the caller's own project, or do what they are asked with nothing to find.
OWN_NAMES = {"PUT /api/v1/volumes/{volume}", "PUT /api/v1/secrets/{secret}"}
OF_THE_HOST = {
    *(f"GET {path}" for path in ("/healthz/deep", "/metrics")),
    *(f"GET /api/v1/{path}" for path in ("health", "slos", "storage", "drain")),
}
FOR_OPERATORS = {
    *(f"POST /api/v1/{path}" for path in ("gc", "backups", "shutdown")),
    *("PUT /api/v1/drain", "DELETE /api/v1/drain", "PUT /api/v1/projects/{project}"),
}
FOR_ADMINS = {"GET /api/v1/tokens", "POST /api/v1/tokens", "DELETE /api/v1/tokens/{token}", "GET /api/v1/audit"}
GETS_FOR_USERS = {"GET /api/v1/webhook-secret", "GET /api/v1/sandboxes/{sandbox}/tunnels/{tunnel}"}
HARMLESS_POSTS = {"POST /api/v1/task-check", "POST /api/v1/dashboard/tickets"}


class Owner(Member):
    """A project with one of everything. Each name starts with `their`."""

    def __init__(self, daemon):
        super().__init__(daemon, "admin")
        link = self.connection
        self.e2b = {"X-API-KEY": key_for(self.token)}
        self.handle = self.http.post("/e2b/sandboxes", json={"templateID": "base"}, headers=self.e2b).json()
        sandbox = Sandbox.create(name="their-sandbox", **link)
        snapshot = sandbox.snapshot("their-snapshot", files_only=True)
        self.http.post("/api/v1/images/save", json={"snapshot": snapshot.id, "name": "their-image"}).raise_for_status()
        Secrets(**link).set("their_secret", "a-made-up-value", hosts=["a.example.com"])
        Pools(**link).set("their-image", 1)
        volume = Volumes(**link).create("their-volume", "16M")
        (task := Task.submit({"agent": AGENT, "metadata": {"name": "their-task"}}, **link)).wait()
        self.upload = self.http.post("/api/v1/uploads", content=bytes(1024)).json()["id"]
        build = self.http.post("/e2b/v3/templates", json={"name": "their-template"}, headers=self.e2b).json()
        inside = dict.fromkeys(("process", "viewer", "watch", "run", "context", "tunnel", "number", "port"), "1")
        named = inside | {"image": "their-image", "source": "their-image", "secret": "their_secret", "files": "1"}
        named |= {"project": self.project, "token": self.name, "ticket": "1", "build": build["buildID"]}
        self.by_name = named | {kind: f"their-{kind}" for kind in ("sandbox", "snapshot", "volume", "task", "template")}
        self.by_id = named | {"sandbox": sandbox.id, "snapshot": snapshot.id, "volume": volume.id, "task": task.id}
        self.by_id["template"] = snapshot.id
        self.signs = ["their", self.project, self.handle["sandboxID"], sandbox.id, snapshot.id, volume.id, task.id]

    def holdings(self):
        kinds = "sandboxes snapshots images secrets volumes tasks events tokens"
        return [self.http.get(f"/api/v1/{kind}").json() for kind in kinds.split()]

    def clear_away(self):
        self.http.delete("/api/v1/pools/their-image")
        for sandbox in Sandbox.list(**self.connection):
            sandbox.destroy()


@pytest.fixture(scope="module")
def daemon():
    (daemon := Daemon("[pool]\nsize = 0\nspares = 0\n")).start()
    yield daemon
    daemon.close()


@pytest.fixture(scope="module")
def made_owner(daemon):
    yield (owner := Owner(daemon))
    owner.clear_away()


@pytest.fixture
def owner(made_owner):
    before = made_owner.holdings()
    yield made_owner
    assert made_owner.holdings() == before


def try_route(member, method, path, operation, names):
    """With all that it needs to get past validation."""
    shape = json.dumps(operation.get("requestBody", {})).replace("MakeDirectory", "FileChange")
    body = next((body for name, body in BODIES.items() if f'/{name}"' in shape), {}) if shape != "{}" else None
    query = {
        each["name"]: "a" for each in operation.get("parameters", []) if each["in"] == "query" and each["required"]
    }
    return member.http.request(method, path.format(**names), params=query, json=body)


def test_no_route_finds_what_is_another_projects(daemon, owner):
    stranger, tried = Member(daemon, "admin"), 0
    for names in (owner.by_id, owner.by_name):
        for method, path, operation in ROUTES:
            if "{" in path and f"{method} {path}" not in OWN_NAMES:
                expected = 403 if f"{method} {path}" in FOR_OPERATORS else 404
                assert try_route(stranger, method, path, operation, names).status_code == expected, (method, path)
                tried += 1
    assert tried > 100
    for path in SOCKETS:
        headers = {"Authorization": f"Bearer {stranger.token}"}
        with connect(f"ws{stranger.url[4:]}{path.format(**owner.by_id)}", additional_headers=headers, proxy=None) as ws:
            assert json.loads(ws.recv())["code"] == "not_found"
    for method, path, operation in ROUTES:
        if f"{method} {path}" in OWN_NAMES:
            assert try_route(stranger, method, path, operation, owner.by_name).is_success


def test_no_list_shows_what_is_another_projects(daemon, owner):
    stranger = Member(daemon, "admin")
    everything = {"destroyed": True, "deleted": True}
    for method, path, operation in ROUTES:
        if method == "GET" and "{" not in path:
            reply = stranger.http.get(path, params=everything)
            assert reply.status_code == (403 if f"GET {path}" in OF_THE_HOST else 200), path
            assert path.endswith("schema") or not [sign for sign in owner.signs if sign in reply.text], path
            for name in {each["name"] for each in operation.get("parameters", [])} & {"sandbox", "project"}:
                assert stranger.http.get(path, params={name: owner.by_id[name]}).status_code in (403, 404), path


def test_no_body_can_name_what_is_another_projects(daemon, owner):
    stranger, ids = Member(daemon, "admin"), owner.by_id
    sandboxes = [{"snapshot": ids["snapshot"]}, {"image": "their-image"}, {"secrets": ["their_secret"]}]
    sandboxes.append({"volumes": {"/data": "their-volume"}})
    own = Sandbox.create(**stranger.connection)
    for path, body in (
        *(("sandboxes", body) for body in sandboxes),
        *(("tasks", {"agent": AGENT, "sandbox": body}) for body in sandboxes),
        ("tasks", {"agent": AGENT, "depends_on": [ids["task"]]}),
        ("tasks", {"agent": AGENT, "repository": {"from_task": ids["task"]}}),
        ("tasks", {"agent": AGENT, "repository": {"url": ".", "upload": owner.upload}}),
        ("images/save", {"snapshot": ids["snapshot"], "name": "copy"}),
        ("images/import", {"archive": owner.upload, "name": "copy"}),
        (f"sandboxes/{own.id}/restore", {"snapshot": ids["snapshot"]}),
        (f"sandboxes/{own.id}/fork", {"secrets": ["their_secret"]}),
    ):
        assert "There is no" in stranger.http.post(f"/api/v1/{path}", json=body).json()["detail"], (path, body)
    own.destroy()
    assert stranger.http.post("/api/v1/tokens", json={"name": "in", "project": owner.project}).status_code == 403


def test_nor_does_any_route_of_e2bs(daemon, owner):
    stranger = Member(daemon, "admin")
    key = {"X-API-KEY": key_for(stranger.token)}
    own = stranger.http.post("/e2b/sandboxes", json={"templateID": "base"}, headers=key).json()
    volume = stranger.http.post("/e2b/volumes", json={"name": "own"}, headers=key).json()
    headers = key | {"E2b-Sandbox-Id": owner.handle["sandboxID"], "X-Access-Token": own["envdAccessToken"]}
    headers |= {"Authorization": f"Bearer {volume['token']}", "E2b-Traffic-Access-Token": own["trafficAccessToken"]}
    for method, path in E2B_ROUTES:
        names = owner.by_id | {"sandbox": owner.handle["sandboxID"]}
        body = {"templateID": names["snapshot"]} if re.fullmatch(r"/e2b(/v2)?/sandboxes", path) else {}
        reply = stranger.http.request(method, path.format(**names), json=body, headers=headers)
        if path in ("/e2b/v3/templates", "/e2b/volumes", "/e2b/templates/{template}/files/{files}") or (
            method == "GET" and re.fullmatch(r"/e2b(/v2)?/(sandboxes|snapshots)", path)
        ):
            assert not [sign for sign in owner.signs if sign in reply.text], path
        else:
            assert reply.status_code in (401, 404), (method, path, reply.text)
    stranger.http.delete(f"/e2b/sandboxes/{own['sandboxID']}", headers=key).raise_for_status()


def test_nor_any_tool_and_a_read_only_token_has_only_those_that_read(daemon, owner):
    samples = {"string": "a", "integer": 1, "object": {"agent": AGENT, "depends_on": [owner.by_id["task"]]}}

    def trying(member, check):
        async def work(tools):
            for tool in (await tools.client.list_tools()).tools:
                fields = tool.input_schema["properties"]
                given = {name: samples[fields[name]["type"]] for name in tool.input_schema.get("required", [])}
                given |= {name: owner.by_id[name] for name in fields.keys() & {"sandbox", "snapshot", "task"}}
                given.pop("snapshot", None) if tool.name == "snapshot" else None
                result = await tools.client.call_tool(tool.name, given)
                check(tool, result.content[0].text)

        use_tools(daemon, "http", work, token=member.token)

    def finds_nothing(tool, text):
        assert re.search("There (is no|are none)", text), (tool.name, text)

    def only_reads(tool, text):
        assert ("needs the role user" in text) != tool.annotations.read_only_hint, (tool.name, text)

    trying(Member(daemon), finds_nothing)
    trying(Member(daemon, "read-only", owner.project), only_reads)
    daemon.http.delete(
        f"/tokens/{owner.http.get('/api/v1/tokens').json()['tokens'][-1]['name']}", params={"project": owner.project}
    )


def test_each_role_is_refused_just_what_is_beyond_it(daemon):
    """Of the default project, and on things that are not there."""
    names = dict.fromkeys((name for _, path, _ in ROUTES for name in re.findall(r"{(\w+)}", path)), "1")
    changes = {f"{method} {path}" for method, path, _ in ROUTES if method != "GET"}
    beyond_a_user = FOR_OPERATORS | FOR_ADMINS
    for role, beyond in (
        ("read-only", beyond_a_user | GETS_FOR_USERS | (changes - HARMLESS_POSTS)),
        ("user", beyond_a_user),
    ):
        member = Member(daemon, role, "default")
        refused = {
            f"{m} {p}" for m, p, operation in ROUTES if try_route(member, m, p, operation, names).status_code == 403
        }
        assert refused == beyond
    daemon.destroy_all()
    stranger = Member(daemon, "admin")
    for route in FOR_OPERATORS:
        assert stranger.http.request(*route.format(**names).split()).status_code == 403


def test_a_read_only_token_changes_nothing_by_other_ways(daemon, owner):
    reader, sandbox = Member(daemon, "read-only", owner.project), owner.handle["sandboxID"]
    assert reader.http.get(f"/api/v1/sandboxes/{sandbox}/processes/1/output?viewer=1").status_code == 403
    for path in SOCKETS:
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws{reader.url[4:]}{path.format(**owner.by_id)}", additional_headers=reader.headers, proxy=None)
    headers = {"X-API-KEY": key_for(reader.token), "E2b-Sandbox-Id": sandbox}
    handle = reader.http.get(f"/e2b/sandboxes/{sandbox}", headers=headers).json()
    volume = reader.http.get(f"/e2b/volumes/{owner.by_id['volume']}", headers=headers).json()
    headers |= {"X-Access-Token": handle["envdAccessToken"], "Authorization": f"Bearer {volume['token']}"}
    assert handle["trafficAccessToken"] is None
    for method, path in E2B_ROUTES:
        if method != "GET" and not re.search("/(Stat|List|ListDir|Connect|WatchDir)$", path):
            reply = reader.http.request(method, path.format(**owner.by_id), json={}, headers=headers)
            assert reply.status_code == (401 if path == "/files" or "{ticket}" in path else 403), path
    assert reader.http.get("/e2b/sandbox/files?path=/etc/hostname", headers=headers).text == f"{sandbox}\n"
    owner.http.delete(f"/api/v1/tokens/{reader.name}").raise_for_status()
    assert [image.name for image in Images(**owner.connection).list()] == ["their-image", "base"]


def test_nor_does_it_resume_a_sandbox_that_resumes_when_it_is_used(daemon):
    reader = Member(daemon, "read-only", (owner := Member(daemon)).project)
    key, headers = {"X-API-KEY": key_for(owner.token)}, {"X-API-KEY": key_for(reader.token)}
    asked = {"templateID": "base", "autoPause": True, "autoResume": {"enabled": True}}
    headers["E2b-Sandbox-Id"] = paused = owner.http.post("/e2b/sandboxes", json=asked, headers=key).json()["sandboxID"]
    headers["X-Access-Token"] = reader.http.get(f"/e2b/sandboxes/{paused}", headers=headers).json()["envdAccessToken"]
    with Sandbox.get(paused, **owner.connection) as sleeper:
        sleeper.pause()
        assert reader.http.get("/e2b/sandbox/files?path=/etc/hostname", headers=headers).is_error
        assert sleeper.info().state == "paused"
        sleeper.destroy()
