"""Scripts for sandboxes. They are sent with each use, so they are always those of this release."""

from functools import cache
from importlib.resources import files

from ..guest.system import PRIVATE
from ..images import interpreter

# The agent's own, which every image has.
PRIVATE_PYTHON = [*interpreter.command(PRIVATE)[0], "-IXutf8"]


@cache
def text_of(package: str, name: str) -> str:
    """From the package's directory `inside`."""
    return (files(package) / "inside" / name).read_text("utf-8")


def running(python: list[str], script: str) -> tuple[list[str], dict[str, str]]:
    """The command and variables that run it. It imports nothing from its working directory, which is a user's."""
    run = "import os, sys; sys.path[:] = filter(None, sys.path); exec(os.environ.pop('HUTCH_SCRIPT'))"
    return [*python, "-c", run], {"HUTCH_SCRIPT": script}
