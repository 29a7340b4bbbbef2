import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hutch import AuthError, Sandbox

JSON = {"Content-Type": "application/json"}


def test_every_route_over_tcp_needs_the_token(daemon):
    url, token = daemon.status()["url"], (daemon.home / "token").read_text().strip()
    assert url.startswith("http://127.0.0.1:")
    routes = daemon.http.get("/openapi.json").json()["paths"]
    with httpx.Client(base_url=url, trust_env=False) as client:
        for path, methods in routes.items():
            for method in methods:
                for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Basic {token}"}):
                    assert client.request(method, path, headers=headers).status_code == (
                        200 if path in ("/healthz", "/readyz") else 401
                    )
    with pytest.raises(AuthError):
        Sandbox.list(url=url, token="wrong")
    assert Sandbox.create(url=url, token=token).run("echo hi").stdout == "hi\n"
    assert (
        daemon.cli("run", "true", env={"HUTCH_URL": url, "HUTCH_TOKEN": token, "HUTCH_HOME": "/none"}).returncode == 0
    )


def test_the_token_is_stored_hashed_and_the_home_is_private(daemon):
    token = (daemon.home / "token").read_bytes().strip()
    for path in (*daemon.home.glob("hutch.db*"), daemon.home / "daemon.log"):
        assert token not in path.read_bytes()
    for name in ("token", "hutch.db", "hutch.sock"):
        assert stat.S_IMODE((daemon.home / name).stat().st_mode) == 0o600


def test_an_idempotency_key_makes_one_sandbox(daemon):
    def create(body):
        return daemon.http.post("/sandboxes", json=body, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(create, [{"cpus": 1}] * 4))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 200, 201]
    (id,) = {reply.json()["id"] for reply in replies}
    assert create({"cpus": 2}).status_code == 409
    Sandbox.get(id).destroy()
    assert (create({"cpus": 1}).json()["id"], Sandbox.list()) == (id, [])


def test_lists_come_in_pages(daemon):
    ids = [Sandbox.create().id for _ in range(3)]
    first = daemon.http.get("/sandboxes", params={"limit": 2}).json()
    second = daemon.http.get("/sandboxes", params={"limit": 2, "cursor": first["next_cursor"]}).json()
    assert [each["id"] for each in first["sandboxes"] + second["sandboxes"]] == ids[::-1]
    assert second["next_cursor"] is None


def test_exec_answers_plain_clients_in_json(daemon, sandbox):
    reply = daemon.http.post(f"/sandboxes/{sandbox.id}/exec", json={"command": "echo out; echo err >&2; exit 4"}).json()
    assert [reply[field] for field in ("exit_code", "stdout", "stderr", "truncated")] == [4, "out\n", "err\n", False]


def test_bad_requests_get_a_problem_and_change_nothing(daemon, sandbox):
    own = f"/sandboxes/{sandbox.id}"
    for method, path, options, status, complaint in [
        ("POST", "/sandboxes", {"content": b"{", "headers": JSON}, 422, "JSON"),
        ("POST", "/sandboxes", {"content": b"\xff", "headers": JSON}, 400, "not JSON"),
        ("POST", "/sandboxes", {"content": b"[" * 500_000, "headers": JSON}, 400, "nested"),
        ("POST", "/sandboxes", {"content": b'{"cpus": NaN}', "headers": JSON}, 422, "cpus"),
        ("POST", "/sandboxes", {"content": rb'{"name": "\ud800"}', "headers": JSON}, 422, "name"),
        ("POST", "/sandboxes", {"content": rb'{"env": {"\ud800": ""}}', "headers": JSON}, 422, "env"),
        ("POST", "/sandboxes", {"content": rb'{"\ud800": 1}', "headers": JSON}, 422, ""),
        ("POST", "/sandboxes", {"data": {"name": "a"}}, 422, "Content-Type"),
        ("POST", "/sandboxes", {"content": bytes(2 << 20)}, 413, "1M"),
        ("POST", "/sandboxes", {"content": iter([bytes(1 << 20)] * 2)}, 413, "1M"),
        ("POST", "/sandboxes", {"json": {"tags": {str(n): "" for n in range(65)}}}, 422, "64"),
        ("POST", "/sandboxes", {"json": {"image": "absent"}}, 404, "no image"),
        ("GET", "/sandboxes?cursor=" + "9" * 30, {}, 422, "cursor"),
        ("GET", "/sandboxes?tag=bare", {}, 422, "KEY=VALUE"),
        ("GET", "/sandboxes/%00", {}, 404, "no sandbox"),
        ("GET", "/nowhere", {}, 404, "no route"),
        ("PATCH", "/sandboxes", {}, 405, "no route"),
        ("POST", f"{own}/exec", {"json": {"command": []}}, 422, "command"),
        ("POST", f"{own}/exec", {"json": {"command": ["a\0"]}}, 422, "NUL"),
        ("POST", f"{own}/exec", {"json": {"command": "x" * 200_000}}, 422, "bytes long"),
        ("POST", f"{own}/exec", {"json": {"command": "true", "timeout": 0}}, 422, "timeout"),
        ("GET", f"{own}/files/content?path=", {}, 422, "path"),
        ("GET", f"{own}/files/content?path=a%00b", {}, 422, "NUL"),
        ("PUT", f"{own}/files/content?path=a&mode=999", {}, 422, "mode"),
        ("PUT", f"{own}/files/tree?path=a&name=b", {"content": b"not a tree" * 9}, 422, "stream"),
        ("POST", f"{own}/files/changes", {"json": {"action": "explode", "path": "a"}}, 422, "explode"),
    ]:
        reply = daemon.http.request(method, path, **options)
        assert (reply.status_code, reply.headers["Content-Type"]) == (status, "application/problem+json"), (
            path,
            reply.text,
        )
        assert complaint in reply.json()["detail"]
    assert [each.id for each in Sandbox.list()] == [sandbox.id]
    assert (sandbox.processes(), sandbox.files.list()) == ([], [])


def test_endless_headers_are_refused(daemon):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(daemon.home / "hutch.sock"))
        client.sendall(b"GET /healthz HTTP/1.1\r\nEndless: " + b"x" * 70_000)
        assert client.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.slow
def test_requests_over_the_rate_are_refused_and_the_sdk_waits_its_turn(own_daemon):
    daemon = own_daemon("[pool]\nsize = 0\n[server]\nrequests_per_second = 10\n")
    replies = [daemon.http.get("/pools") for _ in range(40)]
    refused = next(reply for reply in replies if reply.status_code != 200)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert [Sandbox.list() for _ in range(5)] == [[]] * 5
    time.sleep(2)  # Leaves an allowance for cleaning up.
