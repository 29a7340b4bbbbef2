"""The files of a form, as they arrive."""

import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from urllib.parse import unquote

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from ...models.errors import InvalidError

# Forms escape these in a name, and no others.
_ESCAPED = re.compile("%22|%0D|%0A")


async def files_in(kind: str, content: AsyncIterator[bytes]) -> AsyncGenerator[tuple[str, AsyncIterator[bytes]]]:
    """Each one's name and content, which has to be read before the next is asked for."""
    events = _events(kind, content)

    async def part() -> AsyncGenerator[bytes]:
        while isinstance(event := await anext(events), bytes):
            yield event

    async for event in events:
        if isinstance(event, dict) and event.get(b"name") == b"file":
            name = event.get(b"filename", b"").decode(errors="replace")
            yield _ESCAPED.sub(lambda found: unquote(found[0]), name), part()


async def _events(kind: str, content: AsyncIterator[bytes]) -> AsyncGenerator[dict[bytes, bytes] | bytes | None]:
    """For each part its disposition, its pieces, and None."""
    due: deque[dict[bytes, bytes] | bytes | None] = deque()
    field, value, ended = bytearray(), bytearray(), list[bool]()

    def end_header() -> None:
        if field.lower() == b"content-disposition":
            due.append(parse_options_header(bytes(value))[1])
        del field[:], value[:]

    try:
        parser = MultipartParser(
            parse_options_header(kind)[1].get(b"boundary", b""),
            {
                "on_header_field": lambda data, start, end: field.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda data, start, end: due.append(bytes(data[start:end])),
                "on_part_end": lambda: due.append(None),
                "on_end": lambda: ended.append(True),
            },
        )
        async for data in content:
            parser.write(data)
            while due:
                yield due.popleft()
    except FormParserError as error:
        raise InvalidError(f"The form cannot be read: {error}") from None
    if not ended:
        raise InvalidError("The form ended before its last boundary.")
