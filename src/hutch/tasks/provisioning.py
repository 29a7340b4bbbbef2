"""Makes a sandbox ready for the agent: its source, its user, its setup, and the tree that changes are measured from."""

import posixpath
import secrets
from functools import partial
from typing import Any

from pydantic import BaseModel

from ..guest.system import WORKSPACE
from ..images import base
from ..models.errors import HutchError
from ..models.fields import GuestPath, User
from ..models.manifest import Verify
from ..models.requests import ChangeOwner, ChangeSandbox, CreateSandbox, StartProcess
from ..models.tasks import PROMPT_FILE, TASK_DIRECTORY
from ..sandboxes import files
from . import networks
from .agents.adapters import adapter_for
from .failure import Failure, tells_of_a_full_disk
from .task import Task
from .watchdog import Watchdog
from .workbench import Workbench


class _Account(BaseModel):
    user: User
    home: GuestPath


def first_request(task: Task, attempt: int) -> CreateSandbox:
    """For a sandbox that has its setup still to run."""
    manifest, adapter = task.manifest, adapter_for(task.manifest.agent)
    given = {name: value for name, value in manifest.sandbox if value is not None}
    network = (
        networks.for_chores(task, manifest.setup.network)
        if manifest.setup
        else networks.for_agent(task, adapter.provider)
    )
    image = {"image": task.journal.image} if task.journal.image else {}
    names = adapter.secrets(task.sandboxes.secrets, task.info.project, manifest.sandbox)
    name = manifest.sandbox.name if attempt == 1 else None
    return CreateSandbox.model_validate(given | image | {"network": network, "secrets": names, "name": name})


def as_agent(bench: Workbench, command: str | list[str], env: dict[str, str], root: bool = False) -> StartProcess:
    task = bench.task
    env = {"HOME": str(task.journal.home), "HUTCH_TASK": task.info.id, **env}
    env |= {} if root else {"HUTCH_ATTEMPT": str(bench.attempt)}
    env |= {"HUTCH_PROMPT_FILE": PROMPT_FILE} if task.manifest.agent.prompt else {}
    return StartProcess(command=command, cwd=task.info.workspace, env=env, user="root" if root else task.info.user)


def strictly(command: str | list[str]) -> str | list[str]:
    """A script of several lines must not pass for the sake of its last."""
    return f"set -e; {command}" if isinstance(command, str) and "\n" in command.strip() else command


def workspace_arguments(task: Task, action: str) -> dict[str, Any]:
    sandbox = task.manifest.sandbox
    return {
        "action": action,
        "workspace": task.info.workspace,
        "private": f"{TASK_DIRECTORY}/private",
        "mounts": [*sandbox.volumes, *sandbox.mounts],
    }


async def furnish(bench: Workbench) -> None:
    """All that comes before setup."""
    task, info, manifest = bench.task, bench.sandbox.info, bench.task.manifest
    task.info.workspace = WORKSPACE if task.source.exists() or info.workdir == "/" else info.workdir
    task.journal.has_baseline = bool(manifest.repository or manifest.setup or info.snapshot or info.image != base.NAME)
    task.journal.has_baseline |= bool(info.volumes or info.mounts)
    try:
        if manifest.agent.prompt:
            await bench.write(PROMPT_FILE, manifest.agent.prompt.encode(errors="surrogateescape"))
        if not task.journal.has_baseline:  # The base image has a user, who owns an empty workspace.
            task.info.user, task.journal.home = base.USER, f"/home/{base.USER}"
            return
        patches = [f"{TASK_DIRECTORY}/inherited-{number}" for number in range(len(task.journal.inherited))]
        if not await bench.process("furnish"):
            if task.source.exists():
                await bench.unpack(task.info.workspace, task.source)
            for number, path in enumerate(patches):
                await bench.write(path, task.directory / f"inherited-{number}")
        arguments = workspace_arguments(task, "furnish") | {"user": info.user, "patches": patches}
        arguments["list_source"] = bool(manifest.setup) and task.source.exists()
        account = await bench.script("furnish", "workspace", _Account, task.settings.timeouts.provisioning, **arguments)
    except HutchError as error:
        raise await _failure(bench, error) from None
    task.info.user, task.journal.home = account.user, account.home


async def set_up(bench: Workbench) -> None:
    if setup := bench.task.manifest.setup:
        _, failure = await Watchdog(bench, "setup").run(as_agent(bench, strictly(setup.command), {}, root=True))
        if failure:
            raise failure


async def hand_over(bench: Workbench, largest: int) -> None:
    """Gives the workspace to the agent's user, takes its measure, and narrows the network."""
    task, limit = bench.task, bench.task.settings.timeouts.provisioning
    try:
        if task.manifest.setup:
            narrow = ChangeSandbox(network=networks.for_agent(task, adapter_for(task.manifest.agent).provider))
            await bench.reach(lambda: task.sandboxes.changes.change(bench.sandbox, narrow))
        if task.journal.has_baseline:
            arguments = {"user": task.info.user, "home": task.journal.home, "largest": largest}
            await bench.script(
                "baseline", "workspace", bool, limit, **workspace_arguments(task, "baseline"), **arguments
            )
    except HutchError as error:
        raise await _failure(bench, error) from None


async def place_files(bench: Workbench, verify: Verify) -> None:
    """For when no process of the agent's is left."""
    task, user, paths = bench.task, str(bench.task.info.user), list(verify.files)
    try:
        arguments = workspace_arguments(task, "make_way") | {"user": user, "paths": paths}
        await bench.script(
            f"way-{secrets.token_hex(4)}", "workspace", bool, task.settings.timeouts.collect, **arguments
        )
        for number, (name, content) in enumerate(verify.files.items() if isinstance(verify.files, dict) else ()):
            path = posixpath.join(str(task.info.workspace), name)
            if isinstance(content, str):
                await bench.write(path, content.encode(errors="surrogateescape"))
            else:
                await bench.unpack(path, task.directory / f"verify-{number}")
            owner = ChangeOwner(action="chown", path=path, user=user, recursive=True)
            await bench.reach(partial(files.change, bench.sandbox, owner))
    except HutchError as error:
        raise Failure(
            "disk_full" if tells_of_a_full_disk(error) else "verify",
            f"Verify's files could not be put in place: {error}",
        ) from None


async def _failure(bench: Workbench, error: HutchError) -> Failure:
    full = await bench.disk_is_full() or tells_of_a_full_disk(error)
    return Failure("disk_full" if full else "provisioning", f"Its workspace could not be made ready: {error}")
