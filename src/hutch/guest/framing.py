"""Frames: the unit of the agent's channel and of the API's streaming replies.

A frame is one byte of kind, four of length (big-endian) and a payload. A call is a REQUEST, then DATA frames
and an END if it has a body. Its reply is any number of stream frames, then one RESULT or ERROR.
"""

import json
import struct
from enum import IntEnum

READY = "hutch-agent: ready"
AGENT_PORT = 49100
MEDIA_TYPE = "application/vnd.hutch.frames"
HEADER = struct.Struct("!BI")
OFFSET = struct.Struct("!Q")
MAX_PAYLOAD = 4 << 20
CHUNK = 1 << 20
BEAT_SECONDS = 10.0


class Kind(IntEnum):
    REQUEST = 1  # JSON
    RESULT = 2  # JSON
    ERROR = 3  # JSON
    DATA = 4  # bytes
    END = 5  # empty
    STDOUT = 6  # OFFSET, then bytes
    STDERR = 7  # OFFSET, then bytes
    BEAT = 8  # empty: nothing to say, still here


def frame(kind: Kind, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def json_frame(kind: Kind, value: object) -> bytes:
    return frame(kind, json.dumps(value).encode())


def output_frame(kind: int, offset: int, data: bytes) -> bytes:
    return HEADER.pack(kind, OFFSET.size + len(data)) + OFFSET.pack(offset) + data


def parse_header(header: bytes | bytearray) -> tuple[Kind, int]:
    """The kind and payload length of a frame. Raises ValueError for an unknown kind or too long a payload."""
    kind, length = HEADER.unpack_from(header)
    if length > MAX_PAYLOAD:
        raise ValueError(f"a frame of {length} bytes is over the limit of {MAX_PAYLOAD}")
    return Kind(kind), length
