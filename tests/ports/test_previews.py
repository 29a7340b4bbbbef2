import hashlib
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import websockets
from support import runtime
from support.daemon import eventually
from websockets.sync.client import connect

SERVER = """
import hashlib, json, pathlib, threading, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from websockets.sync.server import serve

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Location", "http://localhost:3000/next")
        self.send_header("Set-Cookie", "a=1; Domain=localhost; Path=/")
        self.end_headers()
        self.wfile.write(json.dumps({"path": self.path, **self.headers}).encode())
        while self.path == "/stream" and not pathlib.Path("/tmp/go").exists():
            time.sleep(0.01)
        self.wfile.write(b" ")

    def do_PUT(self):
        digest = hashlib.sha256(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(digest.encode())

ThreadingHTTPServer.request_queue_size = 128
threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", 3000), Handler).serve_forever).start()
echo = serve(lambda peer: [peer.send(message) for message in peer], "127.0.0.1", 3001)
print("ready", flush=True)
echo.serve_forever()
"""


@pytest.fixture
def site(sandbox):
    sandbox.files.upload(Path(websockets.__file__).parent, "/workspace/websockets")
    assert next(sandbox.start(["python3", "-c", SERVER]).output()).data.startswith(b"ready")
    return sandbox


def browser(url):
    """Like one, it knows that any name under localhost is on loopback."""
    parts = urlsplit(url)
    return httpx.Client(base_url=f"http://127.0.0.1:{parts.port}", headers={"Host": parts.netloc}, trust_env=False)


def test_it_has_an_origin_of_its_own_and_the_guest_sees_no_token(daemon, site):
    url, token = site.preview(3000).url, (daemon.home / "token").read_text().strip()
    origin, label = url.rstrip("/"), urlsplit(url).hostname.removesuffix(".localhost")
    assert urlsplit(url).port != urlsplit(daemon.status()["url"]).port
    assert urlsplit(site.preview(3001).url).hostname != urlsplit(url).hostname
    headers = {"Authorization": f"Bearer {token}", "Origin": origin, "Referer": f"{url}a", "Cookie": "theirs=1"}
    reply = browser(url).get(f"/api/v1/status?token={token}", headers=headers)
    assert token not in reply.text
    assert label not in reply.text
    assert {name: reply.json()[name] for name in ("Host", "Origin", "Referer", "Cookie")} == {
        "Host": "localhost:3000",
        "Origin": "http://localhost:3000",
        "Referer": "http://localhost:3000/a",
        "Cookie": "theirs=1",
    }
    assert (reply.headers["Location"], reply.headers["Set-Cookie"]) == (f"{url}next", "a=1; Path=/")


@pytest.mark.slow
def test_streams_websockets_and_many_bodies_at_once(site):
    with browser(site.preview(3000).url) as http:
        with http.stream("GET", "/stream") as reply:
            pieces = reply.iter_raw()
            assert json.loads(next(pieces))["path"] == "/stream"
            site.files.write("/tmp/go", "")
            assert list(pieces) == [b" "]
        bodies = [bytes([number]) * (5 << 20 if number == 0 else 50_000) for number in range(40)]
        replies = ThreadPoolExecutor(len(bodies)).map(lambda body: http.put("/", content=body, timeout=30).text, bodies)
        assert list(replies) == [hashlib.sha256(body).hexdigest() for body in bodies]
    url = urlsplit(site.preview(3001).url)
    with connect(f"ws://{url.netloc}/", sock=socket.create_connection(("127.0.0.1", url.port))) as peer:
        for message in ("text", bytes(range(256)) * 1000):
            peer.send(message)
            assert peer.recv(10) == message
    url = urlsplit(site.preview(3000).url)
    with socket.create_connection(("127.0.0.1", url.port), 10) as peer:
        peer.sendall(f"GET /half HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode())
        peer.shutdown(socket.SHUT_WR)
        assert b'"path": "/half"' in peer.makefile("rb").read()


@pytest.mark.slow
def test_it_wakes_a_paused_sandbox_even_after_a_restart(daemon, site):
    url = daemon.cli("preview", site.id, 3000).stdout.strip()
    site.pause()
    daemon.restart()
    assert json.loads(subprocess.check_output(["curl", "-sS", "--noproxy", "*", f"{url}a"]))["path"] == "/a"
    assert site.info().state == "running"


@pytest.mark.slow
def test_only_the_signed_port_until_it_expires(site):
    url = site.preview(3000).url
    for forged in (url.replace("//3000-", "//3001-"), url.replace(site.id, "0" * 16), f"http://x{url[7:]}"):
        assert browser(forged).get("/").status_code == 403
    brief = site.preview(3000, ttl=runtime.PACE).url
    with pytest.raises(httpx.TransportError):
        browser(brief).get("/stream", timeout=10 * runtime.PATIENCE)
    eventually(lambda: browser(brief).get("/").status_code == 410)
    assert "Nothing in the sandbox takes connections on port 9" in browser(site.preview(9).url).get("/").text
    site.destroy()
    assert browser(url).get("/").status_code == 410
