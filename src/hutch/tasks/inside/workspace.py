"""Gives a workspace to its agent, and says what the agent has changed in it.

The measure is kept by Hutch's own git, in a repository that only root can reach. Nothing in the workspace's `.git`
is read once the agent has started.
"""

import contextlib
import json
import os
import re
import stat
import subprocess
import sys
import time

_GIT = ["/.hutch/loader", "--inhibit-cache", "--library-path", "/.hutch/lib", "/.hutch/git"]
_ENVIRONMENT = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": "/dev/null", "GIT_LITERAL_PATHSPECS": "1"}
_EMPTY_BLOB, _EMPTY_TREE = b"e69de29bb2d1d6434b8b29ae775ad8c2e48c5391", "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
_USER_ID = 1000
# Files are taken as the bytes that they are, whatever the workspace's .gitattributes say.
_RAW = "* -text -filter -ident -working-tree-encoding !eol !diff\n"
# One pack, uncompressed, is far quicker to write than a file for each.
_QUICKLY = ["-c", "core.bigFileThreshold=0", "-c", "core.compression=0", "-c", "core.fsync=none"]


def git(*arguments: str | bytes, given: bytes = b"", check: bool = True) -> bytes:
    done = subprocess.run([*_GIT, *arguments], input=given, capture_output=True, env=_ENVIRONMENT)
    if done.returncode and check:
        sys.exit(done.stderr.decode(errors="replace") or f"git was ended by signal {-done.returncode}")
    return done.stdout


def names(listing: bytes) -> list[bytes]:
    return listing.split(b"\0")[:-1]


class Measure:
    def __init__(self, private: str, mounts: list[str], largest: int) -> None:
        self._directory, self._largest = f"{private}/git", largest
        self.notes = f"{self._directory}/notes.json"
        below = [os.path.relpath(path) for path in mounts if path.startswith(f"{os.getcwd()}/")]
        self._excluding = ["--exclude-standard", *("--exclude=/" + re.sub(r"(\W)", r"\\\1", path) for path in below)]
        self.repositories = [b""]
        self.oversized: list[bytes] = []

    def git(self, *arguments: str | bytes, given: bytes = b"") -> bytes:
        return git(f"--git-dir={self._directory}", "--work-tree=.", *arguments, given=given)

    def begin(self, exclusions: bytes = b"") -> None:
        if os.path.exists(self._directory):  # The sandbox comes from a snapshot of another task's.
            os.rename(self._directory, f"{self._directory}-{time.time_ns()}")
        for name in ("objects", "refs", "info"):
            os.makedirs(f"{self._directory}/{name}")
        for name, text in (("HEAD", "ref: refs/heads/main\n"), ("info/attributes", _RAW)):
            with open(f"{self._directory}/{name}", "w") as file:
                file.write(text)
        with open(f"{self._directory}/info/exclude", "wb") as ours:
            ours.write(exclusions)

    def has_index(self) -> bool:
        return os.path.exists(f"{self._directory}/index")

    def untracked(self) -> list[bytes]:
        """git looks inside another repository only if the index has something there."""
        found, stand_ins = self._others(), []
        while nested := [name for name in found if name.endswith(b"/") and name not in self.repositories]:
            self.repositories += nested
            stand_ins += (new := [name + b".hutch-stand-in" for name in nested])
            entries = b"".join(b"100644 %b\t%b\0" % (_EMPTY_BLOB, name) for name in new)
            self.git("update-index", "-z", "--index-info", given=entries)
            found = self._others()
        self.remove(stand_ins)
        return found

    def ignored(self) -> list[bytes]:
        return self._others("--ignored", "--directory")

    def fitting(self, paths: list[bytes], since: int = 0) -> tuple[list[bytes], list[bytes]]:
        """Those that git can take, and those that are no longer files. Any that is too large is set aside."""
        taken, gone = [], []
        for path in paths:
            try:
                status = os.lstat(path)
            except OSError:
                gone.append(path)
                continue
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                gone.append(path)
            elif status.st_size <= self._largest:
                taken.append(path)
            elif status.st_ctime_ns >= since:
                self.oversized.append(path)
        return taken, gone

    def add(self, paths: list[bytes]) -> None:
        self._update(paths, "--add", "--replace", "--remove")

    def remove(self, paths: list[bytes]) -> None:
        self._update(paths, "--force-remove")

    def _update(self, paths: list[bytes], *how: str) -> None:
        if paths:
            self.git(*_QUICKLY, "update-index", *how, "-z", "--stdin", given=b"\0".join([*paths, b""]))

    def _others(self, *more: str) -> list[bytes]:
        return names(self.git("ls-files", "-z", "--others", *self._excluding, *more))


def furnish(private: str, mounts: list[str], user: str, patches: list[str]) -> object:
    for patch in patches:
        if os.path.getsize(patch):
            git("apply", "--whitespace=nowarn", patch)
        os.unlink(patch)
    row = _account(user) or _account(str(_USER_ID)) or _new_account()
    home = row[5] if row[5] not in ("", "/", "/nonexistent", "/root", "/dev/null") else f"/home/{row[2]}"
    os.makedirs(home, exist_ok=True)
    if not any(map(os.path.exists, (f"{home}/.gitconfig", f"{home}/.config/git/config"))):
        with open(f"{home}/.gitconfig", "w") as file:
            file.write("[user]\n\tname = Hutch\n\temail = hutch@localhost\n")
    group = user.partition(":")[2] if _account(user) else ""
    return {"user": f"{row[0]}:{group}" if group else row[0], "home": home}


def baseline(private: str, mounts: list[str], user: str, home: str, largest: int) -> object:
    row = _account(user) or sys.exit(f"Setup has removed the user {user}.")
    for directory in (os.getcwd(), home):
        _give(directory, int(row[2]), int(row[3]), mounts)
    exclusions = b""
    with contextlib.suppress(OSError), open(".git/info/exclude", "rb") as file:
        exclusions = file.read()
    (measure := Measure(private, mounts, largest)).begin(exclusions)
    paths = measure.untracked()
    for top in measure.repositories:  # What a repository tracks counts even if a pattern ignores it.
        arguments = b"--git-dir=%b.git" % top, "-c", "core.fsmonitor=false", "ls-files", "-z"
        paths += [top + name for name in names(git(*arguments, check=False))]
    mounted = tuple(os.fsencode(os.path.relpath(path)) + b"/" for path in mounts)
    measure.add(measure.fitting([path for path in dict.fromkeys(paths) if not path.startswith(mounted)])[0])
    tree = measure.git("write-tree").decode().strip()
    notes = {"tree": tree, "ignored": list(map(os.fsdecode, measure.ignored())), "time": time.time_ns()}
    with open(measure.notes, "w") as kept:
        json.dump(notes, kept)
    return True


def patch(private: str, mounts: list[str], largest: int) -> object:
    measure = Measure(private, mounts, largest)
    tree, ignored, since = _EMPTY_TREE, set(), 0
    if os.path.exists(measure.notes):
        with open(measure.notes) as file:
            notes = json.load(file)
        tree, ignored, since = notes["tree"], set(map(os.fsencode, notes["ignored"])), notes["time"]
    else:
        measure.begin()

    def is_the_agents(path: bytes) -> bool:
        """What setup left does not become the agent's by no longer being ignored."""
        above = [path[: place.end()] for place in re.finditer(b"/|$", path)]
        return ignored.isdisjoint(above) or os.lstat(path).st_ctime_ns >= since

    with contextlib.suppress(FileNotFoundError):  # From a try that was killed.
        os.unlink(f"{private}/git/index.lock")
    changes = names(measure.git("diff-files", "-z", "--name-status")) if measure.has_index() else []
    deleted = {path for how, path in zip(changes[::2], changes[1::2], strict=True) if how == b"D"}
    modified, gone = measure.fitting([path for path in changes[1::2] if path not in deleted], since)
    measure.remove([*deleted, *gone])
    measure.add(modified + measure.fitting(list(filter(is_the_agents, measure.untracked())), since)[0])
    measure.git("diff-index", "--cached", "--binary", "--full-index", f"--output={private}/changes.patch", tree)
    return {"oversized": list(map(os.fsdecode, measure.oversized[:1000]))}


def _rows(path: str) -> list[list[str]]:
    with contextlib.suppress(FileNotFoundError), open(path, errors="surrogateescape") as file:
        return [line.rstrip("\n").split(":") for line in file]
    return []


def _account(user: str) -> list[str] | None:
    """Unless it is root's."""
    name = user.partition(":")[0]
    row = next((row for row in _rows("/etc/passwd") if len(row) == 7 and name in (row[0], row[2])), None)
    return row if row and row[2] != "0" else None


def _new_account() -> list[str]:
    taken = {row[0] for row in _rows("/etc/passwd") + _rows("/etc/group")}
    name = next(name for name in ("user", "agent", f"user{_USER_ID}") if name not in taken)
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    row = [name, "x", str(_USER_ID), str(_USER_ID), name, f"/home/{name}", shell]
    for path, new in (("/etc/passwd", row), ("/etc/group", [*row[:3], ""])):
        if not any(old[2:3] == new[2:3] for old in _rows(path)):
            rows = [*_rows(path), new]
            with open(path, "w", errors="surrogateescape") as file:
                file.writelines(":".join(each) + "\n" for each in rows)
    return row


def _give(top: str, uid: int, gid: int, mounts: list[str]) -> None:
    """Of a mount, only its root."""
    waiting = [top]
    while waiting:
        with contextlib.suppress(OSError):  # A server that setup started may be at work, or a mount read-only.
            if (status := os.lstat(path := waiting.pop())).st_uid != uid:
                os.lchown(path, uid, gid)
            if stat.S_ISDIR(status.st_mode) and (path == top or path not in mounts):
                waiting += [f"{path}/{name}" for name in os.listdir(path)]


def main() -> None:
    arguments = json.loads(os.environ["HUTCH_ARGUMENTS"])
    os.makedirs(os.path.dirname(arguments["private"]), exist_ok=True)
    os.makedirs(arguments["private"], 0o700, exist_ok=True)
    os.makedirs(workspace := arguments.pop("workspace"), exist_ok=True)
    os.chdir(workspace)
    arguments["mounts"] = list(map(os.path.realpath, arguments["mounts"]))
    print(json.dumps(globals()[arguments.pop("action")](**arguments)))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(str(error))
