"""Gives one user of a sandbox `sudo`."""

from types import NoneType

from .channel import Channel
from .scripts import PRIVATE_PYTHON, text_of


async def allow_sudo(channel: Channel, user: str) -> None:
    """It lasts as long as the sandbox's memory does."""
    arguments = {"user": user, "python": PRIVATE_PYTHON, "script": text_of(__package__, "sudo.py")}
    await channel.call("allow_sudo", arguments, NoneType)
