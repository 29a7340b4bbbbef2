"""Runs git against a task's server, in a sandbox that alone has the credential."""

import contextlib
import re
from urllib.parse import urlsplit

from ..models.requests import CreateSandbox, StartProcess
from ..models.tasks import FailureKind
from ..models.units import format_duration
from . import networks
from .chores import chore
from .failure import Failure, Passing, tells_of_a_full_disk
from .scripts import script_text
from .task import Task
from .workbench import Workbench, last_lines

SOURCE = "/source"
_FOR_GOOD = re.compile(
    r"Authentication failed|could not read Username|returned error: 4(0[0-79]|1\d)|not found|not our ref|not allowed"
    r"|does not support|certificate|is this a git repository|\[(remote )?rejected\]|patch failed|does not apply"
    r"|No url found|did not contain",
    re.IGNORECASE,
)
_HELPER = '!f() { echo "username=$GIT_USERNAME"; echo "password=$(printenv "$GIT_SECRET")"; }; f'


def git_sandbox(task: Task, kind: FailureKind, role: str) -> contextlib.AbstractAsyncContextManager[Workbench]:
    repository, asked, usual = task.manifest.repository, task.manifest.sandbox, task.sandboxes.config.limits
    assert repository
    request = CreateSandbox(
        network=networks.for_chores(task, repository.network),
        secrets=[repository.secret] if repository.secret else [],
        memory=max(asked.memory or 0, usual.memory),
        disk=max(asked.disk or 0, usual.disk),
    )
    return chore(task, kind, role, request)


async def run_git(bench: Workbench, kind: FailureKind, script: str, env: dict[str, str]) -> str | None:
    """Returns the commit that the script prints."""
    task, repository, limit = bench.task, bench.task.manifest.repository, bench.task.settings.timeouts.clone
    assert repository and repository.url
    url, circuit = urlsplit(repository.url), task.facilities.circuit(task.info.project, repository.url)
    settings = [
        *((f"url.{url.scheme}://{url.netloc}/.insteadOf", each) for each in _by_ssh(url.hostname)),
        *([("credential.helper", _HELPER)] if repository.secret else []),
        ("http.lowSpeedLimit", "1"),
        ("http.lowSpeedTime", "60"),
        ("core.hooksPath", "/dev/null"),
        ("advice.detachedHead", "false"),
    ]
    env = env | {"URL": repository.url, "GIT_USERNAME": repository.username, "GIT_SECRET": repository.secret or ""}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "http:https", "GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    request = StartProcess(command=["sh", "-c", script_text(f"{script}.sh")], env=env, cwd="/", timeout=limit)
    info, printed, tail = await bench.output(script, request)
    if not info.exit_code:
        circuit.succeeded()
        return found[0].decode() if (found := re.search(rb"[0-9a-f]{40,64}", printed)) else None
    said = "\n".join(line for line in tail.splitlines() if not line.startswith("hint:"))
    why = f"it took over {format_duration(limit)}" if info.timed_out else last_lines(said, 3)
    message = f"The {script} of {repository.url} failed: {why}"
    if tells_of_a_full_disk(tail) or await bench.disk_is_full():
        raise Failure("disk_full", f"{message}. The disk is full.")
    if info.oom_killed:
        raise Failure("out_of_memory", f"{message}. git ran out of memory.")
    if refusals := await bench.refusals():
        raise Failure(kind, f"{message}. Refused: {refusals[-1]}. `repository.network` sets what git may reach.")
    if _FOR_GOOD.search(tail.replace(repository.url, "")):
        hint = ". A private repository needs `repository.secret`." * ("could not read Username" in tail)
        raise Failure(kind, message + hint)
    circuit.failed()
    raise Passing(kind, message)


def _by_ssh(host: str | None) -> tuple[str, str]:
    """How submodules often name the same server."""
    return f"git@{host}:", f"ssh://git@{host}/"
