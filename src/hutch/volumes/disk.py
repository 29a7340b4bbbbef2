"""A volume's file: ext4 with a journal, whose blocks the host has all set aside."""

import fcntl
import os
import tempfile
from pathlib import Path

from ..host import programs
from ..host.durable import flush

# What guests see, which leaves lost+found out.
_DATA = "data"
# Discarding or zeroing blocks would give them back to the host.
_FORMAT = ("-qF", "-m0", "-b4096", "-i8192", "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1")
_OPTIONS = "loop,nosuid,nodev,noinit_itable,errors=remount-ro"
_SECONDS = 600


def make(file: Path, size: int) -> None:
    with file.open("xb") as made, tempfile.TemporaryDirectory() as contents:
        os.posix_fallocate(made.fileno(), 0, size)
        (data := Path(contents, _DATA)).mkdir()
        data.chmod(0o777)
        programs.run("mkfs.ext4", *_FORMAT, "-d", contents, file, timeout=_SECONDS)
        os.posix_fallocate(made.fileno(), 0, size)
    flush(file)
    flush(file.parent)


def mount(file: Path, target: Path) -> Path:
    """In a mount namespace of the caller's own, so it needs no undoing. Returns the directory for the guest.

    `mount` takes the loop device that the file already has, if any, so all its users share one file system.
    """
    target.mkdir()
    with file.open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        programs.run("mount", "-n", "-t", "ext4", "-o", _OPTIONS, file, target, timeout=_SECONDS)
    return target / _DATA


def copy(file: Path, target: Path) -> None:
    """As of one moment, for which its writers wait. In a process that thaws it even if the daemon dies.

    Copies take turns, or one would thaw it under another.
    """
    script = """
    flock "$1" mount -n -t ext4 -o "$4" "$1" "$3"
    exec 9<"$3/"
    flock 9
    trap 'fsfreeze --unfreeze "$3"' EXIT
    fsfreeze --freeze "$3"
    cp --reflink=auto --sparse=auto "$1" "$2"
    """
    with tempfile.TemporaryDirectory() as mounted:
        command = ("setsid", "--wait", "unshare", "--mount", "sh", "-ec", script, "sh")
        programs.run(*command, file, target, mounted, _OPTIONS, timeout=24 * 3600)


def set_aside(file: Path) -> None:
    with file.open("r+b") as opened:
        os.posix_fallocate(opened.fileno(), 0, file.stat().st_size)
