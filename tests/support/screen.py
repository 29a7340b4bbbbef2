"""The CLI on a real terminal, and what a user would see on it."""

import contextlib
import time

import pexpect
import pyte

from . import runtime
from .daemon import HUTCH


class _Display(pyte.Screen):
    def select_graphic_rendition(self, *attributes, private=False):
        """vim sends a private form that pyte does not expect."""
        if not private:
            super().select_graphic_rendition(*attributes)


class Screen:
    def __init__(self, daemon, *arguments, rows=24, columns=100):
        self.child = pexpect.spawn(HUTCH, list(map(str, arguments)), env=daemon.env, dimensions=(rows, columns))
        self._display = _Display(columns, rows)
        self._stream = pyte.ByteStream(self._display)

    def type(self, keys):
        self.child.send(keys)

    def resize(self, rows, columns):
        self._display.resize(rows, columns)
        self.child.setwinsize(rows, columns)

    def shows(self, text, seconds=20):
        deadline = time.monotonic() + seconds * runtime.PATIENCE
        while text not in (shown := "\n".join(self._display.display)):
            assert time.monotonic() < deadline, f"{text!r} is not on the screen:\n{shown}"
            with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
                self._stream.feed(self.child.read_nonblocking(65536, 0.1))

    def exit_code(self, seconds=10):
        self.child.expect(pexpect.EOF, timeout=seconds)
        return self.child.wait()
