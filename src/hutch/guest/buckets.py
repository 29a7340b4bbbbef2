"""Buckets, each mounted by an rclone of its own. That has no keys: the host signs its requests."""

import contextlib
import errno
import json
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial

from . import clock, fuse, libc, system
from .family import Family
from .kernel import Kernel
from .refusal import Refusal
from .system import PRIVATE, RUN

RCLONE = "rclone"
_BIN = f"{RUN}/private/bin"
_NAMED = 20
# rclone has this program mount for it, and hand it a descriptor. The agent alone may mount, and has done so.
_FUSERMOUNT = f"""#!{PRIVATE}/loader {PRIVATE}/agent
import os, socket
socket.send_fds(socket.socket(fileno=int(os.environ["_FUSE_COMMFD"])), [b"."], [int(os.environ["FUSE_FD"])])
"""
_FLAGS = (
    *("--config=/dev/null", "--s3-provider=Other", "--s3-no-check-bucket", "--s3-list-version=2", "--quiet"),
    *("--use-server-modtime", "--allow-other", "--umask=0", "--dir-cache-time=3s", "--buffer-size=4M"),
    *("--s3-chunk-size=8M", "--s3-upload-concurrency=2", "--low-level-retries=2", "--timeout=5m"),
    # A file leaves the cache once it is uploaded, or rclone would go by that copy's size after others had changed it.
    *("--vfs-cache-mode=writes", "--vfs-write-back=200ms", "--vfs-cache-max-age=1ms", "--vfs-cache-poll-interval=1s"),
    # Or it would take an encrypted bucket's ETags for corruption, and delete the file. The host drops the header.
    "--s3-server-side-encryption=aws:kms",
    # Or it would look at a file that it has just sent, and delete what somebody else had put there meanwhile.
    "--s3-no-head",
    # Or it would read the table of mounts, which waits for its own if a program is already using that.
    "--allow-non-empty",
)
# Without default_permissions, gVisor would not ask for a file's size again when it is opened.
_OPTIONS = f"rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read={fuse.MAX_READ}"
_MS_RDONLY, _DETACH = 1, 2
_CHECK_SECONDS, _START_SECONDS, _STALL_SECONDS, _RETRY_SECONDS = 35, 20, 8, 2
_FAILURE = re.compile(r"ERROR : (.*): vfs cache: failed to upload try #\d+, will retry in \S+ (.*)", re.DOTALL)
_ENOUGH_FAILURES = 8


class Mount:
    def __init__(self, id: str, path: str, prefix: str, read_only: bool, endpoint: str, private: int) -> None:
        self.path, self.pid, self.wanted = path, 0, True
        self._id, self._prefix, self._read_only, self._endpoint, self._private = (
            id,
            prefix,
            read_only,
            endpoint,
            private,
        )
        self._cache = f"/proc/self/fd/{private}/bucket-{id}"
        self._gone, self.last_error = threading.Event(), ""
        self._failed_at: dict[str, float] = {}
        self._hurrying: list[threading.Thread] = []

    def check(self) -> None:
        """Lists it, since a mount would say no more of wrong keys than that there was an error."""
        from urllib import error, parse, request  # Not at the top: it would slow every boot.

        query = parse.urlencode({"list-type": 2, "max-keys": 1, "prefix": self._prefix}, quote_via=parse.quote)
        try:
            opener = request.OpenerDirector()
            opener.add_handler(request.HTTPHandler())
            with opener.open(f"{self._endpoint}/{self._id}?{query}", timeout=_CHECK_SECONDS) as reply:
                status, text = reply.status, reply.read(10_000).decode(errors="replace")
        except (error.URLError, OSError) as failure:
            status, text = 503, f"<Message>{failure}</Message>"
        if status != 200 or "<ListBucketResult" not in text:
            said = (
                ": ".join(re.findall(r"<(?:Code|Message|Region)>([^<]*)<", text)) or f"status {status}, and no listing"
            )
            raise Refusal("conflict" if status >= 500 else "invalid", f"The bucket cannot be listed. {said}")

    def start(self, kernel: Kernel, family: Family) -> None:
        if os.path.exists(self.path) and not os.path.isdir(self.path):
            raise Refusal("invalid", "That is a file, not a directory.")
        os.makedirs(self.path, exist_ok=True)
        os.makedirs(stand_in := f"{_BIN}/{self._id}", exist_ok=True)  # rclone looks at its mount point first.
        system.write_file(f"{_BIN}/fusermount", _FUSERMOUNT)
        os.chmod(f"{_BIN}/fusermount", 0o700)
        self.path = os.path.realpath(self.path)
        device, (ours, theirs) = os.open("/dev/fuse", os.O_RDWR), fuse.server_ends()
        with contextlib.ExitStack() as undo, theirs:
            undo.callback(os.close, device)
            undo.enter_context(ours)
            options = f"fd={device},{_OPTIONS}"
            source, kind = kernel.fuse_source()
            system.mount(source, self.path, kind, system.NOSUID_NODEV | _MS_RDONLY * self._read_only, options)
            undo.callback(self._detach)
            rclone = self._spawn(stand_in, theirs.fileno(), family.enter())
            undo.pop_all()
        threading.Thread(target=fuse.FuseRelay(device, ours).run, daemon=True).start()
        rclone.returncode, self.pid, self._gone = 0, rclone.pid, threading.Event()  # The process table reaps it.
        again = partial(self.start, kernel, family)
        threading.Thread(target=self._keep_running, args=[rclone, again, self._gone], daemon=True).start()

    def await_rclone(self) -> None:
        """On another thread, since a look at a mount that rclone never took over would never end."""
        answered, gone, deadline = threading.Event(), self._gone, clock.now() + _START_SECONDS

        def look() -> None:
            with contextlib.suppress(OSError):
                os.statvfs(self.path)
                answered.set()

        threading.Thread(target=look, daemon=True).start()
        while not answered.wait(0.05):
            if gone.is_set() or clock.now() > deadline:
                self.discard()
                self._detach()
                raise Refusal("conflict", f"rclone did not start. {self.last_error}")

    def stop(self, force: bool) -> None:
        until = clock.now() + _STALL_SECONDS * (not force)
        for thread in self._hurrying:  # Each has a file open.
            thread.join(max(until - clock.now(), 0))
        try:
            libc.call("umount2", self.path, _DETACH * force)
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise Refusal(
                    "conflict", f"{self.path} is in use: a process has a file or its directory there."
                ) from None

    def discard(self) -> None:
        import shutil  # Not at the top: it would slow every boot.

        self.wanted = False
        self.kill()
        shutil.rmtree(self._cache, ignore_errors=True)

    def kill(self) -> None:
        if not self._gone.is_set() and self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._gone.wait(_STALL_SECONDS)

    def cached(self) -> dict[str, bool]:
        """The files in rclone's cache, and by its notes whether each has writes that the bucket has not."""
        found = {}
        for directory, _, names in os.walk(f"{self._cache}/vfsMeta"):
            for path in (f"{directory}/{name}" for name in names):
                try:
                    dirty = json.loads(system.read_file(path))["Dirty"]
                except ValueError:  # It is being written, or has just gone.
                    dirty = os.path.exists(path)
                found[os.path.join(self.path, path.partition(f"/{self._id}/{self._prefix}")[2])] = dirty
        return found

    def pending(self) -> set[str]:
        return {path for path, dirty in self.cached().items() if dirty}

    def flush(self, until: float) -> None:
        """Waits until only files that are open or newer are pending, or uploads have only failed for a while."""
        awaited, left, moved_at, retried_at = self.pending(), -1, 0.0, 0.0
        while (awaited := (awaited & self.pending()) - _open_files()) and (now := clock.now()) < until:
            if len(awaited) != left:
                left, moved_at, retried_at, self._failed_at = len(awaited), now, now, {}
            elif self._failures_after(moved_at + _STALL_SECONDS, awaited) >= min(left, _ENOUGH_FAILURES):
                return
            elif now - retried_at > _RETRY_SECONDS:
                retried_at = now
                (thread := threading.Thread(target=_hurry, args=[list(awaited)[:_NAMED]], daemon=True)).start()
                self._hurrying = [*filter(threading.Thread.is_alive, self._hurrying), thread]
            time.sleep(0.05)

    def await_empty_cache(self) -> None:
        """What a saved guest has there may be out of date by the time that it runs again."""
        until = clock.now() + _RETRY_SECONDS
        while {path for path, dirty in self.cached().items() if not dirty} - _open_files() and clock.now() < until:
            time.sleep(0.05)

    def forget_listings(self) -> None:
        if self.pid and not self._gone.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGHUP)

    def _failures_after(self, moment: float, paths: set[str]) -> int:
        return sum(self._failed_at.get(path, 0) > moment for path in paths)

    def _spawn(self, stand_in: str, requests: int, join: Callable[[], object] | None) -> "subprocess.Popen[bytes]":
        command = [f"{PRIVATE}/loader", f"{PRIVATE}/{RCLONE}", "mount", f":s3:{self._id}/{self._prefix}", stand_in]
        env = {"LD_LIBRARY_PATH": f"{PRIVATE}/lib", "PYTHONHOME": PRIVATE, "PATH": _BIN, "HOME": _BIN}
        return subprocess.Popen(
            [*command, *_FLAGS, f"--s3-endpoint={self._endpoint}", f"--cache-dir={self._cache}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env | {"FUSE_FD": str(requests), "GOMAXPROCS": "2"},
            cwd="/",
            pass_fds=[requests, self._private],
            start_new_session=True,
            preexec_fn=join,
        )

    def _keep_running(
        self, rclone: "subprocess.Popen[bytes]", again: Callable[[], None], gone: threading.Event
    ) -> None:
        """A careless `kill -9 -1` takes rclone too. The next one sends what it had not."""
        assert rclone.stdout
        with rclone.stdout:
            for line in map(os.fsdecode, rclone.stdout):
                if failure := _FAILURE.search(line):
                    self._failed_at[os.path.join(self.path, failure[1])] = clock.now()
                self.last_error = (failure[2] if failure else line).strip()[:300] or self.last_error
        gone.set()
        time.sleep(0.2)
        if self.wanted:
            self._detach()
            again()

    def _detach(self) -> None:
        with contextlib.suppress(OSError):
            libc.call("umount2", self.path, _DETACH)


class Mounts:
    def __init__(self, private: int, kernel: Kernel) -> None:
        self._private = private
        self._all: dict[str, Mount] = {}
        self._kernel = kernel
        self._family: Family | None = None

    def pids(self) -> list[int]:
        return [mount.pid for mount in list(self._all.values())]

    def mount(self, id: str, path: str, prefix: str, read_only: bool, endpoint: str) -> None:
        """One that is already there is only checked."""
        (mount := Mount(id, path, prefix, read_only, endpoint, self._private)).check()
        if id not in self._all:
            self._family = self._family or self._kernel.family("buckets")
            mount.start(self._kernel, self._family)
            mount.await_rclone()
            self._all[id] = mount

    def flush(self, seconds: float, id: str | None, saving: bool) -> dict[str, object]:
        """Says what is pending afterwards: `stuck` are the files that were closed, and `open` the rest."""
        mounts, until = [m for key, m in list(self._all.items()) if id in (None, key)], clock.now() + seconds
        closed = {path for mount in mounts for path in mount.pending()} - _open_files()
        for mount in mounts:
            mount.flush(until)
            if saving:
                mount.await_empty_cache()
        pending = {path for mount in mounts for path in mount.pending()}
        stuck = pending & closed - _open_files()
        named = {"stuck": sorted(stuck)[:_NAMED], "open": sorted(pending - stuck)[:_NAMED]}
        return {
            **named,
            "count": len(pending),
            "error": next((m.last_error for m in mounts if m.pending() & stuck), ""),
        }

    def forget_listings(self) -> None:
        for mount in list(self._all.values()):
            mount.forget_listings()

    def unmount(self, id: str, force: bool) -> bool:
        """False, and it stays, if writes are pending and it is not forced."""
        if mount := self._all.get(id):
            mount.stop(force)
            if not force and mount.pending():
                mount.kill()  # It is mounted again.
                return False
            self._all.pop(id).discard()
        return True

    def abandon(self) -> None:
        for id in list(self._all):
            self.unmount(id, force=True)


def _open_files() -> set[str]:
    found = set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd") if pid != "1" else []:
                with contextlib.suppress(OSError):
                    found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return found


def _hurry(paths: list[str]) -> None:
    """After failures rclone waits up to five minutes to try again, unless the file is used."""
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            file.read(1)
