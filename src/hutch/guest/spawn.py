"""Starts a program as a login would: its own session, default signals, three descriptors, a clean environment."""

import errno
import fcntl
import os
import socket
import struct
import subprocess
import termios
from collections.abc import Callable
from contextlib import ExitStack

from .accounts import Account, acting_as, find_account
from .framing import Kind
from .refusal import Refusal
from .system import WORKSPACE

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LABEL_LENGTH = 200


class Command:
    """No `command` means the user's login shell. `terminal` is its rows and columns, if it gets one.

    `stdin` says whether it gets a pipe, or else is a socket for it to have.
    """

    def __init__(
        self,
        command: str | list[str] | None,
        cwd: str | None,
        env: dict[str, str],
        user: str | None,
        stdin: bool | socket.socket,
        terminal: list[int] | None,
    ) -> None:
        self.words, self.cwd, self.env, self.user, self.stdin, self.terminal = command, cwd, env, user, stdin, terminal
        self.label = (" ".join(command) if isinstance(command, list) else command or "(shell)")[:_LABEL_LENGTH]


class Defaults:
    """What a command gets unless it says otherwise: the image's settings, and the sandbox's variables.

    `trust_env` and `placeholders` follow from its secrets.
    """

    def __init__(self) -> None:
        self.workdir, self.user = WORKSPACE, "root"
        self.sudoer: str | None = None
        self.image_env: dict[str, str] = {}
        self.trust_env: dict[str, str] = {}
        self.placeholders: dict[str, str] = {}
        self.env: dict[str, str] = {}


class Child:
    """A started program and the agent's ends of its streams, all non-blocking."""

    def __init__(self) -> None:
        self.pid = 0
        self.stdin: int | None = None
        self.outputs: dict[int, Kind] = {}


class CannotExecute(Exception):
    """The program did not start, which a shell reports as a result: 127 if it is missing, or else 126."""

    def __init__(self, program: str, error: OSError) -> None:
        missing = error.errno == errno.ENOENT
        hint = "; to run a line of shell, use `sh -c`" if missing and " " in program else ""
        super().__init__(f"hutch: {program}: {'command not found' if missing else error.strerror}{hint}\n")
        self.exit_code = 127 if missing else 126


def spawn(command: Command, defaults: Defaults, join: Callable[[], object] | None) -> Child:
    def prepare() -> None:
        if join:
            join()
        if command.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    account = find_account(user := command.user or defaults.user)
    directory = os.path.normpath(os.path.join(defaults.workdir, command.cwd or ""))
    keep_path = any("PATH" in given for given in (defaults.image_env, defaults.env, command.env))
    arguments = _arguments(command.words, account, keep_path)
    terminal, switch = command.terminal, bool(account.uid or account.gid)
    # One who has sudo needs no keeping from the agent, whose thread can then switch in the child's place.
    if borrow := switch and user == defaults.sudoer and not (terminal or join):
        switch = False
    child = Child()
    with ExitStack() as ours, ExitStack() as theirs:
        if terminal:
            streams = _open_terminal(child, account, terminal, ours, theirs)
        else:
            streams = _open_pipes(child, account, command.stdin, ours, theirs)
        try:
            theirs.enter_context(acting_as(user if borrow else None, really=True))
            # Without a user or a terminal this is a vfork, several times faster than a fork under gVisor.
            started = subprocess.Popen(
                arguments,
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                cwd=directory,
                env=environment(defaults, account, command.env, bool(terminal)),
                start_new_session=True,
                user=account.uid if switch else None,
                group=account.gid if switch else None,
                extra_groups=account.groups() if switch else None,
                preexec_fn=prepare if terminal or join else None,
            )
        except OSError as error:
            if error.filename is None or error.errno in (errno.EAGAIN, errno.ENOMEM):
                raise Refusal("conflict", f"The sandbox cannot start a process: {error.strerror}.") from error
            if error.filename != arguments[0]:
                raise OSError(error.errno, f"{error.strerror} (the working directory)", error.filename) from error
            raise CannotExecute(arguments[0], error) from error
        started.returncode = 0  # The process table reaps it, so subprocess must not try to.
        child.pid = started.pid
        ours.pop_all()
    return child


def set_terminal_size(fd: int, rows: int, columns: int) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _arguments(command: str | list[str] | None, account: Account, keep_path: bool) -> list[str]:
    if command is None:  # A login shell would set its own.
        return [account.shell] if keep_path else [account.shell, "-l"]
    if isinstance(command, str):
        return ["/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh", "-c", command]
    return command


def environment(defaults: Defaults, account: Account, own: dict[str, str], terminal: bool) -> dict[str, str]:
    names = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name, "SHELL": account.shell}
    login = {"PATH": PATH, "LANG": "C.UTF-8", **names, **({"TERM": "xterm-256color"} if terminal else {})}
    return login | defaults.image_env | defaults.trust_env | defaults.env | defaults.placeholders | own


def _open_pipes(
    child: Child, account: Account, stdin: bool | socket.socket, ours: ExitStack, theirs: ExitStack
) -> list[int]:
    streams = [subprocess.DEVNULL]
    if isinstance(stdin, socket.socket):
        streams[0] = stdin.fileno()
    elif stdin:
        streams[0], child.stdin = os.pipe()
        _share(child.stdin, streams[0], account, ours, theirs)
    for kind in (Kind.STDOUT, Kind.STDERR):
        reader, writer = os.pipe()
        _share(reader, writer, account, ours, theirs)
        child.outputs[reader] = kind
        streams.append(writer)
    return streams


def _open_terminal(child: Child, account: Account, size: list[int], ours: ExitStack, theirs: ExitStack) -> list[int]:
    master, replica = os.openpty()
    _share(master, replica, account, ours, theirs)
    set_terminal_size(master, *size)
    child.outputs[master] = Kind.STDOUT
    child.stdin = os.dup(master)
    ours.callback(os.close, child.stdin)
    return [replica] * 3


def _share(our_end: int, their_end: int, account: Account, ours: ExitStack, theirs: ExitStack) -> None:
    ours.callback(os.close, our_end)
    theirs.callback(os.close, their_end)
    os.set_blocking(our_end, False)
    if account.uid:  # Or the program could not open /dev/stdout.
        os.fchown(their_end, account.uid, account.gid)
