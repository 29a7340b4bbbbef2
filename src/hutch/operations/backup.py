"""A home as one tar archive, made while its daemon runs, and a new home from that."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import subprocess
import tarfile
from collections.abc import AsyncGenerator
from pathlib import Path

import sqlalchemy as sa

from ..home import Home
from ..host import programs
from ..host.durable import flush
from ..models.errors import ConflictError, DamagedError, HostError
from ..models.health import BACKUP_END
from ..sandboxes.service import Sandboxes
from ..store import tasks as stored_tasks
from ..store import volumes as stored_volumes
from ..volumes import disk
from ..volumes.catalog import file_of

_FORMAT = "1\n"
_CHUNK = 1 << 20


async def archive(home: Home, sandboxes: Sandboxes) -> AsyncGenerator[bytes]:
    async with sandboxes.workshop.parts.workspace() as staged:
        await sandboxes.background.finish(_stage(home, sandboxes, staged))
        names = [*sorted(path.name for path in staged.iterdir()), BACKUP_END]
        (staged / BACKUP_END).write_text(_FORMAT)
        tar = await asyncio.create_subprocess_exec(
            *("tar", "--create", "--sparse", "--numeric-owner", "--file=-", f"--directory={staged}", *names),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=programs.CLEAN_ENVIRONMENT,
            limit=_CHUNK,
        )
        assert tar.stdout
        try:
            held = b""
            while data := await tar.stdout.read(_CHUNK):
                if held:
                    yield held
                held = data
            # 1 is for a file that has grown meanwhile, as a task's log does. The end is withheld from a bad archive.
            if await tar.wait() not in (0, 1):
                raise HostError(f"tar failed with exit code {tar.returncode}.")
            yield held
        finally:
            with contextlib.suppress(ProcessLookupError):
                tar.kill()


async def _stage(home: Home, sandboxes: Sandboxes, staged: Path) -> None:
    try:
        with sandboxes.capacity.promising_disk(home.database.stat().st_size):
            await sandboxes.database.run(_take_a_moment, home, staged)
        await asyncio.to_thread(_link_settled_tasks, home.tasks, staged / home.tasks.name)
        for volume in (staged / home.volumes.name).iterdir():
            with sandboxes.capacity.promising_disk(volume.stat().st_size):
                await asyncio.to_thread(disk.copy, volume, draft := volume.with_suffix(".copy"))
            draft.rename(volume)
    except (OSError, sqlite3.Error) as error:
        raise HostError(f"The backup cannot be made: {error}") from error


def _take_a_moment(connection: sa.Connection, home: Home, staged: Path) -> None:
    """No record changes meanwhile, and files are written before their records and removed after them."""
    (database := staged / home.database.name).touch(0o600)
    with contextlib.closing(sqlite3.connect(database)) as copy:
        copy.execute("PRAGMA synchronous=OFF")
        connection.connection.driver_connection.backup(copy)  # type: ignore[union-attr]
    for file in (home.config, home.key, home.authority, home.node, home.token, home.certificate, home.certificate_key):
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(file, staged)
    node = home.node.read_text().strip()
    (staged / home.tasks.name).mkdir(0o700)
    unsettled = [home.tasks / record.uid for record in stored_tasks.unsettled(connection, node)]
    for directory in filter(Path.exists, (home.parts, home.snapshots, *unsettled)):
        _link_tree(directory, staged / directory.relative_to(home.path))
    (volumes := staged / home.volumes.name).mkdir(0o700)
    for record in stored_volumes.on_node(connection, node):
        os.link(file_of(home.volumes, record.id), file_of(volumes, record.id))


def _link_settled_tasks(source: Path, target: Path) -> None:
    """They may be many, and their files no longer change, so the database need not wait for this."""
    for directory in source.iterdir():
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            _link_tree(directory, target / directory.name)


def _link_tree(source: Path, target: Path) -> None:
    """Without drafts, or what is removed meanwhile."""
    target.mkdir(source.stat().st_mode & 0o777)
    for entry in os.scandir(source):
        with contextlib.suppress(FileNotFoundError):
            if entry.name.startswith(".draft-"):
                continue
            if entry.is_dir(follow_symlinks=False):
                _link_tree(Path(entry.path), target / entry.name)
            else:
                os.link(entry.path, target / entry.name, follow_symlinks=False)


def restore(source: Path, home: Home) -> None:
    """All of it or nothing, into a home that has no state yet."""
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    kept = (home.parts, home.snapshots, home.tasks, home.volumes)
    if home.database.exists() or home.is_served() or any(any(directory.glob("*")) for directory in kept):
        raise ConflictError(f"{home.path} is in use as a home. Set HUTCH_HOME to a new directory.")
    shutil.rmtree(draft := home.path / ".restoring", ignore_errors=True)
    draft.mkdir(0o700)
    try:
        try:
            with tarfile.open(source, "r|*", bufsize=_CHUNK) as members:
                members.extractall(draft, numeric_owner=True, filter="tar")
        except (tarfile.TarError, EOFError) as error:
            raise DamagedError(f"{source} is not a whole backup: {error}.") from error
        if not (end := draft / BACKUP_END).exists():
            raise DamagedError(f"{source} is not a backup of Hutch's, or has been cut short.")
        if end.read_text() != _FORMAT:
            raise ConflictError(f"{source} was written by a newer Hutch. Upgrade Hutch.")
        end.unlink()
        for volume in (draft / home.volumes.name).iterdir():
            disk.set_aside(volume)
        os.sync()
        if home.config.exists():  # The new host's own stands.
            (draft / home.config.name).unlink(missing_ok=True)
        for path in sorted(draft.iterdir(), key=lambda path: path.name == home.database.name):
            shutil.rmtree(home.path / path.name, ignore_errors=True)
            path.rename(home.path / path.name)
        flush(home.path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
