"""`python -m hutch.volumes.server`: serves one volume to one microVM, in the protocol of FUSE.

A guest never gets the volume's blocks: the host's kernel would later mount what a hostile one had written, and a guest
restored from a snapshot would write to them as they used to be.
"""

import contextlib
import ctypes
import os
import socket
import struct
import sys
import warnings
from pathlib import Path

from ..guest import libc
from ..guest.linux.volumes import LONGEST_MESSAGE, receive, tune
from ..host import namespaces
from .fuse_requests import answer
from .inodes import Inodes

# CHOWN, DAC_OVERRIDE, DAC_READ_SEARCH, FOWNER and FSETID.
_CAPABILITIES, _CAPABILITY_VERSION = 0b11111, 0x2008_0522


def main(listening: str, directory: str, access: str, *entrances: str) -> None:
    """As the only process of a PID namespace, in a mount namespace of its own."""
    for entrance in entrances:
        Path(entrance).write_text("0")
    listener, buffer = socket.socket(fileno=int(listening)), memoryview(bytearray(LONGEST_MESSAGE))
    namespaces.mount("proc", Path("/proc"), "proc", "subset=pid")
    own_files = os.open("/proc/self/fd", os.O_PATH)
    try:
        _confine(Path(directory), read_only=access == "ro")
        inodes = Inodes(own_files)
        while True:
            with listener.accept()[0] as guest, contextlib.suppress(OSError, struct.error):
                tune(guest)
                while True:
                    guest.sendall(answer(inodes, receive(guest, buffer)))
    except BaseException as error:
        os.write(2, f"The server of a volume failed: {error!r}\n".encode())
    finally:
        os._exit(1)  # Python's own way out reads files, and those are now the guest's.


def _confine(directory: Path, read_only: bool) -> None:
    namespaces.bind(directory, directory, writable=not read_only)
    # From here on, a module that was imported would come from the volume.
    sys.meta_path.clear()
    sys.path.clear()
    warnings.simplefilter("ignore")
    namespaces.pivot_root(directory)
    os.umask(0)
    kept = ctypes.create_string_buffer(struct.pack("6I", _CAPABILITIES, _CAPABILITIES, 0, 0, 0, 0))
    libc.call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), kept)


main(*sys.argv[1:])
