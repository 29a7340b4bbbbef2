"""Tools for files."""

import base64
from contextlib import aclosing
from typing import Annotated

from mcp.server.mcpserver import Context
from mcp.types import ImageContent, TextContent
from pydantic import Field

from ...models.errors import ConflictError, InvalidError, TooLargeError
from ...models.fields import GuestPath
from ...models.units import format_size
from ...sandboxes import files
from ...sandboxes.channel import at_once
from ...sandboxes.sandbox import Sandbox
from ..context import reach
from .context import SandboxId, expanded, request_of
from .images import TYPES, as_image
from .output import LIMIT, clip, lines

_Path = Annotated[GuestPath, Field(description="In the sandbox. A relative one starts from its working directory")]
_LARGEST = 16 << 20


async def read_file(
    call: Context,
    sandbox: SandboxId,
    path: _Path,
    first_line: Annotated[int, Field(ge=1)] = 1,
    max_lines: Annotated[int, Field(ge=1)] = 2000,
) -> TextContent | ImageContent:
    """Read a text file, or look at a PNG, JPEG or GIF. Of a long file it says where it was cut, and how to go on."""
    content = await _read(await reach(request_of(call), sandbox), path)
    if kind := next((kind for kind, start in TYPES.items() if content.startswith(start)), None):
        return as_image(base64.b64encode(content).decode(), kind)
    if b"\0" in content:
        raise InvalidError(f"{path} is not UTF-8 text. Look at it with `run`.")
    every, taken, room = content.splitlines(keepends=True), list[str](), LIMIT
    if first_line > max(len(every), 1):
        raise InvalidError(f"first_line: {path} has only {len(every)} lines")
    for line in every[first_line - 1 : first_line - 1 + max_lines]:
        if (room := room - len(text := line.decode(errors="replace"))) < 0 and taken:
            break
        taken.append(text)
    last, shown = first_line - 1 + len(taken), clip("".join(taken))
    note = f"[cut after line {last} of {len(every)}; go on with first_line={last + 1}]"
    return TextContent(text=lines(shown, note) if last < len(every) else shown or "[the file is empty]")


async def write_file(call: Context, sandbox: SandboxId, path: _Path, content: str) -> str:
    """Create or replace a text file, and any directory that it needs."""
    found = await reach(request_of(call), sandbox)
    await files.write(found, await expanded(found, path), at_once(data := content.encode()), None, None)
    return f"Wrote {len(data)} bytes to {path}."


async def edit_file(
    call: Context,
    sandbox: SandboxId,
    path: _Path,
    old_text: Annotated[str, Field(min_length=1, description="Exactly as it stands, with its whitespace")],
    new_text: str,
    replace_all: bool = False,
) -> str:
    """Replace text in a file. Unless `replace_all` is set, `old_text` must stand there exactly once."""
    found = await reach(request_of(call), sandbox)
    async with found.editing:  # Models make several edits of one file at once.
        content, old, new = await _read(found, path), old_text.encode(), new_text.encode()
        if content.count(b"\r\n") == content.count(b"\n") > 0:  # It keeps its Windows line ends.
            old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
        if not (count := content.count(old)):
            raise ConflictError(f"old_text is not in {path}. Read the file again, and copy the text exactly.")
        if count > 1 and not replace_all:
            raise ConflictError(f"old_text is in {path} {count} times. Give more of it, or set replace_all.")
        if len(content) + count * (len(new) - len(old)) > _LARGEST:
            raise _too_large(path)
        await files.write(found, await expanded(found, path), at_once(content.replace(old, new)), None, None)
    return f"Replaced {count} in {path}."


async def _read(sandbox: Sandbox, path: str) -> bytes:
    content = bytearray()
    async with aclosing((await files.read(sandbox, await expanded(sandbox, path), 0, None))[1]) as pieces:
        async for piece in pieces:
            content += piece
            if len(content) > _LARGEST:
                raise _too_large(path)
    return bytes(content)


def _too_large(path: str) -> TooLargeError:
    return TooLargeError(f"{path} is, or would be, over {format_size(_LARGEST)}. Use `run` with head, grep or sed.")
