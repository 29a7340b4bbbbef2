"""Sets a detached daemon's log aside each day, or when it is large, and removes the oldest."""

import os
import sys
import time
from pathlib import Path

from ..host.config import Logs
from ..models.records import Collected

_DAY = 86400


class LogFiles:
    def __init__(self, path: Path, settings: Logs) -> None:
        self._path, self._settings = path, settings
        self._day = (path.stat().st_mtime if path.exists() else time.time()) // _DAY

    def rotate(self) -> None:
        """Unless standard error goes elsewhere, such as to systemd's journal."""
        written, now = os.fstat(sys.stderr.fileno()), time.time()
        if written.st_size < self._settings.rotate_at and now // _DAY == self._day:
            return
        self._day = now // _DAY
        if written.st_size and self._path.exists() and os.path.samestat(written, self._path.stat()):
            self._path.rename(f"{self._path}.{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(now))}")
            send_output_to(self._path)
        self.collect(dry_run=False)

    def collect(self, dry_run: bool) -> list[Collected]:
        found, total = [], 0
        for path in sorted(self._path.parent.glob(f"{self._path.name}.*"), reverse=True):
            total += (status := path.stat()).st_size
            if total > self._settings.max_size or time.time() - status.st_mtime > self._settings.keep:
                found.append(Collected("log", path.name, status.st_size))
                if not dry_run:
                    path.unlink()
        return found


def send_output_to(path: Path) -> None:
    sys.stderr.flush()
    with path.open("a") as log:
        for target in (1, 2):
            os.dup2(log.fileno(), target)
