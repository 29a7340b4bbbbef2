"""All traffic here stays inside the namespaces of the test's own daemon."""

import errno
import json
import re
import socket
import sys

import pytest
from support import runtime

from hutch import Sandbox
from hutch.guest.framing import AGENT_PORT

CONNECT = "import socket, sys; print(socket.socket().connect_ex((sys.argv[1], int(sys.argv[2]))))"


def test_the_hub_leads_nowhere(daemon, sandbox):
    assert daemon.in_hub("cat", "/proc/sys/net/ipv4/ip_forward") == "0\n"
    links = json.loads(daemon.in_hub("ip", "-json", "-details", "link"))
    assert {link["linkinfo"]["info_kind"] for link in links if link["ifname"] != "lo"} == {"veth", "tun"}
    routes = json.loads(daemon.in_hub("ip", "-json", "route", "show", "table", "all"))
    assert [(route["type"], route["dev"]) for route in routes if route["dst"] == "default"] == [("local", "lo")]
    assert "hook prerouting priority mangle; policy drop;" in daemon.in_hub("nft", "list", "ruleset")


def test_a_sandbox_reaches_neither_a_neighbour_nor_the_hosts_loopback(daemon, sandbox):
    def connect(address, port):
        return int(sandbox.run(["python3", "-c", CONNECT, address, str(port)]).stdout)

    assert connect(daemon.address_of(Sandbox.create()), AGENT_PORT) == errno.ECONNREFUSED
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert connect(*ours.getsockname()) == errno.ECONNREFUSED


def test_a_user_inside_cannot_command_the_agent(sandbox):
    program = f"""
import socket, subprocess
address = subprocess.getoutput("hostname -I").split()[0]
print(socket.create_connection((address, {AGENT_PORT})).recv(1))
"""
    assert sandbox.run(["python3", "-c", program], user="user", timeout=10).stdout == "b''\n"
    for attempt in ("kill -9 1", "ls /run/hutch/private", "cat /proc/1/mem", "echo x >/run/hutch/metadata.json"):
        assert sandbox.run(attempt, user="user").exit_code != 0


def test_the_key_that_a_machine_booted_with_is_void_once_it_is_claimed(daemon, sandbox):
    environment = dict(each.split("=", 1) for each in sandbox.run("tr '\\0' '\\n' </proc/1/environ").stdout.split())
    program = f"""
import socket
import sys
from hutch.guest.framing import *
agent = socket.create_connection(({daemon.address_of(sandbox)!r}, AGENT_PORT), 10)
agent.sendall(json_frame(Kind.REQUEST, dict(key={environment["HUTCH_KEY"]!r}, call="ping", arguments={{}})))
print(agent.recv(100))
"""
    sandbox.start("sleep 60")  # Keeps it awake.
    assert daemon.in_hub(sys.executable, "-c", program) == "b''\n"


def test_nothing_of_the_host_is_inherited(sandbox):
    assert "HOST_ONLY" not in sandbox.run("env; cat /proc/1/environ").stdout
    assert sandbox.files.read("/etc/resolv.conf") == b"nameserver 198.18.0.1\n"
    assert sandbox.run("ls /etc/apt/apt.conf.d /etc/apt/sources.list.d | grep -c mmdebstrap").stdout == "0\n"
    assert ("Debian" if runtime.MICROVM else "gVisor") in sandbox.run("dmesg").stdout


def test_the_sandbox_is_not_root_on_the_host(daemon, sandbox):
    with open(f"/proc/{daemon.manifest_of(sandbox)['instance']['pid']}/status") as status:
        assert min(map(int, re.search(r"Uid:(.*)", status.read())[1].split())) >= 65534


def test_sandboxes_share_no_files(daemon, sandbox):
    sandbox.run("echo mine | tee /tmp/x /etc/debian_version")
    assert Sandbox.create().run("cat /tmp/x /etc/debian_version").stdout.find("mine") == -1


@pytest.mark.parametrize("mishap", ["pkill -9 -f '[p]ython'", "kill -9 -1", "kill 1", "rm -rf /usr /etc /var /.hutch"])
@pytest.mark.slow
def test_the_agent_survives_what_programs_do_by_mistake(sandbox, mishap):
    sandbox.run(mishap)
    sandbox.files.write("/after/file", "still here")
    assert sandbox.files.read("/after/file") == b"still here"
    sandbox.files.remove("/after", recursive=True)
