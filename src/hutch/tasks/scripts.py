"""The scripts in `inside`."""

from ..sandboxes.scripts import PRIVATE_PYTHON, running, text_of


def script_text(name: str) -> str:
    return text_of(__package__, name)


def python_script(name: str) -> tuple[list[str], dict[str, str]]:
    return running(PRIVATE_PYTHON, script_text(f"{name}.py"))
