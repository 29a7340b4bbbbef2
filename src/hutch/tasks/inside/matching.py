"""Lists the files that match a task's artifact patterns. No link is followed, and `.git` has to be named."""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase

_NEVER = {"/proc", "/sys", "/dev", "/.hutch", "/.hutch-task"}


def matches(start: str, parts: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    """All that is below a directory which matches does too."""
    parts = [*parts, "**"]
    # With each path, the parts that its children could be matched against.
    waiting = [(start, {0})]
    while waiting:
        path, places = waiting.pop()
        for place in range(len(parts)):
            if place in places and parts[place] == "**":
                places.add(place + 1)
        with contextlib.suppress(OSError):
            status = os.lstat(path or ".")
            if stat.S_ISREG(status.st_mode) and len(parts) in places:
                yield path, status
            elif stat.S_ISDIR(status.st_mode) and path not in _NEVER:
                for name in sorted(os.listdir(path or "."), reverse=True):
                    if following := {
                        place + (part != "**")
                        for place, part in enumerate(parts)
                        if place in places and (name == part or (name != ".git" and fnmatchcase(name, part)))
                    }:
                        waiting.append((os.path.join(path, name), following))


def main(
    workspace: str, patterns: list[str], named: list[str], placed: list[str], placed_by: float, most: int
) -> object:
    """What is below `placed`, and older than `placed_by`, is verify's own and stays hidden."""
    os.chdir(workspace)
    hidden = tuple(f"{os.path.abspath(path)}/" for path in placed)
    found = {path: os.lstat(path) for path in named if os.path.isfile(path)}
    unmatched = set(range(len(patterns)))
    for number, pattern in enumerate(patterns):
        pattern = pattern.removeprefix(f"{workspace}/")
        for path, status in matches("/" * pattern.startswith("/"), pattern.lstrip("/").split("/")):
            if status.st_ctime < placed_by and f"{os.path.abspath(path)}/".startswith(hidden):
                continue
            found[path] = status
            unmatched.discard(number)
            if len(found) > most:
                break
    files = [(path, status.st_size, stat.S_IMODE(status.st_mode)) for path, status in found.items()]
    return {"files": files[:most], "more": len(files) > most, "unmatched": sorted(unmatched)}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(os.environ["HUTCH_ARGUMENTS"]))))
