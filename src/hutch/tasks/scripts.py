"""The scripts in `inside`. They are sent with each use, so they are always those of this release."""

from functools import cache
from importlib.resources import files

from ..guest.system import PRIVATE
from ..images import interpreter


@cache
def script_text(name: str) -> str:
    return (files(__package__) / "inside" / name).read_text("utf-8")


def python_script(name: str) -> tuple[list[str], dict[str, str]]:
    """The command and variables that run it on the agent's own Python, which every image has."""
    run = "import os; exec(os.environ.pop('HUTCH_SCRIPT'))"
    return [*interpreter.command(PRIVATE)[0], "-IXutf8", "-c", run], {"HUTCH_SCRIPT": script_text(f"{name}.py")}
