"""Picks the command and reports its errors. A command's module is imported only when it runs."""

import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from ..models.errors import HutchError
from .arguments import Parser
from .report import OWN_ERROR, warn

# Each command's module, and what it does. Its function has its name.
COMMANDS = {
    "run": ("running", "Run a command in a new sandbox, then destroy it"),
    "task": ("tasks", "Take a repository and a prompt to a patch: run, submit, ls, logs, cancel and more"),
    "create": ("sandboxes", "Create a sandbox and print its id"),
    "ls": ("sandboxes", "List sandboxes"),
    "inspect": ("sandboxes", "Show one sandbox"),
    "history": ("sandboxes", "Show what has happened to a sandbox, or to all"),
    "extend": ("sandboxes", "Set a sandbox's time to live, counted from now"),
    "rm": ("sandboxes", "Destroy sandboxes"),
    "exec": ("running", "Run a command in a sandbox"),
    "shell": ("running", "Open a terminal in a sandbox, or in a temporary one"),
    "attach": ("processes", "Go back to a terminal that was detached"),
    "ps": ("processes", "List the commands that a sandbox runs and has run"),
    "logs": ("processes", "Print a command's output"),
    "kill": ("processes", "Signal a command and all its descendants"),
    "cp": ("copying", "Copy a file or a tree into or out of a sandbox"),
    "network": ("network", "Show or change what a sandbox may connect to"),
    "secret": ("secrets", "Keys that sandboxes use but never see: set, ls, attach, detach or rm"),
    "forward": ("ports", "Bring a sandbox's port to this machine"),
    "preview": ("ports", "Print a signed URL for a sandbox's web server"),
    "tunnel": ("ports", "Let a sandbox reach a port of this machine"),
    "volume": ("volumes", "Storage that outlives sandboxes: create, ls, inspect or rm"),
    "mount": ("mounts", "Mount an S3 bucket in a sandbox, or list its mounts"),
    "unmount": ("mounts", "Flush a bucket's writes and unmount it"),
    "snapshot": ("snapshots", "Save sandboxes' states: create, ls, tree, inspect, save or rm"),
    "fork": ("states", "Make running copies of a sandbox or a snapshot"),
    "restore": ("states", "Rewind a sandbox to a snapshot in its history"),
    "pause": ("states", "Move sandboxes to disk, freeing all that they hold"),
    "resume": ("states", "Let paused sandboxes go on"),
    "image": ("images", "Get and make images: pull, import, build, ls, inspect or rm"),
    "pool": ("pools", "Size the warm pools: set, ls or rm"),
    "e2b": ("e2b", "Print the variables that point E2B's SDKs at this daemon: env"),
    "mcp": ("mcp", "Serve MCP on standard input and output"),
    "dashboard": ("dashboard", "Open the dashboard in a browser, signed in"),
    "token": ("tokens", "Let others in: create, ls or revoke"),
    "project": ("projects", "Keep teams apart, each with its quotas: set or ls"),
    "audit": ("tokens", "Show who has changed what"),
    "health": ("health", "Check a running daemon, and all that it depends on"),
    "slo": ("health", "Show how each objective stands, with its error budget and burn rate"),
    "df": ("health", "Show what takes room in the home"),
    "node": ("maintenance", "Close the host to new work for maintenance: drain or undrain"),
    "backup": ("maintenance", "Copy the whole home: create or restore"),
    "status": ("node", "Show how the daemon and its host stand"),
    "gc": ("node", "Free the disk space that nothing needs"),
    "serve": ("node", "Run the daemon"),
    "shutdown": ("node", "Pause every sandbox, empty the pools and stop the daemon"),
    "setup": ("node", "Install and build what the daemon needs, without starting it"),
    "doctor": ("node", "Check the host, and say how to fix what is wrong"),
}


def main() -> NoReturn:
    # A standard stream that is closed would be taken by the next socket.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it too cleans up.
    try:
        code = _dispatch(sys.argv[1:])
        print(end="", flush=True)
    except BrokenPipeError:  # Whatever was reading the output, such as `head`, has had enough.
        code = 128 + signal.SIGPIPE
    except (HutchError, OSError) as error:
        warn(str(error))
        code = OWN_ERROR
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    # Not sys.exit: a thread may be blocked on standard input, and tearing the interpreter down takes time.
    os._exit(code)


def _dispatch(words: list[str]) -> int:
    name = words[0] if words else "--help"
    if name in ("-h", "--help", "help"):
        commands = "".join(f"  {command:<10}{summary}\n" for command, (_, summary) in COMMANDS.items())
        print(f"usage: hutch COMMAND [ARGUMENTS]\n\nSandboxes for AI agents.\n\n{commands}")
        print("`hutch COMMAND --help` explains each.")
        return 0
    if name == "--version":
        print("hutch", import_module("importlib.metadata").version("hutch"))
        return 0
    if name not in COMMANDS:
        nearest = import_module("difflib").get_close_matches(name, COMMANDS, 1)
        raise HutchError(
            f"There is no command {name!r}. " + (f"Did you mean {nearest[0]!r}?" if nearest else "See `hutch --help`.")
        )
    module, summary = COMMANDS[name]
    command = getattr(import_module(f".{module}", __package__), name)
    return command(Parser(f"hutch {name}", description=f"{summary}."), words[1:]) or 0
