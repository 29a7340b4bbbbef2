"""`hutch task`."""

import argparse
import base64
import contextlib
import json
import os
import shlex
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import get_args

from ..models.errors import ConflictError
from ..models.tasks import PATCH, PROMPT_FILE, READABLE, RESULTS, LogStream, TaskInfo, TaskState
from ..models.units import format_size, parse_size
from ..sdk.blocking import Sandbox
from ..sdk.blocking_task import Task
from ..sdk.client import blocking_client
from ..sdk.drive import drive
from ..sdk.endpoint import Endpoint
from .arguments import Parser, environment_of
from .local_daemon import ensure_daemon
from .report import OWN_ERROR, for_each_named, print_json, print_record, print_table, relative, tag_list, warn
from .running import start_and_follow
from .task_flags import labels_of, read_task
from .task_view import Printer, duration_of, progress_of, summary_of

_RESULTS = Path(RESULTS)
_TIMED_OUT = 124
_OWN_TROUBLE = ("provisioning", "sandbox_lost", "collection", "internal")


def task(parser: Parser, words: list[str]) -> int | None:
    actions = run, submit, check, ls, get, logs, wait, cancel, retry, shell, artifacts, collect, rm, schema, secret
    return parser.dispatch(words, *actions)


def run(parser: Parser, words: list[str]) -> int:
    """Submit a task, show its progress, and fetch its patch and artifacts"""
    _add_out(parser)
    parser.add_json()
    manifest, options = read_task(parser, words)
    ensure_daemon()
    return _see_through(Task.submit(manifest), options)


def submit(parser: Parser, words: list[str]) -> None:
    """Submit a task, and print its id"""
    parser.add_json()
    manifest, options = read_task(parser, words)
    ensure_daemon()
    made = Task.submit(manifest)
    print_json(made.last_seen) if options.json else print(made.id)


def check(parser: Parser, words: list[str]) -> None:
    """Check a manifest, and print it as the daemon reads it"""
    manifest, _ = read_task(parser, words)
    ensure_daemon()
    print(json.dumps(Task.check(manifest), indent=2))


def ls(parser: Parser, words: list[str]) -> None:
    """List tasks, newest first"""
    parser.add_argument("--state", action="append", default=[], choices=get_args(TaskState), metavar="STATE")
    parser.add_argument("--label", action="append", default=[], metavar="KEY=VALUE", help="only those with this")
    parser.add_argument("-n", "--last", type=int, metavar="N", help="only the newest N")
    parser.add_argument("-q", "--quiet", action="store_true", help="only the ids")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    found = [each.last_seen for each in Task.list(labels_of(options), state=options.state, last=options.last)]
    if options.json:
        return print_json(found)
    if options.quiet:
        return print_table([info.id] for info in found)
    rows = [
        (i.id, i.name, i.state, i.agent, relative(i.created_at), duration_of(i), tag_list(i.labels) or None, _gist(i))
        for i in found
    ]
    return print_table([("ID", "NAME", "STATE", "AGENT", "CREATED", "RAN", "LABELS", "DETAIL"), *rows])


def get(parser: Parser, words: list[str]) -> None:
    """Show one task, and each of its attempts"""
    parser.add_json()
    found, options = _find(parser, words)
    if options.json:
        return print_json(found.last_seen)
    print_record(
        replace(info := found.last_seen, expires_at=None if info.ended else info.expires_at), "attempts", "stages"
    )
    rows = [
        (
            a.number,
            a.state,
            a.sandbox,
            a.exit_code,
            a.verify_exit_code,
            a.patch_size and format_size(a.patch_size),
            relative(a.checkpoint_at),
            a.error or a.uncollected or ", ".join(progress_of(a)) or None,
        )
        for a in info.attempts
    ]
    if rows:
        print()
        print_table([("ATTEMPT", "STATE", "SANDBOX", "EXIT", "VERIFY", "PATCH", "CHECKPOINT", "DETAIL"), *rows])
    return None


def logs(parser: Parser, words: list[str]) -> None:
    """Print a task's output, with its events on standard error"""
    parser.add_argument("-f", "--follow", action="store_true", help="go on until it ends")
    parser.add_argument("--attempt", type=int, metavar="N", help="only this one")
    parser.add_argument("--stream", action="append", choices=get_args(LogStream), help="agent is its own JSON")
    parser.add_argument("--cursor", type=int, default=0, help="start after this one, which --json shows")
    parser.add_argument(
        "--tail", type=parse_size, metavar="SIZE", help="start about this far from its end, such as 64K"
    )
    parser.add_json()
    found, options = _find(parser, words)
    streams = options.stream or READABLE
    entries = found.logs(
        options.cursor, follow=options.follow, streams=streams, attempt=options.attempt, tail=options.tail
    )
    if not options.json:
        return Printer(found, labelled=not options.attempt).show(entries, live=options.follow)
    for entry in entries:
        fields = {
            name: getattr(entry, name) for name in ("cursor", "occurred_at", "stream", "attempt", "label", "text")
        }
        exact = entry.text.encode() == entry.data
        print_json(fields | ({} if exact else {"base64": base64.b64encode(entry.data).decode()}))
        sys.stdout.flush()
    return None


def wait(parser: Parser, words: list[str]) -> int:
    """Wait for a task to end, and exit as `run` would"""
    parser.add_argument("--timeout", metavar="DURATION", help="stop waiting after this long")
    parser.add_json()
    found, options = _find(parser, words)
    return _report(found.wait(options.timeout), options)


def cancel(parser: Parser, words: list[str]) -> None:
    """Stop a task and collect what it has, or let go of a sandbox that was kept"""
    parser.add_argument("--reason")
    parser.add_argument("--no-wait", action="store_true", help="return before it has ended")
    parser.add_json()
    found, options = _find(parser, words)
    info = found.cancel(options.reason)
    info = info if options.no_wait else found.wait()
    print_json(info) if options.json else print(info.state)


def retry(parser: Parser, words: list[str]) -> int | None:
    """Run a task again as a new one, and print its id"""
    parser.add_argument("--from-checkpoint", action="store_true", help="go on from its last, not from the beginning")
    parser.add_argument("--id", help="the new task's")
    parser.add_argument("-f", "--follow", action="store_true", help="see it through, as `run` does")
    _add_out(parser)
    parser.add_json()
    found, options = _find(parser, words)
    again = found.retry(from_checkpoint=options.from_checkpoint, id=options.id)
    if options.follow or options.out:
        return _see_through(again, options)
    print_json(again.last_seen) if options.json else print(again.id)
    return None


def shell(parser: Parser, words: list[str]) -> int:
    """Open a terminal in a task's sandbox, as its agent's user"""
    parser.add_argument("--attempt", type=int, metavar="N")
    parser.add_environment()
    parser.add_argument("-w", "--workdir", metavar="DIR", help="default: its workspace")
    parser.add_argument("-u", "--user", metavar="USER[:GROUP]", help="default: its agent's")
    parser.set_defaults(interactive=True, tty=os.isatty(0), timeout=None)
    found, options = _find(parser, words)
    info = found.last_seen
    id = (
        next((a.sandbox for a in info.attempts if a.number == options.attempt), None)
        if options.attempt
        else info.sandbox
    )
    if not id or (sandbox := Sandbox.get(id)).last_seen.state not in ("running", "paused"):
        advice = " `failure_action: preserve` keeps that of a task that fails." * (info.state == "failed")
        raise ConflictError(f"Task {info.id} is {info.state}, and has no such sandbox.{advice}")
    options.user, options.workdir = options.user or info.user, options.workdir or info.workspace
    env = {"HUTCH_TASK": info.id, "HUTCH_ATTEMPT": str(options.attempt or info.attempt or 1)}
    env |= {"HUTCH_PROMPT_FILE": PROMPT_FILE} | environment_of(options)
    with contextlib.ExitStack() as undo:
        if sandbox.last_seen.state == "paused":
            sandbox.resume()
            undo.callback(sandbox.pause)
        return start_and_follow(sandbox, None, options, env, detachable=False)


def artifacts(parser: Parser, words: list[str]) -> None:
    """List a task's artifacts, print one, or fetch them all"""
    parser.add_argument("--attempt", type=int, metavar="N", help="default: the one that is its result")
    parser.add_argument("-o", "--out", metavar="DIR", help="fetch them into this directory")
    parser.add_argument("-f", "--force", action="store_true", help="replace files that are there")
    parser.add_json()
    found, options = _find(parser, words, path=f"print this one, such as {PATCH}")
    if options.path and options.out:
        parser.error("give a path or --out, not both")
    if options.path:
        sys.stdout.buffer.writelines(found.stream_artifact(options.path, attempt=options.attempt))
        return
    listed = (
        found.download(options.out, attempt=options.attempt, overwrite=options.force)
        if options.out
        else found.artifacts(attempt=options.attempt)
    )
    rows = [(each.path, format_size(each.size), each.sha256, each.error) for each in listed]
    print_json(listed) if options.json else print_table([("PATH", "SIZE", "SHA256", "INCOMPLETE"), *rows])


def collect(parser: Parser, words: list[str]) -> int:
    """Try again to collect the results of a task that was kept for that"""
    parser.add_json()
    found, options = _find(parser, words)
    if found.last_seen.ended and found.last_seen.failure != "collection":
        warn("Its results are already collected.")
    return _report(found.collect(), options)


def rm(parser: Parser, words: list[str]) -> int:
    """Remove tasks that have ended, with their results and any sandbox that was kept"""
    parser.add_argument("tasks", nargs="+", metavar="TASK")
    options = parser.parse_args(words)
    ensure_daemon()
    return for_each_named(options.tasks, lambda reference: Task.get(reference).remove())


def schema(parser: Parser, words: list[str]) -> None:
    """Print the JSON Schema of a manifest"""
    parser.parse_args(words)
    ensure_daemon()
    print(json.dumps(drive(blocking_client(Endpoint.find()).call("GET", "/task-schema")), indent=2))


def secret(parser: Parser, words: list[str]) -> None:
    """Print the secret that webhooks are signed with"""
    parser.parse_args(words)
    ensure_daemon()
    print(drive(blocking_client(Endpoint.find()).call("GET", "/webhook-secret"))["secret"])


def _add_out(parser: Parser) -> None:
    parser.add_argument("-o", "--out", metavar="DIR", help=f"where its results go; default: {_RESULTS}/ID")


def _find(parser: Parser, words: list[str], path: str | None = None) -> tuple[Task, argparse.Namespace]:
    parser.add_argument("task", help="its id, its name or the start of its id")
    if path:
        parser.add_argument("path", nargs="?", help=path)
    options = parser.parse_intermixed_args(words)
    ensure_daemon()
    return Task.get(options.task), options


def _see_through(task: Task, options: argparse.Namespace) -> int:
    warn(
        f"task {task.id}" + " already exists; this is its log" * (task.last_seen.ended or bool(task.last_seen.attempts))
    )
    try:
        if not task.last_seen.pruned_at:
            Printer(task, labelled=True, to_stderr=options.json).show(task.logs(), live=True)
    except KeyboardInterrupt:
        warn(f"The task goes on. Follow it with `hutch task logs -f {task.id}`, or `hutch task cancel {task.id}`.")
        return 128 + signal.SIGINT
    info, out = task.last_seen, Path(options.out or _RESULTS / task.id)
    if any(attempt.patch_size is not None for attempt in info.attempts) and task.artifacts():
        if not options.out:
            _make_room(out)
        sizes = {each.path: each.size for each in task.download(out, overwrite=not options.out)}
        if spent := summary_of(info):
            warn(spent)
        patch = sizes.pop(PATCH, 0)
        warn(_how_to_apply(out / PATCH) if patch else "The patch is empty.")
        if sizes:
            warn(f"{len(sizes)} artifact{'s' * (len(sizes) > 1)}, {format_size(sum(sizes.values()))}, in {out}")
    if info.state == "failed_preserved" and info.failure != "collection":
        warn(f"Its sandbox is kept: hutch task shell {task.id}")
    if options.json:
        print_json(info)
    return _exit_code(info)


def _make_room(out: Path) -> None:
    """This directory may be an untrusted repository's, with links of its own."""
    if link := next((path for path in (_RESULTS, out) if path.is_symlink()), None):
        raise ConflictError(f"{link} is a link. Fetch the results with `hutch task artifacts {out.name} -o DIR`.")
    _RESULTS.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError), (_RESULTS / ".gitignore").open("x") as patterns:
        patterns.write("*\n")


def _how_to_apply(patch: Path) -> str:
    """Below the top of a repository, git skips the paths outside without a word."""
    if Path(".git").exists():
        return f"git apply {shlex.quote(str(patch))}"
    return f"At the top of the repository: git apply {shlex.quote(str(patch.absolute()))}"


def _report(info: TaskInfo, options: argparse.Namespace) -> int:
    if info.error and not options.json:
        warn(info.error)
    print_json(info) if options.json else print(info.state)
    return _exit_code(info)


def _exit_code(info: TaskInfo) -> int:
    if info.failure in ("agent", "verify") and info.attempt:
        attempt = info.attempts[info.attempt - 1]
        return attempt.exit_code or attempt.verify_exit_code or 1
    if info.failure in _OWN_TROUBLE:
        return OWN_ERROR
    return _TIMED_OUT if info.failure == "timeout" else int(info.state != "completed")


def _gist(info: TaskInfo) -> str | None:
    text = info.error or summary_of(info)
    return f"{text[:77]}..." if len(text) > 80 else text or None
