"""Gives a workspace to its agent, and says what the agent has changed in it.

The measure is kept by Hutch's own git, in a repository that only root can reach. Once the agent has started, all that
is read of the workspace's `.git` is which ignored files it has added.
"""

import contextlib
import json
import os
import re
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import chain
from subprocess import PIPE

_GIT = ["/.hutch/loader", "--inhibit-cache", "--library-path", "/.hutch/lib", "/.hutch/git"]
_ENVIRONMENT = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": "/dev/null", "GIT_LITERAL_PATHSPECS": "1"}
# Or zlib's memory is returned and faulted in again for each file, which under gVisor takes three times as long.
_ENVIRONMENT |= {"MALLOC_TRIM_THRESHOLD_": str(64 << 20), "MALLOC_MMAP_THRESHOLD_": str(4 << 20)}
_EMPTY_BLOB = b"e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
_NO_NOTES = '{"tree": "4b825dc642cb6eb9a060e54bf8d69288fbee4904", "time": 0, "lists": {}}'  # The empty tree.
_USER_ID = 1000
# Files are taken as the bytes that they are, whatever the workspace's .gitattributes say.
_RAW = "* -text -filter -working-tree-encoding !eol !diff\n"
# One pack, uncompressed, is far quicker to write than a file for each.
_QUICKLY = ["-c", "core.bigFileThreshold=0", "-c", "core.compression=0", "-c", "core.fsync=none"]


def git(*arguments: str | bytes, given: bytes = b"", check: bool = True, index: str = "", output: int = PIPE) -> bytes:
    env = _ENVIRONMENT | ({"GIT_INDEX_FILE": index} if index else {})
    done = subprocess.run([*_GIT, *arguments], input=given, stdout=output, stderr=PIPE, env=env)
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
        self._mounted = tuple(os.fsencode(f"{path}/") for path in below)
        self._is_plain: dict[bytes, bool] = {b"": True}
        self.repositories = [b""]
        self.oversized: list[bytes] = []

    def git(
        self, *arguments: str | bytes, given: bytes = b"", check: bool = True, index: str = "", output: int = PIPE
    ) -> bytes:
        own = f"--git-dir={self._directory}", "--work-tree=."
        return git(*own, *arguments, given=given, check=check, index=index, output=output)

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

    def inside(self, submodule: bytes) -> list[bytes]:
        """Its files, by its own patterns alone."""
        if not self._leads_straight_to(submodule.rstrip(b"/")) or not os.path.isdir(submodule):
            return []
        listing = "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"
        return [submodule + name for name in names(self.git("-C", submodule, *listing, index="/.hutch/no-index"))]

    def forced(self) -> list[bytes]:
        """The ignored files that the workspace's own repository has been made to track."""
        if not os.path.isfile(index := os.path.abspath(".git/index")):
            return []
        return names(self.git("ls-files", "-z", "--cached", "--ignored", *self._excluding, check=False, index=index))

    def without(self, tree: str, paths: set[bytes]) -> str:
        """The tree, less those of `paths` that have changed since."""
        if changed := paths.intersection(names(self.git("diff-index", "--cached", "-z", "--name-only", tree))):
            self.git("read-tree", tree, index=(index := f"{self._directory}/base"))
            self._update(list(changed), "--force-remove", index=index)
            return self.git("write-tree", index=index).decode().strip()
        return tree

    def ignored(self) -> list[bytes]:
        return self._others("--ignored", "--directory")

    def fitting(self, paths: list[bytes], since: int = 0) -> tuple[list[bytes], list[bytes]]:
        """Those that git can take, and those that are no longer files. Any that is too large is set aside."""
        taken, gone = [], []
        for path in paths:
            if path.startswith(self._mounted) or not self._leads_straight_to(os.path.dirname(path)):
                continue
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

    def _leads_straight_to(self, directory: bytes) -> bool:
        """Through no link, and not out of the workspace."""
        if directory not in self._is_plain:
            self._is_plain[directory] = os.path.realpath(directory) == b"%b/%b" % (os.getcwdb(), directory)
        return self._is_plain[directory]

    def _update(self, paths: list[bytes], *how: str, index: str = "") -> None:
        if paths:
            self.git(*_QUICKLY, "update-index", *how, "-z", "--stdin", given=b"\0".join([*paths, b""]), index=index)

    def _others(self, *more: str) -> list[bytes]:
        return names(self.git("ls-files", "-z", "--others", *self._excluding, *more))


def furnish(private: str, mounts: list[str], user: str, patches: list[str], list_source: bool) -> object:
    for patch in patches:
        if os.path.getsize(patch):
            git("apply", "--whitespace=nowarn", patch)
        os.unlink(patch)
    with open(f"{private}/source.json", "w") as listing:
        json.dump([path[2:] for path, _ in _walk(".", mounts)] if list_source else None, listing)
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
    for path, status in chain(_walk(os.getcwd(), mounts), _walk(home, mounts)):
        if status.st_uid != int(row[2]):
            with contextlib.suppress(OSError):  # A server that setup started may be at work, or a mount read-only.
                os.lchown(path, int(row[2]), int(row[3]))
    exclusions = b""
    with contextlib.suppress(OSError), open(".git/info/exclude", "rb") as file:
        exclusions = file.read()
    (measure := Measure(private, mounts, largest)).begin(exclusions)
    paths, submodules = measure.untracked(), []
    for top in measure.repositories:  # What a repository tracks counts even if a pattern ignores it.
        arguments = b"--git-dir=%b.git" % top, "-c", "core.fsmonitor=false", "ls-files", "-z", "--stage"
        for about, _, name in (entry.partition(b"\t") for entry in names(git(*arguments, check=False))):
            paths.append(top + name)
            if about.startswith(b"160000") and os.path.lexists((inner := top + name + b"/") + b".git"):
                submodules.append(inner)
                paths += measure.inside(inner)
                measure.repositories += [inner] * (inner not in measure.repositories)
    measure.add(paths := measure.fitting(list(dict.fromkeys(paths)))[0])
    with open(f"{private}/source.json") as listing:
        source = json.load(listing)
    lists = {
        "ignored": measure.ignored(),
        "submodules": submodules,
        "oversized": measure.oversized,
        "from_setup": [] if source is None else set(paths).difference(map(os.fsencode, source)),
    }
    notes = {"tree": measure.git("write-tree").decode().strip(), "time": time.time_ns()}
    with open(measure.notes, "w") as kept:
        json.dump(notes | {"lists": {name: list(map(os.fsdecode, each)) for name, each in lists.items()}}, kept)
    return True


def patch(private: str, mounts: list[str], largest: int) -> object:
    measure, notes = Measure(private, mounts, largest), json.loads(_NO_NOTES)
    if os.path.exists(measure.notes):
        with open(measure.notes) as file:
            notes = json.load(file)
    else:
        measure.begin()
    tree, since = notes["tree"], notes["time"]
    ignored, submodules, oversized, from_setup = (
        set(map(os.fsencode, notes["lists"].get(name, ())))
        for name in ("ignored", "submodules", "oversized", "from_setup")
    )

    def is_the_agents(path: bytes) -> bool:
        """What setup left does not become the agent's by no longer being ignored."""
        above = [path[: place.end()] for place in re.finditer(b"/|$", path)]
        return ignored.isdisjoint(above) or _changed_since(path, since)

    for name in ("index.lock", "base.lock"):  # From a try that was killed.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{private}/git/{name}")
    changes = names(measure.git("diff-files", "-z", "--name-status")) if measure.has_index() else []
    deleted = {path for how, path in zip(changes[::2], changes[1::2], strict=True) if how == b"D"}
    modified, gone = measure.fitting([path for path in changes[1::2] if path not in deleted], since)
    measure.remove([*deleted, *gone])
    new = [*measure.untracked(), *measure.forced(), *(path for top in submodules for path in measure.inside(top))]
    new = [path for path in dict.fromkeys(new) if path not in oversized and is_the_agents(path)]
    measure.add(modified + measure.fitting(new, since)[0])
    if from_setup:  # The user's checkout does not have these, so the patch cannot change them. It can only make them.
        tree = measure.without(tree, from_setup)
    with open(f"{private}/changes.patch", "wb") as output:  # With --output, git would not notice a full disk.
        measure.git("diff-index", "--cached", "--binary", "--full-index", tree, output=output.fileno())
    left_out = {*measure.oversized, *(p for p in oversized if not os.path.lexists(p) or _changed_since(p, since))}
    return {"oversized": sorted(map(os.fsdecode, left_out))[:1000]}


def make_way(private: str, mounts: list[str], user: str, paths: list[str]) -> object:
    """For files that root is to write. No link of the agent's is left that leads out of the workspace."""
    row, workspace = _account(user) or sys.exit(f"There is no user {user}."), os.getcwd()
    for path in paths:
        parent, (*above, name) = "/", os.path.join(workspace, path).strip("/").split("/")
        for part in above:
            step = os.path.join(parent, part)
            real = os.path.realpath(step)
            theirs = os.path.islink(step) and os.lstat(step).st_uid and not real.startswith(f"{workspace}/")
            if theirs or not os.path.isdir(step):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(step)
                os.mkdir(real := step)
                os.chown(step, int(row[2]), int(row[3]))
            parent = real
        for each, status in reversed(list(_walk(os.path.join(parent, name), mounts))):
            (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(each)
    return True


def _changed_since(path: bytes, moment: int) -> bool:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_ctime_ns >= moment
    return False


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


def _walk(top: str, mounts: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Parents first, and through no link. Of a mount, only its root."""
    waiting = [top]
    while waiting:
        with contextlib.suppress(OSError):
            yield (path := waiting.pop()), (status := os.lstat(path))
            if stat.S_ISDIR(status.st_mode) and (path == top or os.path.abspath(path) not in mounts):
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
