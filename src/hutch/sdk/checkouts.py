"""Copies a local repository as a task is to see it: one commit deep, with what is not committed yet."""

import os
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from ..models.errors import InvalidError
from ..models.tasks import RESULTS

_GITLINK = "160000"


def export(source: Path, into: Path, branch: str | None, commit: str | None, hidden: Collection[Path]) -> None:
    """A plain directory is copied as it is. What is in `hidden` is left out, unless git tracks it."""
    if not source.is_dir():
        raise InvalidError(f"repository.url: {source} is not a directory. A git server's URL starts with https://")
    if (source / ".git").exists() or ((source / "HEAD").is_file() and (source / "objects").is_dir()):
        current = _git(source, "symbolic-ref", "--quiet", "--short", "HEAD", check=False)
        as_it_stands = (source / ".git").exists() and not commit and branch in (None, current)
        revision = "HEAD" if as_it_stands else commit or branch or "HEAD"
        return _export(source, into, revision, branch or (None if commit else current), as_it_stands, hidden)
    if branch or commit:
        raise InvalidError(
            f"repository.url: {source} is not the top of a git repository, so it has no branch or commit"
        )
    if shutil.which("git") and _git(source, "ls-files", check=False):
        top = _git(source, "rev-parse", "--show-toplevel")
        raise InvalidError(
            f"repository.url: {source} is inside the repository {top}. Give that, so that the patch fits"
        )

    def left_out(directory: str, names: list[str]) -> list[str]:
        paths = (Path(directory, name) for name in names)
        return [path.name for path in paths if path in hidden or path.name == RESULTS or not _is_carried(path)]

    shutil.copytree(source, into, symlinks=True, ignore=left_out)
    return None


def _export(
    source: Path, into: Path, revision: str, branch: str | None, as_it_stands: bool, hidden: Collection[Path]
) -> None:
    hashing, exclusions = _git(source, "rev-parse", "--show-object-format", "--git-path", "info/exclude").splitlines()
    found = (
        _git(source, "rev-parse", "--quiet", "--verify", f"{name}^{{commit}}", check=False)
        for name in (revision, f"origin/{revision}")[: 1 if as_it_stands else 2]
    )
    if not (commit := next(filter(None, found), None)) and not as_it_stands:
        raise InvalidError(f"repository: {source} has no branch or commit {revision!r}")
    (into / ".git/info").mkdir(parents=True)
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
    personal = _git(source, "config", "--type=path", "core.excludesFile", check=False) or usual
    patterns = [path.read_bytes() for path in (source / personal, source / exclusions) if path.is_file()]
    (into / ".git/info/exclude").write_bytes(b"\n".join(patterns))
    _git(into, "init", "--quiet", "--template=", f"--object-format={hashing}", f"--initial-branch={branch or 'main'}")
    for setting in ("core.ignorecase", "core.precomposeunicode"):  # They describe this machine, not the sandbox.
        _git(into, "config", "--unset", setting, check=False)
    if commit:
        quickly = "--upload-pack=git -c pack.window=0 -c pack.compression=1 upload-pack"
        _git(into, "fetch", "--quiet", "--keep", "--depth=1", "--no-write-fetch-head", quickly, str(source), commit)
        _git(into, "update-ref", *([] if branch else ["--no-deref"]), "HEAD", commit)
        _git(into, "read-tree", *([] if as_it_stands else ["--reset", "-u"]), commit)
    if as_it_stands:
        return _copy_working_tree(source, into, hidden)
    for mode, id, name in _index(into):
        if mode == _GITLINK and (source / name / ".git").exists():
            _export(source / name, into / name, id, None, False, hidden)
    return None


def _copy_working_tree(source: Path, into: Path, hidden: Collection[Path]) -> None:
    others = _git(source, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    others = [name for name in others if not any((source / name).is_relative_to(path) for path in hidden)]
    for name in dict.fromkeys([*(name for _, _, name in _index(source)), *others]):
        path, copy = source / name, into / name
        if not _is_carried(path) or path.parent.resolve() != path.parent:  # Deleted, or now behind a link.
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or path.is_file():
            shutil.copy2(path, copy, follow_symlinks=False)
        elif (path / ".git").exists():
            _export(path, copy, "HEAD", None, True, hidden)
        else:
            copy.mkdir(exist_ok=True)


def _index(repository: Path) -> list[tuple[str, str, str]]:
    """Each entry's mode, object and name."""
    entries = (entry.partition("\t") for entry in _git(repository, "ls-files", "-z", "--stage").split("\0")[:-1])
    return [(about.split()[0], about.split()[1], name) for about, _, name in entries]


def _is_carried(path: Path) -> bool:
    return path.is_symlink() or path.is_file() or path.is_dir()


def _git(directory: Path, *arguments: str, check: bool = True) -> str:
    # Inside a hook these would name another repository.
    env = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    settings = (
        "core.fsmonitor=false",
        "core.hooksPath=/dev/null",
        "core.logAllRefUpdates=false",
        "maintenance.auto=false",
    )
    command = ["git", "-C", str(directory), *(word for each in settings for word in ("-c", each)), *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env)
    except FileNotFoundError:
        raise InvalidError("repository.url: uploading a repository needs git on this machine") from None
    if done.returncode and check:
        raise InvalidError(f"repository.url: git cannot read {directory}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")
