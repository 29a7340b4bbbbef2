"""The agent's code, compiled into one archive that a machine gets on its standard input as it boots.

So a new agent needs no new image, and a machine can never boot with an old one.
"""

import shutil
import zipfile
from pathlib import Path

from .. import guest
from ..host import programs
from ..host.cache import Cache, content_key
from . import interpreter
from .base import BaseImage

_MAIN = "from guest.server import main\n\nmain()\n"


def agent_archive(cache: Cache, image: BaseImage) -> bytes:
    package = Path(guest.__file__).parent
    sources = {path.relative_to(package.parent): path.read_text("utf-8") for path in sorted(package.rglob("*.py"))}
    sources[Path("__main__.py")] = _MAIN

    def build(out: Path) -> None:
        tree = out / "tree"
        for path, text in sources.items():
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).write_text(text, "utf-8")
        arguments, environment = interpreter.command(image.interpreter)
        programs.run(*arguments, "-m", "compileall", "-qb", "-o2", "-d", "hutch", tree, env=environment)
        with zipfile.ZipFile(out / "agent.zip", "w") as archive:
            for path in sources:
                archive.write(tree / path.with_suffix(".pyc"), path.with_suffix(".pyc"))
        shutil.rmtree(tree)

    key = content_key(image.interpreter.parent.name, *(f"{path}\0{text}" for path, text in sources.items()))
    return (cache.entry(f"agent-{key}", build) / "agent.zip").read_bytes()
