"""Every sandbox of this interface's has sudo by its first call, which its create does not wait for."""

import asyncio
import weakref

from ...sandboxes.background import Background
from ...sandboxes.sandbox import Sandbox
from ...sandboxes.sudo import allow_sudo
from .catalog import USER
from .notes import notes_of

# By generation, since a restore may go back to before it.
_given: weakref.WeakKeyDictionary[Sandbox, tuple[int, asyncio.Task[None]]] = weakref.WeakKeyDictionary()


def give_sudo(sandbox: Sandbox, background: Background) -> asyncio.Task[None]:
    generation, giving = _given.get(sandbox, (None, None))
    if not giving or generation != sandbox.info.generation or (giving.done() and giving.exception()):
        user = notes_of(sandbox).user
        giving = background.start(allow_sudo(sandbox.channel, USER if user == "root" else user))
        _given[sandbox] = sandbox.info.generation, giving
    return giving
