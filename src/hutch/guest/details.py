"""What else there is to say of a file, at more cost than a `stat`."""

import contextlib
import os
import stat

from .accounts import names_in

_MOST_ATTRIBUTES, _LONGEST_ATTRIBUTE = 64, 4096


class Details:
    def __init__(self) -> None:
        self._users, self._groups = names_in("/etc/passwd", 7), names_in("/etc/group", 4)

    def of(self, path: str, status: os.stat_result) -> dict[str, object]:
        attributes = {}
        with contextlib.suppress(OSError):
            for name in os.listxattr(path, follow_symlinks=False)[:_MOST_ATTRIBUTES]:
                attributes[name] = os.fsdecode(os.getxattr(path, name, follow_symlinks=False)[:_LONGEST_ATTRIBUTE])
        link = stat.S_ISLNK(status.st_mode)
        return {
            "owner": self._users.get(status.st_uid, str(status.st_uid)),
            "group": self._groups.get(status.st_gid, str(status.st_gid)),
            "atime": status.st_atime,
            "ctime": status.st_ctime,
            "attributes": attributes,
            "resolved": os.path.realpath(path) if link else None,
            "leads_to": None
            if not link or not os.path.exists(path)
            else "directory"
            if os.path.isdir(path)
            else "file",
        }
