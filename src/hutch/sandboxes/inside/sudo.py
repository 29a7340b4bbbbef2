"""A stand-in for sudo. `ask` hands its streams to `serve`, which the agent starts as root for each connection."""

import contextlib
import getopt
import json
import os
import pwd
import signal
import socket
import sys

_SOCKET = os.path.splitext(__file__)[0]
_KEPT = ("TERM", "COLORTERM", "DISPLAY", "LANG", "LANGUAGE", "LC_ALL", "TZ")
_RELAYED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_SHORT = "EHnSkKvisu:"
_LONG = ("preserve-env", "set-home", "non-interactive", "stdin", "validate", "login", "shell", "user=")


def ask(arguments: list[str]) -> int:
    try:
        found, words = getopt.getopt(arguments, _SHORT, list(_LONG))
    except getopt.GetoptError as error:
        sys.exit(f"sudo: {error}. This sandbox's sudo takes -u, -E, -H, -i, -s, -n, -S, -k and -v.")
    options = dict(found)

    def given(*names: str) -> bool:
        return any(name in options for name in names)

    env = {name: value for name, value in os.environ.items() if name in _KEPT or given("-E", "--preserve-env")}
    env |= {"SUDO_USER": os.environ.get("USER", ""), "SUDO_UID": str(os.getuid()), "SUDO_GID": str(os.getgid())}
    for own in ("PATH", "USER", "LOGNAME", *["HOME"] * given("-H", "--set-home")):
        env.pop(own, None)
    while words and words[0].partition("=")[0].isidentifier() and "=" in words[0]:
        name, _, env[name] = words.pop(0).partition("=")
    login = given("-i", "--login")
    if login or given("-s", "--shell"):
        words = ["/bin/bash", *["-l"] * login, *(["-c", '"$@"', "bash", *words] if words else [])]
    if not words:
        sys.exit(0 if given("-v", "--validate", "-k", "-K") else "usage: sudo [-u USER] [-E] [NAME=VALUE] COMMAND")
    user = options.get("-u") or options.get("--user") or "root"
    request = {"words": words, "env": env, "user": user, "cwd": None if login else os.getcwd()}

    with socket.socket(socket.AF_UNIX) as helper:
        if helper.connect_ex(_SOCKET):
            sys.exit("sudo: this user may not use sudo in this sandbox")
        socket.send_fds(helper, [b" "], [0, 1, 2])
        helper.sendall(json.dumps(request).encode() + b"\n")
        for number in _RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: helper.sendall(bytes([number])))
        if not (status := helper.recv(1)):
            sys.exit("sudo: the command could not be started, or was killed")
        return status[0]


def serve() -> None:
    import subprocess  # Not at the top: it would slow `ask`.
    import threading

    caller = socket.socket(fileno=0)
    streams = socket.recv_fds(caller, 1, 3)[1]
    request = json.loads((said := caller.makefile("rb")).readline())
    user, words = request["user"], request["words"]
    try:
        account = pwd.getpwuid(int(user[1:])) if user.startswith("#") else pwd.getpwnam(user)
        own = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
        command = subprocess.Popen(
            words,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            cwd=request["cwd"] or account.pw_dir,
            env=os.environ | own | request["env"],
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=os.getgrouplist(account.pw_name, account.pw_gid),
            process_group=0,
        )
    except (KeyError, ValueError, OSError) as error:
        why = f"{words[0]}: {error.strerror}" if isinstance(error, OSError) else f"unknown user {user}"
        os.write(streams[2], os.fsencode(f"sudo: {why}\n"))
        caller.sendall(b"\1")
        return
    for stream in streams:
        os.close(stream)

    def relay_signals() -> None:
        with contextlib.suppress(OSError):
            while number := said.read(1):
                os.killpg(command.pid, number[0])
            if command.returncode is None:  # Whatever killed the caller, such as a timeout, meant this too.
                os.killpg(command.pid, signal.SIGKILL)

    threading.Thread(target=relay_signals, daemon=True).start()
    status = command.wait()
    with contextlib.suppress(OSError):
        caller.sendall(bytes([128 - status if status < 0 else status]))
    os._exit(0)


if __name__ == "__main__":
    sys.exit(ask(sys.argv[2:])) if sys.argv[1] == "ask" else serve()
