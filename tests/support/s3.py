"""SeaweedFS, on the loopback of the tests' own host, where its many ports are free."""

import contextlib
import json

import httpx

from .daemon import eventually
from .programs import from_conda_forge, running

KEYS = {"access_key": "MADEUPACCESSKEY0", "secret_key": "made/up+secret-key-0123456789"}
ENDPOINT = "http://127.0.0.1:8333"


class S3:
    """The tests look behind the S3 interface, through the filer's own."""

    def __init__(self, world):
        self._world = world
        with world.inside("host"):
            self._filer = httpx.Client(base_url="http://127.0.0.1:8888/buckets", trust_env=False, timeout=30)

    @classmethod
    @contextlib.contextmanager
    def running(cls, world):
        (data := world.directory / "s3").mkdir()
        credentials = [{"accessKey": KEYS["access_key"], "secretKey": KEYS["secret_key"]}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (data / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [from_conda_forge("seaweedfs") / "bin/weed", "server", f"-dir={data}", "-ip=127.0.0.1", "-s3"]
        command += [
            f"-s3.config={data}/s3.json",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=50",
            "-master.peers=none",
        ]
        # It puts sockets in /tmp, where it would find another's.
        own_tmp = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmp /tmp && exec "$@"', "sh"]
        with running([*world.prefix("host"), *own_tmp, *command], data / "log", cwd=data):
            world.await_port("host", "127.0.0.1", 8333)
            server = cls(world)
            # It stores nothing large for its first quarter of a minute.
            eventually(lambda: server.request("PUT", "/store/first", content=bytes(1 << 20)).is_success, 60)
            server.put("ready", b"x")
            yield server

    def request(self, method, path, **options):
        with self._world.inside("host"):
            return self._filer.request(method, path, **options)

    def put(self, key, content):
        self.request("PUT", f"/store/{key}", content=content).raise_for_status()

    def get(self, key):
        reply = self.request("GET", f"/store/{key}")
        return reply.content if reply.is_success else None

    @contextlib.contextmanager
    def outage(self):
        rules = "chain out { type filter hook output priority 0; tcp dport 8333 reject with tcp reset; };"
        self._world.run("host", "nft", "--file", "-", input=f"table ip outage {{ {rules} }}")
        try:
            yield
        finally:
            self._world.run("host", "nft", "delete", "table", "ip", "outage")
