"""What a machine's directory says about it, so that a later daemon can adopt it or clean up after it."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from ..host.config import Limits
from ..network.hub import Link
from .origin import Recipe

_NAME = "machine.json"


class Manifest(BaseModel):
    """Written before each thing that it names is acquired. A spare has no `project`."""

    project: str = ""
    edition: str = ""
    recipe: Recipe
    boot: str
    secret: str
    first_key: str
    link: Link
    inherited: list[str]
    cgroup_version: int
    cgroup: dict[str, str]
    limits: Limits
    heap: int = 0
    allowance: int = 0
    disk_blocks: int
    disk_device: str | None = None
    instance: dict[str, Any] | None = None

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """None if the machine never got as far as acquiring anything."""
        path = directory / _NAME
        # A power cut, which ended the machine too, can leave the file empty or all zeros.
        if not path.exists() or not (text := path.read_bytes().strip(b"\0")):
            return None
        return cls.model_validate_json(text)

    def save(self, directory: Path) -> None:
        draft = directory / f"{_NAME}.new"
        draft.write_text(self.model_dump_json())
        draft.rename(directory / _NAME)
