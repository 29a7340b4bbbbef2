"""Users and groups of the image. Read from its files, since its NSS modules do not fit the agent's libc."""

import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import libc
from .refusal import Refusal

_SYSTEM_CALLS = {"x86_64": (116, 119, 117), "aarch64": (159, 149, 147)}  # setgroups, setresgid, setresuid
_NO_ACCOUNT = (1 << 32) - 3


class Account:
    def __init__(self, name: str, uid: int, gid: int, home: str, shell: str) -> None:
        self.name, self.uid, self.gid, self.home, self.shell = name, uid, gid, home, shell

    def groups(self) -> list[int]:
        rows = _rows("/etc/group", 4)
        return [self.gid, *(int(row[2]) for row in rows if self.name in row[3].split(","))]


def find_account(user: str) -> Account:
    """`user` is a name or a number, optionally followed by `:` and a group."""
    name, _, group = user.partition(":")
    for row in _rows("/etc/passwd", 7):
        if name in (row[0], row[2]) and row[3].isdecimal():
            account = Account(row[0], int(row[2]), int(row[3]), row[5] or "/", row[6] or "/bin/sh")
            break
    else:
        uid = 0 if name == "root" else _number(name, "user")
        account = Account(name, uid, uid, "/", "/bin/sh")
    if group:
        gids = [int(row[2]) for row in _rows("/etc/group", 4) if row[0] == group]
        account.gid = gids[0] if gids else _number(group, "group")
    return account


def names_in(path: str, fields: int) -> dict[int, str]:
    """Those of /etc/passwd or /etc/group, by number."""
    return {int(row[2]): row[0] for row in reversed(_rows(path, fields))}


@contextmanager
def acting_as(user: str | None, really: bool = False) -> Iterator[None]:
    """Gives this thread alone the user's rights to files, so that the user's links cannot borrow root's.

    If it is `really` the user, so is a program that it starts; but then the user can signal it.
    """
    if user is None:
        yield
        return
    account = find_account(user)
    groups = account.groups()
    # The C library's own functions would change every thread.
    set_groups, set_gids, set_uids = _SYSTEM_CALLS[os.uname().machine]
    try:
        libc.call("syscall", set_groups, len(groups), struct.pack(f"{len(groups)}I", *groups))
        libc.call("syscall", set_gids, account.gid * really, account.gid, 0)
        libc.call("syscall", set_uids, account.uid * really, account.uid, 0)
        yield
    finally:
        libc.call("syscall", set_uids, 0, 0, 0)
        libc.call("syscall", set_gids, 0, 0, 0)
        libc.call("syscall", set_groups, 0, None)


def start_uncounted(*targets: Callable[[], None]) -> None:
    """Starts threads that do not use up root's limit on processes, by having them born to another real user."""
    set_uids = _SYSTEM_CALLS[os.uname().machine][2]
    libc.call("syscall", set_uids, _NO_ACCOUNT, 0, 0)
    try:
        for target in targets:
            threading.Thread(target=target, daemon=True).start()
    finally:
        libc.call("syscall", set_uids, 0, 0, 0)


def _number(text: str, what: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 31:
        raise Refusal("invalid", f"The sandbox has no {what} {text!r}.")
    return int(text)


def _rows(path: str, fields: int) -> list[list[str]]:
    try:
        with open(path, "rb", buffering=0) as file:
            lines = file.read().decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []
    return [row for line in lines if len(row := line.split(":")) == fields and row[2].isdecimal()]
