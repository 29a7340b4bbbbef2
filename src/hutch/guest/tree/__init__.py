"""The stream that carries a file or a tree between a client and a sandbox.

It is a sequence of entries: ENTRY (kind, mode, modification time in nanoseconds, size, length of name), the
name, then `size` bytes. A name is one path component, and a DIRECTORY's entries follow it until its LEAVE, so
the format cannot express a path outside the tree. The first entry is the root, and its name is ignored.
"""

import struct

ENTRY = struct.Struct("!BHqQH")
FILE, DIRECTORY, LEAVE, SYMLINK, HARDLINK, SKIPPED = range(1, 7)
MAX_DEPTH = 200
MAX_ENTRIES = 2_000_000
MAX_TARGET = 1 << 16


class TreeError(ValueError):
    """The stream is malformed or over a limit."""


class Tally:
    """What has been carried so far. `skipped` counts sockets, pipes and devices, which never are."""

    def __init__(self) -> None:
        self.entries = self.bytes = self.skipped = 0

    def count_entry(self, depth: int) -> None:
        self.entries += 1
        if self.entries > MAX_ENTRIES:
            raise TreeError(f"The tree has more than {MAX_ENTRIES} entries.")
        if depth > MAX_DEPTH:
            raise TreeError(f"The tree is more than {MAX_DEPTH} directories deep.")
