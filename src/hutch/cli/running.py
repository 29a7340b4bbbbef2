"""Commands that start a process: run, exec and shell."""

import argparse
import os
import posixpath

from ..models.errors import HutchError, InvalidError
from ..sdk.blocking import Sandbox
from ..sdk.lease import LEASE_SECONDS
from .arguments import RUNTIMES, Parser, creation_options, environment_of, without_separator
from .copying import download, local_landing, upload
from .local_daemon import ensure_daemon
from .relay import relay
from .report import OWN_ERROR, warn
lazy from .terminal import interact, terminal_size


def run(parser: Parser, words: list[str]) -> int:
    parser.usage = "hutch run [OPTIONS] [--] COMMAND [ARGUMENT...]"
    add = parser.add_argument
    add("--copy", action="append", default=[], metavar="PATH", help="copy a file or a directory's contents in first")
    add("--out", action="append", default=[], metavar="PATH[:LOCAL]", help="fetch a path afterwards, even on failure")
    parser.add_creation()
    parser.add_command()
    options = parser.parse_args(words)
    if not (command := without_separator(options.command)):
        parser.error("give a command to run")
    if bad := [out for out in options.out if not out.partition(":")[0]]:
        raise InvalidError(f"--out takes PATH or PATH:LOCAL, not {bad[0]!r}.")
    for source in options.copy:
        os.stat(source)
    env = environment_of(options)
    with _temporary_sandbox(options) as sandbox:
        home, user = sandbox.last_seen.workdir, options.user or sandbox.last_seen.user
        workdir = posixpath.join(home, options.workdir or "")
        outputs = [_output(workdir, out) for out in options.out]
        if user != "root" and home != "/" and (options.user or options.copy):
            sandbox.files.chown(home, user)
        for source in options.copy:
            upload(sandbox, source, home, None if user == "root" else user)
        if options.workdir and not sandbox.files.exists(workdir):
            sandbox.files.mkdir(workdir)
            sandbox.files.chown(workdir, user)
        code = start_and_follow(sandbox, command, options, env, detachable=False)
        for path, local, within in outputs:
            try:
                download(sandbox, path, local, within)
            except HutchError as error:
                warn(f"Cannot fetch {path}: {error}")
                code = code or OWN_ERROR
        return code


def exec(parser: Parser, words: list[str]) -> int:
    parser.usage = "hutch exec [OPTIONS] SANDBOX [--] COMMAND [ARGUMENT...]"
    parser.add_argument("-d", "--detach", action="store_true", help="leave it running, and print its id")
    parser.add_command()
    options = parser.parse_args(words)
    reference, *rest = without_separator(options.command) or [""]
    parser.parse_args(rest, options)  # Options may follow the sandbox too.
    if not (command := without_separator(options.command)):
        parser.error("give a sandbox and a command to run")
    env = environment_of(options)
    ensure_daemon()
    return start_and_follow(Sandbox.get(reference), command, options, env, detachable=True)


def shell(parser: Parser, words: list[str]) -> int:
    parser.epilog = "Ctrl-P then Ctrl-Q detaches and leaves the shell running; `hutch attach` goes back to it."
    parser.add_sandbox(optional=True)
    parser.add_argument("--image", help="of a temporary sandbox; default: base")
    parser.add_argument("--runtime", choices=RUNTIMES, help="of a temporary sandbox")
    parser.add_process()
    parser.set_defaults(interactive=True, tty=os.isatty(0), timeout=None)
    options = parser.parse_args(words)
    if options.sandbox is not None and (options.image or options.runtime):
        parser.error("--image and --runtime are for a temporary sandbox, so name none")
    env = environment_of(options)
    ensure_daemon()
    if options.sandbox is not None:
        return start_and_follow(Sandbox.get(options.sandbox), None, options, env, detachable=True)
    with Sandbox.create(image=options.image, runtime=options.runtime, lease=LEASE_SECONDS) as sandbox:
        return start_and_follow(sandbox, None, options, env, detachable=False)


def _temporary_sandbox(options: argparse.Namespace) -> Sandbox:
    settings = creation_options(options)
    settings["lease"] = LEASE_SECONDS
    ensure_daemon()
    return Sandbox.create(name=options.name, **settings)


def _output(workdir: str, out: str) -> tuple[str, str, str | None]:
    """The path in the sandbox, the local one, and the directory that the local one may not leave."""
    path, _, local = out.partition(":")
    local = local and local_landing(path, local)
    path = posixpath.normpath(posixpath.join(workdir, path))
    if local and (os.path.isabs(local) or ".." in local.split(os.sep)):
        return path, local, None
    relative = posixpath.relpath(path, workdir)
    return path, local or (posixpath.basename(path) if relative.split("/")[0] == ".." else relative), "."


def start_and_follow(
    sandbox: Sandbox, command: list[str] | None, options: argparse.Namespace, env: dict[str, str], detachable: bool
) -> int:
    background = getattr(options, "detach", False)
    process = sandbox.start(
        command,
        cwd=options.workdir,
        env=env,
        user=options.user,
        timeout=options.timeout,
        stdin=options.interactive,
        pty=options.tty and terminal_size(),
        attach=options.tty and not background,
    )
    if background:
        print(process.id)
        return 0
    if not options.tty:
        return relay(process, options.interactive)
    reattach = f"hutch attach {sandbox.name or sandbox.id} {process.id}" if detachable else None
    return interact(process, keyboard=options.interactive, reattach=reattach)
