"""A host's disk that a test can fill."""

import contextlib
import os
import subprocess


@contextlib.contextmanager
def small_disk(directory, size):
    image, mount = directory / "image", directory / "m"
    mount.mkdir()
    image.touch()
    subprocess.run(["mkfs.ext4", "-q", "-m0", image, size], check=True)
    subprocess.run(["mount", "-o", "loop", image, mount], check=True)
    try:
        yield mount
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)
        image.unlink()


@contextlib.contextmanager
def filled(mount, leaving):
    filler, step = mount / f"filler-{leaving}", 1 << 30
    with filler.open("wb") as file:
        while step >= 4096:
            room, size = os.statvfs(mount), os.fstat(file.fileno()).st_size
            try:
                if room.f_bavail * room.f_frsize - step < leaving:
                    raise OSError
                os.posix_fallocate(file.fileno(), size, step)
            except OSError:
                step //= 2
    try:
        yield
    finally:
        filler.unlink()
