"""Holds a call on files to one mount, wherever the links in that lead."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def confined(mount: str) -> Iterator[None]:
    """It is this thread's root meanwhile, so nothing may be imported: that would come from the mount."""
    import shutil  # noqa: F401  The only module that those calls load late.

    os.unshare(os.CLONE_FS)
    root = os.open("/", os.O_DIRECTORY)
    try:
        os.chdir(mount)
        if os.getcwd() != os.path.normpath(mount) or os.stat(".").st_dev == os.stat("..").st_dev:
            raise OSError(errno.ESTALE, "The volume is no longer mounted there", mount)
        os.chroot(".")
        yield
    finally:
        os.fchdir(root)
        os.chroot(".")
        os.close(root)
