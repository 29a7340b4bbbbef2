"""A sandbox's life."""

import contextlib
import math
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import AwareDatetime, Field
from starlette.requests import Request
from starlette.responses import Response

from ...models.errors import ConflictError, HostError, InvalidError, NotRunningError
from ...models.fields import MAX_TAGS, YEAR
from ...models.requests import ChangeSandbox, CreateSandbox, Fork, TakeSnapshot
from ...sandboxes.ledger import from_now
from ...sandboxes.sandbox import Sandbox
from ..context import acted_on, caller, node, project, service
from ..replies import Json, done
from . import catalog
from .credentials import Credentials, held_by, traffic_token
from .network import Egress, rules_for
from .notes import Notes, find, is_live, notes_of, paused_until_resumed
from .paging import Paged
from .routing import Message, Routes, body_of, native, query_of
from .sudo import give_sudo
from .volume_visits import unvisited

# The SDKs turn their features on by this.
ENVD_VERSION = "0.6.4"
routes = Routes()
_Seconds = Annotated[int, Field(ge=1, le=YEAR)]
_ONE = "/sandboxes/{sandbox}"


class _Network(Egress):
    harmless = {"exposeLocalhostPorts": True, "maskRequestHost": "localhost:${PORT}"}
    allow_public_traffic: bool | None = None


class _NetworkChange(Egress):
    internet: bool | None = Field(None, alias="allow_internet_access")


class _Switch(Message):
    enabled: bool = False


class _VolumeMount(Message):
    name: str
    path: str


class _NewSandbox(Message):
    harmless = {"autoPauseMemory": True}
    template: str = Field(alias="templateID")
    timeout: _Seconds = 300
    cpu_count: float | None = None
    memory: int | None = Field(None, alias="memoryMB")
    auto_pause: bool = False
    auto_resume: _Switch | None = None
    secure: bool | None = None  # As on E2B, every sandbox is.
    internet: bool | None = Field(None, alias="allow_internet_access")
    network: _Network | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    volume_mounts: list[_VolumeMount] | None = None


class _Timeout(Message):
    harmless = {"memory": True}
    timeout: _Seconds = 300


class _Pause(Message):
    harmless = {"memory": True}
    require_healthy_guest: bool = False  # A pause always does.


class _Fork(Message):
    timeout: _Seconds = 300
    count: int = 1


class _Listing(Paged):
    metadata: str = ""
    state: str = "running,paused"
    started_after: AwareDatetime | None = None
    template: str | None = None


class _Period(Message):
    start: int = 0
    end: float = math.inf


@routes.on("POST", "/sandboxes", "/v2/sandboxes")
async def create(request: Request) -> Response:
    sandboxes, asked = service(request), await body_of(request, _NewSandbox)
    network, metadata = asked.network or _Network(), asked.metadata or {}
    template = catalog.find(sandboxes, project(request), asked.template)
    rules = rules_for(network, asked.internet, sandboxes.lifecycle.access.default)
    ruled = network.allow_out or network.deny_out or asked.internet is False
    wanted = native(
        CreateSandbox,
        image=None if template.snapshot else template.image,
        snapshot=template.snapshot,
        ttl=asked.timeout,
        on_expiry="pause" if asked.auto_pause else "destroy",
        cpus=asked.cpu_count,
        memory=None if asked.memory is None else asked.memory << 20,
        env=asked.env_vars or {},
        tags=_as_tags(metadata),
        network=rules if ruled or not template.keeps_network else None,
        volumes={each.path: each.name for each in asked.volume_mounts or []},
    )
    wakes = bool(asked.auto_resume and asked.auto_resume.enabled)
    notes = Notes(
        asked.template, metadata, template.user, template.workdir, asked.timeout, wakes, _given(network), asked.internet
    )
    async with unvisited(project(request), wanted.volumes.values()):
        if wanted.volumes:
            wanted = catalog.without_memory(sandboxes, project(request), wanted)
        sandbox, _ = await sandboxes.create(
            project(request), wanted, _key(request), notes.annotations | held_by(caller(request))
        )
    give_sudo(sandbox, sandboxes.background)
    return Json(await _handle(request, sandbox), 201)


@routes.on("GET", "/sandboxes", "/v2/sandboxes")
async def list_sandboxes(request: Request) -> Response:
    asked = query_of(request, _Listing)
    metadata = {unquote(key): unquote(value) for key, value in parse_qsl(asked.metadata, keep_blank_values=True)}

    def fits(sandbox: Sandbox) -> bool:
        info, notes = sandbox.info, notes_of(sandbox)
        recent = info.created_at >= (asked.started_after or info.created_at)
        alike = asked.template in (None, notes.template) and metadata.items() <= notes.metadata.items()
        return info.project == project(request) and info.state in asked.state.split(",") and recent and alike

    found = (each for each in service(request).directory if is_live(each) and fits(each))
    return asked.page((each.info.created_at, each.info.id, _describe(each)) for each in found)


@routes.on("GET", _ONE)
async def describe(request: Request) -> Response:
    notes = notes_of(sandbox := find(request))
    lifecycle = {"autoResume": notes.auto_resume, "onTimeout": sandbox.info.on_expiry.replace("destroy", "kill")}
    more = {"network": notes.network, "allowInternetAccess": notes.internet, "lifecycle": lifecycle}
    return Json(_describe(sandbox) | await _handle(request, sandbox) | more)


@routes.on("DELETE", _ONE)
async def kill(request: Request) -> Response:
    await service(request).mounts.destroy(find(request, failed_too=True), force=False)
    return done()


@routes.on("POST", f"{_ONE}/timeout")
async def set_timeout(request: Request) -> Response:
    asked, sandbox = await body_of(request, _Timeout), find(request)
    if paused_until_resumed(sandbox):
        raise NotRunningError(f"Sandbox {sandbox.label} is paused. Connect to it first.")
    await service(request).lifecycle.extend(sandbox, asked.timeout)
    return done()


@routes.on("POST", f"{_ONE}/pause")
async def pause(request: Request) -> Response:
    await body_of(request, _Pause)
    sandboxes, sandbox = service(request), find(request)
    if paused_until_resumed(sandbox):
        raise sandbox.not_running()
    try:
        await sandboxes.pauses.pause(sandbox, "request", indefinitely=True)
    except ConflictError as error:  # The SDKs would take it for one that is paused already.
        raise error if isinstance(error, NotRunningError) else HostError(str(error)) from None
    return done()


@routes.on("POST", f"{_ONE}/connect", f"/v2{_ONE}/connect")
async def connect(request: Request) -> Response:
    """It never shortens the life of one that is running."""
    asked, sandbox = await body_of(request, _Timeout), find(request)
    info, paused = sandbox.info, sandbox.info.state == "paused"
    longer = not info.expires_at or info.expires_at < (from_now(asked.timeout) or info.expires_at)
    await service(request).pauses.resume(sandbox, asked.timeout if longer else None)
    return Json(await _handle(request, sandbox), 201 if paused else 200)


@routes.on("POST", f"{_ONE}/fork")
async def fork(request: Request) -> Response:
    asked, sandboxes, source = await body_of(request, _Fork), service(request), find(request)
    wanted, notes = native(Fork, count=asked.count, ttl=asked.timeout), replace(notes_of(source), timeout=asked.timeout)
    made = await sandboxes.forks.fork(source, wanted, _key(request), notes.annotations | held_by(caller(request)))
    forks = [await sandboxes.directory.find(info.project, info.id) for info in made]
    return Json([{"sandbox": await _handle(request, each)} for each in forks], 201)


@routes.on("PUT", f"{_ONE}/network")
async def set_network(request: Request) -> Response:
    asked, sandboxes, sandbox = await body_of(request, _NetworkChange), service(request), find(request)
    rules, notes = rules_for(asked, asked.internet, sandboxes.lifecycle.access.default), notes_of(sandbox)
    network = notes.network | {"allowOut": asked.allow_out, "denyOut": asked.deny_out}
    notes = replace(notes, network=network, internet=asked.internet)
    await sandboxes.changes.change(sandbox, ChangeSandbox(network=rules), notes.annotations)
    return done()


@routes.on("GET", f"{_ONE}/metrics")
async def metrics(request: Request) -> Response:
    period, info = query_of(request, _Period), (sandbox := find(request)).info
    totals = {"cpuCount": math.ceil(info.cpus), "memTotal": info.memory, "diskTotal": info.disk, "memCache": 0}
    return Json(
        [
            {"timestamp": each.taken_at, "timestampUnix": second, "cpuUsedPct": round(100 * each.cpus / info.cpus, 2)}
            | {"memUsed": each.memory, "diskUsed": each.disk, **totals}
            for each in await service(request).usage.of(sandbox)
            if period.start <= (second := int(each.taken_at.timestamp())) <= period.end
        ]
    )


async def _handle(request: Request, sandbox: Sandbox) -> dict[str, object]:
    """What an SDK needs to call it."""
    acted_on(request, sandbox.info.id)
    traffic = traffic_token(service(request).keyring, sandbox.info.id, caller(request).id)
    service(request).usage.follow(sandbox)
    return _identity(sandbox) | {
        "domain": urlsplit(node(request).previews).netloc.removeprefix("*."),
        "envdAccessToken": await Credentials(node(request)).for_sandbox(sandbox, caller(request)),
        "trafficAccessToken": None if caller(request).role == "read-only" else traffic,
    }


def _identity(sandbox: Sandbox) -> dict[str, object]:
    info, template = sandbox.info, notes_of(sandbox).template
    size = {"cpuCount": math.ceil(info.cpus), "memoryMB": info.memory >> 20}
    names = {"sandboxID": info.id, "clientID": info.node, "templateID": template, "alias": template}
    return {**names, "envdVersion": ENVD_VERSION, **size}


def _describe(sandbox: Sandbox) -> dict[str, object]:
    info = sandbox.info
    return _identity(sandbox) | {
        "state": info.state,
        "startedAt": info.created_at,
        "endAt": info.expires_at or datetime.now(UTC),
        "diskSizeMB": info.disk >> 20,
        "metadata": notes_of(sandbox).metadata,
        "volumeMounts": [{"name": name, "path": path} for path, name in info.volumes.items()],
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def _as_tags(metadata: dict[str, str]) -> dict[str, str]:
    """Those entries that can be tags, so that `hutch ls` shows them."""
    tags: dict[str, str] = {}
    for key in list(metadata)[:MAX_TAGS]:
        with contextlib.suppress(InvalidError):
            tags |= native(TakeSnapshot, tags={key: metadata[key]}).tags
    return tags


def _given(network: _Network) -> dict[str, object]:
    return {name: value for name, value in network.model_dump(by_alias=True).items() if value not in (None, [], {})}


def _key(request: Request) -> str | None:
    return request.headers.get("idempotency-key") or None
