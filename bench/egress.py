"""Row 12: downloads, from a server in the tests' own network namespaces."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

from hutch import Sandbox, Secrets
from tests.support.daemon import Daemon
from tests.support.world import WEB, World

from .baselines import PlainGvisor
from .figures import Comparison, timed

_HOST = "api.example.com"
_ROUNDS = 7


def download(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    size = 256 * scale << 20
    with contextlib.closing(world := World()), contextlib.closing(daemon := Daemon(world.settings(), world=world)):
        daemon.start()
        with patch.dict(os.environ, HUTCH_HOME=str(daemon.home), HUTCH_URL=""):
            Secrets().set("KEY", "made-up-key-0123456789", hosts=[_HOST])
            free, listed = Sandbox.create(), Sandbox.create(network={"allow": [_HOST]})
            keyed = Sandbox.create(network={"allow": [_HOST]}, secrets=["KEY"])
        for title, sandbox, scheme, target in [
            ("HTTPS through an allow-list", listed, "https", 0.8),
            ("HTTP through an allow-list", listed, "http", 0.8),
            ("HTTPS from a secret's host", keyed, "https", 0.4),
            ("HTTPS with no rules", free, "https", 0),
        ]:
            curl = ["curl", "-sSfo", "/dev/null", "-w", "%{size_download}", f"{scheme}://{_HOST}/zeros?size={size}"]
            on_host = [*curl, "--noproxy", "*", "--cacert", str(world.ca_file), "--resolve", f"{_HOST}:443:{WEB}"]

            def fetch(where: Sandbox | None, curl: list[str] = curl, on_host: list[str] = on_host) -> None:
                done = where.run(curl) if where else world.run("host", *on_host, capture_output=True)
                assert done.stdout == str(size), done.stderr

            against = None if sandbox is free else free
            row = Comparison(f"12. {size >> 20} MiB by {title}", "no rules" if against else "curl on the host", target)
            for _ in range(_ROUNDS):
                row.baseline.append(timed(partial(fetch, against)))
                row.samples.append({"whole": timed(partial(fetch, sandbox))})
            yield row
