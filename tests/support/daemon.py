"""A real daemon in a home of its own, and the checks that it leaves nothing behind."""

import contextlib
import json
import os
import select
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from hutch.home import Home
from hutch.host import kernel
from hutch.host.disks import extents
from hutch.host.programs import PATH
from hutch.network.hub import Link

from . import runtime

HUTCH = str(Path(sys.executable).with_name("hutch"))


def eventually(condition, seconds=15):
    """Returns the first true result."""
    deadline = time.monotonic() + seconds * runtime.PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return result


class Daemon:
    """In a `world`, it runs on that one's host. Anywhere else, its sandboxes have no network unless they ask."""

    def __init__(self, config="", parent=None, world=None):
        self.prefix = world.prefix("host") if world else []
        if not world:
            config += '\n[network]\ndefault = "none"\nresolvers = ["127.0.0.1:9"]\n'
        if "[runtimes]" not in config:
            config += f'\n[runtimes]\ndefault = "{runtime.NAME}"\nemulation = true\n'
        if runtime.NAME == "firecracker" and "[setup]" not in config and (own := shutil.which("firecracker")):
            config += f'\n[setup]\nfirecracker = "{own}"\n'
        self.home = Path(tempfile.mkdtemp(prefix="hutch-", dir=parent or "/var/tmp"))
        (self.home / "hutch.toml").write_text(config)
        self.env = {"PATH": PATH, "HUTCH_HOME": str(self.home), "HUTCH_PORT": "0", "HOST_ONLY": "not for guests"}
        if "HUTCH_CACHE" in os.environ:
            self.env["HUTCH_CACHE"] = os.environ["HUTCH_CACHE"]
        self.http = httpx.Client(
            transport=httpx.HTTPTransport(uds=str(self.home / "hutch.sock")),
            base_url="http://hutch/api/v1",
            timeout=60 * runtime.PATIENCE,
        )
        self._cgroup_parents = set()

    def cli(self, *arguments, env=None, text=True, **options):
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        command = [*self.prefix, HUTCH, *map(str, arguments)]
        return subprocess.run(command, env=self.env | (env or {}), capture_output=True, text=text, **options)

    def report(self, *arguments):
        done = self.cli(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def start(self):
        if not Home(self.home).is_served():
            done = self.cli("serve", "--detach")
            assert done.returncode == 0, done.stderr
        self.manifests()

    def status(self):
        return self.http.get("/status").json()

    def kill(self, number=signal.SIGKILL):
        self.manifests()
        kill_and_wait(self.status()["pid"], number)
        eventually(lambda: not Home(self.home).is_served())  # A child has its socket until that runs its program.

    def restart(self):
        self.kill()
        self.start()

    def manifests(self):
        found = {}
        for path in self.home.glob("machines/*/machine.json"):
            try:
                found[path.parent.name] = manifest = json.loads(path.read_text())
            except FileNotFoundError:
                continue
            self._cgroup_parents |= {Path(cgroup).parent for cgroup in manifest["cgroup"].values()}
        return found

    def manifest_of(self, sandbox):
        with contextlib.closing(sqlite3.connect(self.home / "hutch.db")) as database:
            (machine,) = database.execute("SELECT machine FROM sandboxes WHERE id = ?", [sandbox.id]).fetchone()
        return self.manifests()[machine]

    def address_of(self, sandbox):
        """As the hub knows it."""
        return Link(**self.manifest_of(sandbox)["link"]).guest_address

    def pool_pids(self):
        unused = {path.parent.name for path in self.home.glob("machines/*/unused")}
        return [
            manifest["instance"]["pid"]
            for id, manifest in self.manifests().items()
            if id in unused and manifest["edition"]
        ]

    def in_hub(self, *command):
        nsenter = ["nsenter", f"--net={self.home}/network"]
        return subprocess.run([*nsenter, *command], capture_output=True, text=True, check=True, env=self.env).stdout

    def remove_tasks(self):
        while tasks := self.http.get("/tasks").json()["tasks"]:
            for task in tasks:
                self.http.post(f"/tasks/{task['id']}/cancel").raise_for_status()
            for task in tasks:
                self.http.get(f"/tasks/{task['id']}", params={"wait": 50})
                self.http.delete(f"/tasks/{task['id']}").raise_for_status()

    def destroy_all(self):
        self.remove_tasks()
        left = [each for each in self.http.get("/sandboxes").json()["sandboxes"] if "task-role" in each["tags"]]
        assert not left, "tasks left sandboxes"
        while sandboxes := self.http.get("/sandboxes").json()["sandboxes"]:
            for sandbox in sandboxes:
                self.http.delete(f"/sandboxes/{sandbox['id']}", params={"force": True}).raise_for_status()
        for pool in self.http.get("/pools").json()["pools"]:
            if pool["image"] != "base":
                self.http.delete(f"/pools/{pool['image'] or pool['snapshot']}").raise_for_status()
        for snapshot in self.http.get("/snapshots", params={"limit": 1000}).json()["snapshots"]:
            self.http.delete(f"/snapshots/{snapshot['id']}")
        for image in self.http.get("/images").json()["images"][:-1]:
            self.http.delete(f"/images/{image['name']}").raise_for_status()
        for kind in ("secrets", "volumes"):
            for each in self.http.get(f"/{kind}").json()[kind]:
                self.http.delete(f"/{kind}/{each['name']}").raise_for_status()

    def egress_pid(self):
        return json.loads((self.home / "egress.json").read_text())["pid"]

    def files_with(self, *texts):
        """Those of the home, but for images and runtimes, that have any. Some have holes of many gigabytes."""
        found = []
        for path in self.home.rglob("*"):
            if path.is_file() and not path.is_relative_to(self.home / "parts") and path.name != "network":
                with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                    pieces = (os.pread(file.fileno(), end - start, start) for start, end in extents(file.fileno()))
                    found += [path] * any(os.fsencode(text) in piece for piece in pieces for text in texts)
        return found

    def debris(self):
        """Files that belong to no listed snapshot or paused sandbox."""
        kept = {each["id"] for each in self.http.get("/snapshots", params={"limit": 1000}).json()["snapshots"]}
        others = [path.name for path in self.home.glob("snapshots/*") if path.name not in kept]
        drafts = [path.name for path in self.home.glob("parts/.*")]
        if not self.http.get("/tasks").json()["tasks"]:
            drafts += [path.name for path in self.home.glob("tasks/*")]
        volumes = {f"{each['id']}.ext4" for each in self.http.get("/volumes").json()["volumes"]}
        drafts += [path.name for path in self.home.glob("volumes/*") if path.name not in volumes]
        return drafts + (others if len(others) != self.status()["paused"] else [])

    def holdings(self):
        """How many there are of each thing that a machine has."""
        self.manifests()
        loops = [_read(path) for path in Path("/sys/block").glob("loop*/loop/backing_file")]
        counts = {
            "directories": len(list(self.home.glob("machines/*"))),
            "disks": sum(self.home.name in backing for backing in loops),
        }
        for parent in self._cgroup_parents:
            if parent.exists():
                counts[str(parent)] = sum(path.is_dir() for path in parent.iterdir())
        if (self.home / "network").exists():
            counts["links"] = len(json.loads(self.in_hub("ip", "-json", "link", "show", "type", "veth")))
        return counts

    def assert_holds_only_its_pool(self):
        def leaks():
            pools = self.http.get("/pools").json()["pools"]
            expected = sum(pool["ready"] for pool in pools) + self.status()["spares"]
            children = " ".join(map(_read, Path(f"/proc/{self.status()['pid']}/task").glob("*/children"))).split()
            zombies = [pid for pid in children if ") Z " in _read(Path(f"/proc/{pid}/stat"))]
            with_disks = sum(not manifest["recipe"]["shape"] for manifest in self.manifests().values())
            counts = self.holdings().items()
            found = {name: count for name, count in counts if count != (with_disks if name == "disks" else expected)}
            return found | {name: left for name, left in {"zombies": zombies, "files": self.debris()}.items() if left}

        try:
            eventually(lambda: not leaks())
        except AssertionError:
            raise AssertionError(f"leaked: {leaks()}") from None

    def close(self):
        """Keeps the home, with its log, if anything is wrong."""
        self.start()
        self.destroy_all()
        egress = Path(f"/proc/{self.egress_pid()}/stat")
        assert self.cli("shutdown").returncode == 0
        eventually(lambda: ") Z " in _read(egress) or not egress.exists())
        eventually(lambda: not any(self.holdings().values()))
        assert not [parent for parent in self._cgroup_parents if parent.exists()]
        assert str(self.home) not in Path("/proc/self/mountinfo").read_text()
        for log in (self.home / "daemon.log", self.home / "egress.log"):
            assert "Traceback" not in log.read_text(), f"see {log}"
        self.http.close()
        shutil.rmtree(self.home)


def kill_and_wait(pid, number=signal.SIGKILL):
    fd = kernel.pidfd_open(pid)
    try:
        kernel.pidfd_send_signal(fd, number)
        assert select.select([fd], [], [], 30 * runtime.PATIENCE)[0]
    finally:
        os.close(fd)


def _read(path):
    try:
        return path.read_text()
    except OSError:
        return ""
