"""The agent's private Python. It has its own loader and libraries, so it needs nothing from the image around it."""

import os
import re
import shutil
from pathlib import Path

from ..host import programs

_UNUSED = shutil.ignore_patterns("config-*", "ensurepip", "pydoc_data", "test", "venv", "sitecustomize.py", "*.txt")


def extract(root: Path, into: Path) -> None:
    """Takes it and git from a Debian tree, as hard links: the image then holds, and the host caches, one copy."""
    binary = root / "usr/bin" / (root / "usr/bin/python3").readlink()
    library = into / "lib" / binary.name
    shutil.copytree(root / "usr/lib" / binary.name, library, ignore=_UNUSED, copy_function=os.link)
    # Not called python, or `pkill -f python` in the guest would end the sandbox.
    os.link(binary, into / "agent")
    os.link(root / "usr/bin/git", into / "git")  # A task's patch must not depend on what its image has.
    modules = (f"/{path.relative_to(root)}" for path in library.glob("lib-dynload/*.so"))
    objects = [f"/usr/bin/{binary.name}", "/usr/bin/git", *modules]
    needed = set(re.findall(r"(/\S+) \(0x", programs.run("chroot", root, "ldd", *objects)))
    for path in needed:
        real = programs.run("chroot", root, "realpath", path).strip()
        name = os.path.basename(path)
        os.link(root / real.lstrip("/"), into / ("loader" if name.startswith("ld-linux") else f"lib/{name}"))


def command(directory: str | Path) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that run the interpreter at `directory`."""
    arguments = [f"{directory}/loader", "--inhibit-cache", "--library-path", f"{directory}/lib", f"{directory}/agent"]
    return [*arguments, "-SBP"], {"PYTHONHOME": str(directory), "PYTHONUTF8": "1", "PYTHONCOERCECLOCALE": "0"}
