"""Commands about processes that are already there."""

from ..models.errors import ConflictError, NotFoundError
from ..models.records import ProcessInfo
from ..sdk.blocking import Sandbox
from .arguments import Parser
from .local_daemon import ensure_daemon
from .relay import print_output
from .report import OWN_ERROR, print_json, print_table, printable, relative
from .terminal import interact


def ps(parser: Parser, words: list[str]) -> None:
    parser.add_sandbox()
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    found = Sandbox.get(options.sandbox).processes()
    if options.json:
        print_json(found)
    else:
        rows = [
            (p.id, p.pid, _state(p), "yes" if p.pty else "no", relative(p.started_at), p.command[:80]) for p in found
        ]
        print_table([("ID", "PID", "STATE", "TERMINAL", "STARTED", "COMMAND"), *rows])


def logs(parser: Parser, words: list[str]) -> int:
    parser.add_sandbox()
    parser.add_argument("process", nargs="?", help="default: the newest, or the console of a failed sandbox")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the command ends")
    parser.add_argument("--offset", type=int, default=0, metavar="N", help="start at this byte")
    options = parser.parse_intermixed_args(words)
    ensure_daemon()
    sandbox = Sandbox.get(options.sandbox)
    if sandbox.last_seen.console is not None and not options.process:
        print(printable(sandbox.last_seen.console), end="")
        return 0
    process = sandbox.process(options.process or _newest(sandbox.processes(), "has run no command"))
    return 0 if print_output(process.output(options.offset, follow=options.follow)) else OWN_ERROR


def kill(parser: Parser, words: list[str]) -> None:
    parser.add_sandbox()
    parser.add_argument("process", help="its id, from `hutch ps`")
    parser.add_argument("-s", "--signal", default="KILL", help="default: KILL")
    options = parser.parse_args(words)
    ensure_daemon()
    Sandbox.get(options.sandbox).process(options.process).kill(options.signal)


def attach(parser: Parser, words: list[str]) -> int:
    parser.add_sandbox()
    parser.add_argument("process", nargs="?", help="default: the newest terminal that is running")
    options = parser.parse_args(words)
    ensure_daemon()
    sandbox = Sandbox.get(options.sandbox)
    id = options.process or _newest(
        [p for p in sandbox.processes() if p.pty and not p.ended_at], "has no terminal open"
    )
    process = sandbox.process(id, attach=True)
    if not (info := process.info()).pty:
        raise ConflictError(f"Process {process.id} has no terminal. Follow it with `hutch logs -f`.")
    return interact(process, reattach=f"hutch attach {options.sandbox} {process.id}", written=info.output_size)


def _newest(candidates: list[ProcessInfo], lack: str) -> str:
    if not candidates:
        raise NotFoundError(f"The sandbox {lack}.")
    return candidates[-1].id


def _state(info: ProcessInfo) -> str:
    if info.exit_code is None:
        return "running"
    return f"exited {info.exit_code}" + " (timed out)" * info.timed_out + " (out of memory)" * info.oom_killed
