"""All traffic here stays inside the namespaces of the tests' own world."""

import hashlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import runtime
from support.daemon import eventually, kill_and_wait
from support.traffic import REACHED, Conversation, curl, outcomes, refusals
from support.world import HOST, HOST_ON_LAN, LAN, OTHER_WEB, WEB

from hutch import BuildError, Images, InvalidError, Pools, Sandbox
from hutch.guest.framing import AGENT_PORT
from hutch.network.hub import HUB_ADDRESS

pytestmark = pytest.mark.slow

ONLY_API = {"allow": ["api.example.com"]}
PRIVATE_NAMES = [
    f"{name}.example.net" for name in ("lan", "lan6", "neighbour6", "mapped", "host", "host6", "loopback", "loopback6")
]


def test_the_public_internet_is_reached_by_default(sandbox):
    assert sandbox.last_seen.network == "public"
    assert outcomes(sandbox, "a.example.com", WEB, "six.example.net", "no.such.name") == [*[REACHED] * 3, "unknown"]
    assert curl(sandbox, "http://a.example.com/hello", "https://b.example.org/hello") == (
        "hello from a.example.comhello from b.example.org"
    )
    assert outcomes(sandbox, WEB, port=9) == ["ECONNREFUSED"]


@pytest.mark.parametrize("network", ["public", {"allow": ["*.example.net", "0.0.0.0/0", "::/0"]}])
def test_the_host_its_lan_and_neighbours_are_not(world, daemon, network):
    sandbox, neighbour = Sandbox.create(network=network), Sandbox.create()
    assert outcomes(sandbox, LAN, HOST, HOST_ON_LAN, HUB_ADDRESS) == ["ECONNREFUSED"] * 4
    assert outcomes(sandbox, *PRIVATE_NAMES) == ["unknown"] * len(PRIVATE_NAMES)
    assert outcomes(sandbox, daemon.address_of(neighbour), port=AGENT_PORT) == ["ECONNREFUSED"]
    assert world.arrivals == []
    assert outcomes(sandbox, "both.example.net") == [REACHED]
    assert world.arrivals == [OTHER_WEB]
    said = refusals(sandbox, 13)
    assert f"{LAN}:7: {LAN} is a private address, and no CIDR allows it" in said
    assert f"lookup of host.example.net: {HOST} is an address of the host, and no CIDR allows it" in said


def test_a_name_that_turns_private_after_its_lookup_is_not_followed(world, daemon):
    sandbox = Sandbox.create(network={"allow": ["turning.example.com"]})
    address = sandbox.run("getent hosts turning.example.com").stdout.split()[0]
    world.names["turning.example.com"] = [LAN]
    assert (outcomes(sandbox, address), world.arrivals) == (["ECONNREFUSED"], [])


def test_a_cidr_opens_a_private_range(daemon):
    sandbox = Sandbox.create(network={"allow": ["10.9.0.8/29:7", "fd00:9::/64", "lan6.example.net"]})
    assert outcomes(sandbox, LAN, HOST_ON_LAN, WEB, "lan6.example.net") == [REACHED, *["ECONNREFUSED"] * 2, REACHED]
    assert outcomes(sandbox, LAN, port=80) == ["ECONNREFUSED"]


def test_none_reaches_nothing_and_says_so_at_once(world, daemon):
    sandbox = Sandbox.create(network="none")
    assert outcomes(sandbox, "a.example.com", WEB) == ["unknown", "ECONNREFUSED"]
    assert refusals(sandbox, 2) == ["lookup of a.example.com: the network is none", f"{WEB}:7: the network is none"]
    assert world.lookups == world.arrivals == []


@pytest.mark.sample
def test_an_allow_list_resolves_and_reaches_nothing_else(world, daemon):
    sandbox = Sandbox.create(network={"allow": ["*.example.com:7", "other.example.net"], "deny": ["bad.example.com"]})
    hosts = "a.b.example.com", "other.example.net", "bad.example.com", "example.com", "leak.example.org", WEB
    assert outcomes(sandbox, *hosts) == [REACHED, REACHED, "unknown", "unknown", "unknown", "ECONNREFUSED"]
    assert set(world.lookups) == {"a.b.example.com", "other.example.net"}
    assert outcomes(sandbox, "a.example.com", port=80) == ["ECONNREFUSED"]
    assert refusals(sandbox, 5) == [
        "lookup of bad.example.com: deny bad.example.com",
        "lookup of example.com: not in the allow list",
        "lookup of leak.example.org: not in the allow list",
        f"{WEB}:7: not in the allow list",
        "a.example.com:80: not in the allow list",
    ]


@pytest.mark.parametrize("network", [ONLY_API, {"deny": ["b.example.org"]}])
def test_another_name_on_the_same_server_is_not_reached(world, daemon, network):
    sandbox = Sandbox.create(network=network)
    assert curl(sandbox, "https://api.example.com/hello") == "hello from api.example.com"
    for scheme, port in (("https", 443), ("http", 80)):
        for way in ("api.example.com", WEB):
            detour = f"b.example.org:{port}:{way}:{port}"
            assert "hello" not in curl(sandbox, "--connect-to", detour, f"{scheme}://b.example.org/hello")
    second_request = ["http://api.example.com/hello", "--next", "-H", "Host: b.example.org", "http://api.example.com/"]
    assert "Hutch refused" in curl(sandbox, *second_request)
    assert {request["host"] for request in world.site.requests} == {"api.example.com"}
    assert any("it asked by TLS for b.example.org" in message for message in refusals(sandbox, 2))


def test_what_is_sent_in_pieces_is_read_all_the_same_and_what_names_no_host_passes_off_the_webs_ports(world, daemon):
    program = r"""
import socket, ssl, time
def answer(port, *pieces):
    with socket.create_connection(("api.example.com", port), 5) as peer:
        for piece in pieces:
            peer.sendall(piece); time.sleep(0.03)
        try: return peer.recv(12)
        except OSError: return None
rest = b" /hello HTTP/1.1\r\nHost: b.example.org\r\n\r\n"
assert answer(7, b"G", b"ET" + rest) == b"HTTP/1.1 403"
assert answer(7, b"GET key") == b"GET key"
assert answer(80, b"SSH-", b"2.0-x" + rest) is None
assert answer(7, b"\x16\x01\0\0" + bytes(274)) == b"\x16\x01" + bytes(10)
nameless = ssl._create_unverified_context()
nameless.wrap_socket(socket.create_connection(("api.example.com", 8443), 5))
try: nameless.wrap_socket(socket.create_connection(("api.example.com", 443), 5))
except OSError: print("as expected")
"""
    done = Sandbox.create(network=ONLY_API).run(["python3", "-c", program])
    assert (done.stderr, done.stdout) == ("", "as expected\n")


def test_udp_fails_at_once_and_any_resolver_is_hutchs(world, sandbox):
    program = f"""
import socket
peer = socket.socket(type=socket.SOCK_DGRAM); peer.settimeout(3); peer.connect(({WEB!r}, 443)); peer.send(b"x")
peer.recv(1)
"""
    assert "ConnectionRefusedError" in sandbox.run(["python3", "-c", program]).stderr
    assert refusals(sandbox) == [f"UDP to {WEB}:443: only TCP and DNS are carried"]
    for options in ("", "options use-vc"):
        sandbox.files.write("/etc/resolv.conf", f"nameserver {OTHER_WEB}\n{options}\n")
        assert outcomes(sandbox, "a.example.com", "lan.example.net") == [REACHED, "unknown"]


def test_new_rules_cut_what_they_forbid_and_nothing_else(daemon):
    sandbox = Sandbox.create(network={"allow": ["a.example.com", "b.example.com"]})
    kept, cut = Conversation(sandbox, "a.example.com"), Conversation(sandbox, "b.example.com")
    assert sandbox.set_network({"deny": ["b.example.com"]}).network["allow"] == ["a.example.com", "b.example.com"]
    assert (kept.say("still"), cut.say("still")) == ("still", "ConnectionResetError")
    assert sandbox.set_network("public").network == "public"
    assert outcomes(sandbox, "c.example.org") == [REACHED]


def test_a_new_deny_cuts_a_connection_that_was_made_by_address(sandbox):
    kept, cut = Conversation(sandbox, "a.example.com"), Conversation(sandbox, "b.example.com")
    sandbox.set_network({"deny": ["b.example.com"]})
    assert (kept.say("still"), cut.say("still")) == ("still", "ConnectionResetError")


def test_bad_rules_are_refused_and_change_nothing(sandbox):
    for network, why in [
        ({"allow": ["https://pypi.org/simple"]}, "is a URL"),
        ({"allow": ["10.0.0.1/8"]}, "ambiguous"),
        ({"deny": ["a.*.com"]}, "not a rule"),
        ({"allow": "pypi.org"}, "list"),
        ({"alow": []}, "did you mean 'allow'"),
        ({"allow": ["a.com"] * 1001}, "at most 1000"),
        ({"allow": ["public"]}, "--network public"),
        ("open", '"public", "none"'),
    ]:
        with pytest.raises(InvalidError, match=why):
            sandbox.set_network(network)
    assert sandbox.info().network == "public"


def test_rules_hold_from_the_first_packet_of_every_new_machine(world, daemon):
    """The guest never stops trying, so any gap would show."""
    source = Sandbox.create(network={"allow": [WEB]})
    knock = f"import socket, time\nwhile 1: socket.socket().connect_ex(({WEB!r}, 7)); time.sleep(0.005)"
    source.start(["python3", "-S", "-c", knock])
    eventually(lambda: world.arrivals)
    open_once = source.snapshot()
    source.pause()
    source.set_network({"allow": [OTHER_WEB]})
    world.arrivals.clear()
    source.resume()
    source.restore(open_once)
    Pools().set(open_once, 1, wait=True)
    others = [*source.fork(2), Sandbox.create(snapshot=open_once, network={"allow": [OTHER_WEB]})]
    for each in (source, *others):
        assert outcomes(each, OTHER_WEB) == [REACHED]
        assert f"{WEB}:7: not in the allow list" in refusals(each)
    assert set(world.arrivals) == {OTHER_WEB}
    assert Sandbox.create(snapshot=open_once).last_seen.network["allow"] == [WEB]
    eventually(lambda: WEB in world.arrivals)


@pytest.mark.microvm_only
def test_a_fork_loses_open_connections_and_its_source_keeps_them(sandbox):
    talk = Conversation(sandbox, WEB)
    reader = sandbox.start(["curl", "--silent", "--no-buffer", "http://a.example.com/trickle"])
    next(reader.output())
    (fork,) = sandbox.fork()
    assert (fork.process(reader.id).wait(10).exit_code, talk.say("again")) == (56, "again")


@pytest.mark.gvisor_only("Connections")
def test_a_snapshot_resets_open_connections_at_both_ends(world, sandbox):
    talk = Conversation(sandbox, WEB)
    reader = sandbox.start(["curl", "--silent", "--no-buffer", "http://a.example.com/trickle"])
    next(reader.output())
    sandbox.snapshot()
    assert reader.wait(10).exit_code == 56
    assert talk.say("again") in ("ConnectionResetError", "ConnectionAbortedError", "BrokenPipeError")
    eventually(lambda: not world.run("host", "ss", "-Htn", f"dst {WEB}", capture_output=True).stdout.count("ESTAB"))
    assert outcomes(sandbox, WEB) == [REACHED]


def test_an_epoll_hears_once_of_a_connection_that_a_snapshot_reset(sandbox):
    program = f"""
import select, socket
(epoll := select.epoll()).register(peer := socket.create_connection(("{WEB}", 7)), select.EPOLLIN)
print(flush=True)
events = epoll.poll()
peer.close()
print(len(events), epoll.poll(0))
"""
    next((process := sandbox.start(["python3", "-Sc", program])).output())
    (fork,) = sandbox.fork()
    for each in [fork] if runtime.MICROVM else [sandbox, fork]:
        assert each.process(process.id).wait(10).stdout == "\n1 []\n"


def test_a_guest_that_was_saved_in_the_middle_of_connecting_has_a_network(world, daemon, sandbox):
    program = f"""
import socket
(lookup := socket.socket(type=socket.SOCK_DGRAM)).connect(({HUB_ADDRESS!r}, 53))
print(flush=True)
print(socket.socket().connect_ex(({OTHER_WEB!r}, 7)))
input()
"""
    silence = f"table ip silence {{ chain in {{ type filter hook input priority 0; ip daddr {OTHER_WEB} drop; }}; }}"
    world.run("outside", "nft", "--file", "-", input=silence)
    try:
        next((connecting := sandbox.start(["python3", "-uc", program])).output())
        eventually(lambda: world.run("host", "ss", "-Htn", "state", "syn-sent", capture_output=True).stdout)
        (fork,) = sandbox.fork()
        sandbox.pause()
        sandbox.resume()
    finally:
        world.run("outside", "nft", "delete", "table", "ip", "silence")
    for each in (sandbox, fork):
        assert len(each.run("hostname -I").stdout.split()) > 1 or runtime.MICROVM
        assert outcomes(each, "a.example.com") == [REACHED]
        eventually(lambda each=each: each.process(connecting.id).info().output_size > 1)


def test_a_guest_that_never_stops_connecting_can_always_be_saved_even_by_a_daemon_that_dies(daemon, sandbox):
    knock = f"import socket\nwhile 1: socket.socket().connect_ex(({WEB!r}, 7))"
    for _ in range(3):
        sandbox.start(["python3", "-S", "-c", knock])
    for _ in range(8):
        sandbox.snapshot().delete()
    with ThreadPoolExecutor(1) as thread:
        saving = thread.submit(sandbox.snapshot)
        pid = daemon.status()["pid"]
        while not saving.done() and not any(daemon.home.glob("machines/*/paused")):
            pass
        kill_and_wait(pid)
        daemon.start()
        saving.result()
    assert outcomes(sandbox, WEB) == [REACHED]


def test_rules_and_connections_outlive_the_daemon(world, daemon):
    sandbox = Sandbox.create(network=ONLY_API)
    talk = Conversation(sandbox, "api.example.com")
    script = "curl -s api.example.com/trickle; curl -s b.example.org; curl -s https://api.example.com/hello?alone"
    running = sandbox.start(script)
    eventually(lambda: world.site.requests)
    daemon.kill()
    world.loop.call_soon_threadsafe(world.site.go_on.set)
    eventually(lambda: world.site.requests[-1]["target"] == "/hello?alone")
    daemon.start()
    assert talk.say("unbroken") == "unbroken"
    assert running.wait().stdout.endswith("hello from api.example.com")
    assert refusals(sandbox) == ["lookup of b.example.org: not in the allow list"]


def test_the_egress_process_has_no_privileges_and_is_replaced_if_it_dies(daemon):
    sandbox, first = Sandbox.create(network=ONLY_API), daemon.egress_pid()
    assert outcomes(sandbox, "api.example.com") == [REACHED]
    status = Path(f"/proc/{first}/status").read_text()
    assert "CapEff:\t0000000000000000" in status
    assert "Uid:\t0" not in status
    kill_and_wait(first, signal.SIGKILL)
    eventually(lambda: outcomes(sandbox, "api.example.com", WEB) == [REACHED, "ECONNREFUSED"])


def test_large_transfers_arrive_whole(daemon):
    sandbox = Sandbox.create(network=ONLY_API)
    sandbox.run("head -c 40M /dev/urandom >data")
    for scheme in ("http", "https"):
        sent = curl(sandbox, "-T", "data", f"{scheme}://api.example.com/upload")
        assert sent == sandbox.run("sha256sum data").stdout.split()[0]
        digest = sandbox.run(f"curl -s '{scheme}://api.example.com/zeros?size={40 << 20}' | sha256sum").stdout
        assert digest.split()[0] == hashlib.sha256(bytes(40 << 20)).hexdigest()


def test_bandwidth_is_shared_by_all_connections(daemon):
    sandbox, url = Sandbox.create(network={"bandwidth": "2M"}), f"http://a.example.com/zeros?size={1 << 20}"
    sandbox.run("head -c 2M /dev/zero >data")
    for command in (f"curl -so 1 {url} & curl -so 2 {url}; wait", "curl -T data a.example.com/upload"):
        started = time.monotonic()
        assert sandbox.run(command).exit_code == 0
        assert time.monotonic() - started > 0.9
    assert sandbox.files.stat("1").size == sandbox.files.stat("2").size == 1 << 20


def test_a_flood_of_refusals_is_summed_up(daemon):
    sandbox = Sandbox.create(network="none")
    outcomes(sandbox, *[WEB] * 50, *(f"n{number}.example.com" for number in range(150)))
    sandbox.destroy()
    said = refusals(sandbox, 102)
    assert said[-2:] == [
        f"{WEB}:7: the network is none (49 more within a minute)",
        "51 others within a minute, too many to list",
    ]


def test_a_build_has_the_network_that_it_is_given(daemon):
    dockerfile = "FROM base\nRUN curl -sSf http://a.example.com/hello >/greeting"
    with pytest.raises(BuildError, match=r"Refused: lookup of a.example.com: not in the allow list"):
        Images().build("fetched", dockerfile=dockerfile, network=ONLY_API)
    with pytest.raises(BuildError, match="the network is none"):
        Images().build("fetched", dockerfile=dockerfile.replace("RUN", "RUN --network=none"))
    Images().build("fetched", dockerfile=dockerfile)
    assert Sandbox.create(image="fetched").files.read("/greeting") == b"hello from a.example.com"


def test_the_command_line(daemon):
    daemon.cli("create", "--name", "box", "--allow", "a.example.com,*.example.org:443", "--bandwidth", "5M")
    assert daemon.cli("network", "box", "--deny", "x.example.org").stdout == (
        "allow a.example.com, *.example.org:443; deny x.example.org; 5M a second\n"
    )
    assert daemon.cli("exec", "box", "curl", "-s", "https://x.example.org").returncode == 6
    eventually(lambda: "lookup of x.example.org: deny x.example.org" in daemon.cli("history", "box").stdout)
    assert daemon.report("network", "box", "public", "--allow", "10.9.0.0/24")["allow"] == ["*", "10.9.0.0/24"]
    assert daemon.report("network", "box", "none") == "none"
