"""Rows 6 and 7: moving files."""

import os
import random
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hutch import Pools, Sandbox

from .baselines import PlainGvisor
from .daemon import daemon_pid
from .figures import Comparison, timed
from .starts import DEFAULT_POOL

_ROUNDS = 7


def large_file(plain: PlainGvisor, scale: int) -> Iterator[Comparison | str]:
    mebibytes = 256 * scale
    up = Comparison(f"6. Upload of {mebibytes} MiB", "runsc exec cat", 2)
    down = Comparison(f"6. Download of {mebibytes} MiB", "runsc exec cat", 2)
    with tempfile.TemporaryDirectory() as scratch, Sandbox.create() as sandbox, plain.running() as theirs:
        Pools().set("base", DEFAULT_POOL, wait=True)
        source, copy = Path(scratch, "source"), Path(scratch, "copy")
        with source.open("wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(mebibytes))
        Path(f"/proc/{daemon_pid()}/clear_refs").write_text("5")  # Resets the peak.
        before = _daemon_peak()
        for _ in range(_ROUNDS):
            os.sync()
            with source.open("rb") as file:
                up.baseline.append(timed(lambda: theirs.exec("sh", "-c", "cat > big", stdin=file)))
            with copy.open("wb") as file:
                down.baseline.append(timed(lambda: theirs.exec("cat", "big", stdout=file)))
            assert copy.stat().st_size == mebibytes << 20
            copy.unlink()
            theirs.exec("rm", "big")
            os.sync()
            up.samples.append({"whole": timed(lambda: sandbox.files.upload(source, "big"))})
            down.samples.append({"whole": timed(lambda: sandbox.files.download("big", copy))})
            assert copy.stat().st_size == mebibytes << 20
            copy.unlink()
            sandbox.files.remove("big")
    yield from (up, down, f"6. The daemon's peak memory grew by {(_daemon_peak() - before) / 1024:.1f} MiB")


def small_files(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    count = 10_000 * scale
    up = Comparison(f"7. Upload of {count} small files", "runsc exec tar", 1)
    down = Comparison(f"7. Download of {count} small files", "runsc exec tar", 1)
    sizes = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch, Sandbox.create() as sandbox, plain.running() as theirs:
        Pools().set("base", DEFAULT_POOL, wait=True)
        source = Path(scratch, "tree")
        for number in range(count):
            (directory := source / str(number // 100)).mkdir(parents=True, exist_ok=True)
            (directory / f"{number}.txt").write_bytes(os.urandom(sizes.randrange(100, 4000)))
        # The copies stay until the end: ext4 is slow to create files where many have just been removed.
        for _ in range(_ROUNDS):
            ours, copy = Path(tempfile.mkdtemp(dir=scratch)), Path(tempfile.mkdtemp(dir=scratch))
            os.sync()
            up.baseline.append(timed(lambda: theirs.pipe_in(["tar", "-cC", scratch, "tree"], "tar", "-x")))
            down.baseline.append(timed(lambda: theirs.pipe_out(["tar", "-xC", copy], "tar", "-c", "tree")))  # noqa: B023
            theirs.exec("rm", "-r", "tree")
            os.sync()
            up.samples.append({"whole": timed(lambda: sandbox.files.upload(source, "tree"))})
            down.samples.append({"whole": timed(lambda: sandbox.files.download("tree", ours))})  # noqa: B023
            assert len(list(ours.glob("*/*"))) == len(list(copy.glob("tree/*/*"))) == count
            sandbox.files.remove("tree", recursive=True)
    yield from (up, down)


def _daemon_peak() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon_pid()}/status").read_text())[0])
