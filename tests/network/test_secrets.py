import base64
import json

import pytest
from support import runtime
from support.daemon import eventually
from support.site import UNTRUSTED
from support.traffic import curl, refusals

from hutch import DamagedError, InvalidError, NotFoundError, Sandbox, Secrets

pytestmark = pytest.mark.slow

VALUE, NEXT_VALUE = "sk-made-up/0123456789", "sk-rotated-9876543210"
STARS = "*" * len(VALUE)
API = "https://api.example.com"
# One connection, and a request on it for each line.
ASK_AGAIN = """
import http.client, os, sys
connection = http.client.HTTPSConnection("api.example.com")
for _ in sys.stdin:
    connection.request("GET", "/mirror", headers={"Authorization": os.environ["KEY"]})
    connection.getresponse().read()
"""
WEBSOCKET = r"""
import os, socket, ssl
peer = ssl.create_default_context().wrap_socket(
    socket.create_connection(("api.example.com", 443)), server_hostname="api.example.com").makefile("rwb")
peer.write(b"GET /socket HTTP/1.1\r\nHost: api.example.com\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Extensions: permessage-deflate\r\nAuthorization: %s\r\n\r\n" % os.environb[b"KEY"])
peer.flush()
while peer.readline().strip(): pass
for word in (b"ask", b""):
    print(peer.read(peer.read(2)[1]).decode())
    peer.write(bytes([0x81, 0x80 | len(word), 0, 0, 0, 0]) + word); peer.flush()
"""


@pytest.fixture
def keyed(daemon):
    Secrets().set("KEY", VALUE, hosts=["api.example.com", UNTRUSTED])
    return Sandbox.create(secrets=["KEY"], network={"allow": ["*.example.com"]})


def shell(sandbox, command):
    done = sandbox.run(command, timeout=30 * runtime.PACE)
    return done.stdout + done.stderr


def last(world, header="authorization"):
    return world.site.requests[-1][header]


@pytest.mark.qemu_sample
def test_the_server_gets_the_value_and_the_guest_never_does(world, keyed):
    assert keyed.run("echo $KEY").stdout.strip() == Secrets().get("KEY").placeholder
    reply = shell(keyed, f'curl -si {API}/mirror -H "Authorization: Bearer $KEY" -H "x-api-key: $KEY"')
    assert (last(world), last(world, "x-api-key")) == (f"Bearer {VALUE}", VALUE)
    assert reply.count(f"Bearer {STARS}") == 2
    assert shell(keyed, f'curl -s {API}/mirror?gzip -H "Authorization: $KEY"') == STARS


def test_basic_credentials(world, keyed):
    login = base64.b64encode(f"me:{VALUE}".encode()).decode()
    assert shell(keyed, f'curl -s -u "me:$KEY" {API}/mirror') == "Basic " + "*" * len(login)
    assert last(world) == f"Basic {login}"


def test_it_goes_nowhere_else(world, keyed):
    credential = '-H "Authorization: $KEY"'
    shell(keyed, f'curl -s "{API}/mirror?key=$KEY" -d "$KEY" -A "$KEY" -H "X-Note: $KEY"')
    for url in ("https://b.example.com", "http://api.example.com", f"{API}:8443"):
        assert "hutch-secret-" in shell(keyed, f"curl -s {credential} {url}/mirror")
    assert "Hutch refused" in shell(keyed, f"curl -s {credential} -H 'Host: b.example.com' {API}/mirror")
    assert "Hutch refused" in shell(keyed, f"curl -s {credential} -X TRACE {API}/mirror")
    assert "cannot be trusted" in shell(keyed, f"curl -s {credential} https://{UNTRUSTED}/mirror")
    placeholder = Secrets().get("KEY").placeholder
    assert curl(Sandbox.create(), "-H", f"Authorization: {placeholder}", f"{API}/mirror") == placeholder
    assert len(world.site.requests) == 5
    assert VALUE not in str(world.site.requests)
    assert f"the certificate of {UNTRUSTED} cannot be trusted" in refusals(keyed, 3)[2]


def test_other_ports_and_headers_can_be_named(world, keyed):
    Secrets().set("KEY", VALUE, hosts=["*.example.com:8443"], headers=["X-Note"])
    shell(keyed, 'curl -s https://b.example.com:8443/hello -H "x-note: $KEY"')
    assert last(world, "x-note") == VALUE


def test_streams_are_not_held_back(world, keyed):
    reading = keyed.start(f'curl -sN {API}/trickle -H "Authorization: $KEY"')
    assert next(reading.output()).data == b"data: first\n\n"
    world.loop.call_soon_threadsafe(world.site.go_on.set)
    assert reading.wait().stdout == f"data: first\n\n{STARS}"


def test_websockets(world, keyed):
    assert shell(keyed, ["python3", "-c", WEBSOCKET]) == f"{STARS}\nask\n"
    assert last(world) == VALUE


def test_large_bodies_take_no_memory(daemon, keyed):
    size = 100 << 20
    sent = shell(keyed, f"head -c {size} /dev/zero | curl -sT - {API}/upload")
    assert shell(keyed, f"curl -s '{API}/zeros?size={size}' | sha256sum").split()[0] == sent
    with open(f"/proc/{daemon.egress_pid()}/status") as status:
        assert int(status.read().partition("VmHWM:")[2].split()[0]) < 100 << 10


def test_rotation_and_removal_reach_a_connection_that_is_open(world, keyed):
    asking = keyed.start(["python3", "-c", ASK_AGAIN])

    def ask():
        world.site.requests.clear()
        asking.write("\n")
        return eventually(lambda: world.site.requests)[0]["authorization"]

    assert ask() == VALUE
    Secrets().set("KEY", NEXT_VALUE)
    assert ask() == NEXT_VALUE
    keyed.set_secrets([])
    assert (ask(), keyed.run("echo $KEY").stdout) == (Secrets().get("KEY").placeholder, "\n")
    keyed.set_secrets(["KEY"])
    assert ask() == NEXT_VALUE
    Secrets().remove("KEY")
    assert ask().startswith("hutch-secret-")


def test_it_is_in_no_snapshot_record_log_or_reply_and_outlives_them_all(world, daemon, keyed):
    use = f'curl -si {API}/mirror -H "Authorization: $KEY" | tee reply >/dev/shm/reply'
    shell(keyed, use)
    snapshot, (fork,) = keyed.snapshot(), keyed.fork()
    keyed.pause()
    daemon.restart()
    keyed.resume()
    for sandbox in (keyed, fork, Sandbox.create(snapshot=snapshot)):
        world.site.requests.clear()
        shell(sandbox, use)
        assert last(world) == VALUE
    assert daemon.files_with(VALUE) == []
    assert "snapshots" in [path.parent.parent.name for path in daemon.files_with(STARS)]
    for path in ("/secrets", "/secrets/KEY", "/sandboxes", "/events", "/snapshots"):
        assert VALUE not in daemon.http.get(path).text


def test_bad_secrets_are_refused_without_being_repeated(daemon):
    for name, value, hosts in [
        ("KEY", "short", ["a.com"]),
        ("KEY", f"{VALUE}\r\nX-Other: 1", ["a.com"]),
        ("KEY", VALUE, None),
        *(("KEY", VALUE, [host]) for host in ("*", "*.com", "11.0.0.10", "https://a.com")),
        ("MY-KEY", VALUE, ["a.com"]),
    ]:
        with pytest.raises(InvalidError) as refusal:
            Secrets().set(name, value, hosts=hosts)
        assert VALUE not in str(refusal.value)
    with pytest.raises(NotFoundError, match="no secret 'KEY'"):
        Sandbox.create(secrets=["KEY"])
    Secrets().set("KEY", VALUE, hosts=["a.com"])
    with pytest.raises(InvalidError, match="both a variable and a secret"):
        Sandbox.create(secrets=["KEY"], env={"KEY": "mine"})


def test_the_command_line(world, daemon, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbffrom-a-file\r\n")
    ways = {
        "from-stdin": {"input": "from-stdin\n"},
        "from-a-file": {"arguments": ["--from-file", tmp_path / "key"]},
        "from-the-environment": {"arguments": ["--from-env"], "env": {"KEY": "from-the-environment"}},
    }
    box = Sandbox.create(name="box")
    for value, way in ways.items():
        done = daemon.cli("secret", "set", "KEY", "--host", "api.example.com", *way.pop("arguments", []), **way)
        assert (done.stdout, daemon.cli("secret", "attach", "box", "KEY").returncode) == ("KEY\n", 0)
        shell(box, f'curl -s {API}/hello -H "Authorization: $KEY"')
        assert last(world) == value
    mistake = daemon.cli("secret", "set", "KEY", VALUE)
    assert (mistake.returncode, VALUE in mistake.stderr) == (125, False)
    assert json.dumps(daemon.report("secret", "ls")[0]["hosts"]) == '["api.example.com"]'
    assert daemon.cli("run", "--secret", "KEY", "printenv", "KEY").stdout.startswith("hutch-secret-")
    assert daemon.cli("secret", "rm", "KEY").stdout == "KEY\n"


def test_without_more_settings_programs_trust_hutch_and_hutch_no_stranger(world, own_daemon):
    daemon = own_daemon(f"[pool]\nsize = 0\nspares = 0\n{world.settings(trusted=False)}", world=world)
    Secrets().set("KEY", VALUE, hosts=["api.example.com"])
    sandbox = Sandbox.create(secrets=["KEY"])
    with_its_own_bundle = f"from pip._vendor import requests; print(requests.get({API!r}).text)"
    assert "cannot be trusted" in shell(sandbox, ["python3", "-c", with_its_own_bundle])
    assert world.site.requests == []
    (daemon.home / "key").unlink()
    daemon.restart()
    with pytest.raises(DamagedError, match="set it again"):
        Sandbox.create(secrets=["KEY"])
