"""Images that a model can be shown."""

import base64

from mcp.types import ImageContent, TextContent

from ...models.units import format_size

# Each type, and how its files start.
TYPES = {"image/png": b"\x89PNG\r\n\x1a\n", "image/jpeg": b"\xff\xd8\xff", "image/gif": b"GIF8"}
MOST_IMAGES, LARGEST_IMAGE = 8, 3 << 20


def as_image(encoded: str, kind: str) -> ImageContent | TextContent:
    """A provider refuses a whole conversation that has a bad one."""
    try:
        content = base64.b64decode(encoded)
    except ValueError:
        content = b""
    if not content.startswith(TYPES[kind]):
        return TextContent(text=f"[an image was cut: it is not {kind}]")
    if len(content) > LARGEST_IMAGE:
        return TextContent(text=f"[an image was cut: it is over {format_size(LARGEST_IMAGE)}]")
    return ImageContent(data=base64.b64encode(content).decode(), mime_type=kind)
