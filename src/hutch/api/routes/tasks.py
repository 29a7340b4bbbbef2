"""Tasks."""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from starlette.types import Message, Receive, Scope, Send

from ...guest.framing import BEAT_SECONDS
from ...models.errors import InvalidError, NotFoundError
from ...models.fields import MAX_OFFSET
from ...models.manifest import CancelTask, RetryTask
from ...models.records import to_json
from ...models.tasks import READABLE, Artifact, LogEntry, LogStream, TaskInfo, TaskState
from ...tasks import reading, results, webhook
from ...tasks.service import Tasks
from ...tasks.task import Task
from ...telemetry.logs import log
from ...telemetry.metrics import FOLLOWER_LAG, FOLLOWERS_DROPPED
from ..context import (
    USER,
    Cursor,
    IdempotencyKey,
    Offset,
    PageSize,
    TagFilter,
    acted_on,
    file_name,
    node,
    project,
    tags_of,
)
from ..replies import EventStream, Json, Stream, done

router = APIRouter(tags=["tasks"])
Attempt = Annotated[int | None, Query(ge=1, description="Default: the one whose result is the task's")]
_SCHEMA = {"schema": {"$ref": "/api/v1/task-schema"}}
_MANIFEST_IN: dict[str, Any] = {"requestBody": {"content": {"application/yaml": _SCHEMA, "application/json": _SCHEMA}}}


@dataclass
class TaskPage:
    tasks: list[TaskInfo]
    next_cursor: int | None


@dataclass
class Artifacts:
    artifacts: list[Artifact]


@dataclass
class SigningSecret:
    secret: str


class Events(EventStream):
    """A reader that takes nothing for `patience` is cut off, and can come back with its cursor."""

    def __init__(self, pieces: AsyncGenerator[bytes], patience: float, dropped: Callable[[], object]) -> None:
        super().__init__(pieces)
        self._patience, self._dropped = patience, dropped

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            with FOLLOWER_LAG.time():
                async with asyncio.timeout(self._patience):
                    await send(message)

        try:
            await super().__call__(scope, receive, send_in_time)
        except TimeoutError:
            self._dropped()
            scope["abort"]()
            await receive()


def _tasks(request: Request) -> Tasks:
    return node(request).tasks


async def _find(request: Request, task: str) -> Task:
    found = await _tasks(request).registry.find(project(request), task)
    acted_on(request, found.info.id)
    return found


@router.post("/tasks", status_code=201, response_model=TaskInfo, openapi_extra=_MANIFEST_IN)
async def submit_task(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    """The answer is 200 if it is a task that was already there."""
    task, new = await _tasks(request).submissions.submit(project(request), await request.body(), idempotency_key)
    acted_on(request, task.info.id)
    return Json(task.info, 201 if new else 200)


@router.get("/tasks", response_model=TaskPage)
async def list_tasks(
    request: Request,
    label: TagFilter,
    state: Annotated[list[TaskState], Query(max_length=10, default_factory=list)],
    search: Annotated[str | None, Query(max_length=255, description="Part of an id or a name")] = None,
    cursor: Cursor = None,
    limit: PageSize = 100,
) -> Response:
    """Newest first."""
    page = await _tasks(request).registry.page(project(request), state, tags_of(label), search, cursor, limit)
    return Json(TaskPage(*page))


@router.get("/tasks/{task}", response_model=TaskInfo)
async def get_task(request: Request, task: str, wait: Annotated[float, Query(ge=0, le=300)] = 0) -> Response:
    """It waits up to `wait` seconds for the task to end."""
    found = await _find(request, task)
    await found.news.until(lambda: found.info.ended, wait)
    return Json(found.info)


@router.delete("/tasks/{task}", status_code=204)
async def remove_task(request: Request, task: str) -> Response:
    await _tasks(request).remove(await _find(request, task))
    return done()


@router.post("/tasks/{task}/cancel", response_model=TaskInfo)
async def cancel_task(request: Request, task: str, options: CancelTask | None = None) -> Response:
    await _tasks(request).cancel(found := await _find(request, task), options.reason if options else None)
    return Json(found.info)


@router.post("/tasks/{task}/retry", status_code=201, response_model=TaskInfo)
async def retry_task(request: Request, task: str, options: RetryTask | None = None) -> Response:
    again, new = await _tasks(request).submissions.retry(await _find(request, task), options or RetryTask())
    acted_on(request, again.info.id)
    return Json(again.info, 201 if new else 200)


@router.post("/tasks/{task}/collect", response_model=TaskInfo)
async def collect_task(request: Request, task: str) -> Response:
    await _tasks(request).collect(found := await _find(request, task))
    return Json(found.info)


@router.get("/tasks/{task}/logs", status_code=200, response_class=Events)
async def read_task_log(
    request: Request,
    task: str,
    stream: Annotated[list[LogStream], Query(default_factory=lambda: list(READABLE))],
    cursor: Offset = 0,
    tail: Annotated[
        int | None, Query(ge=0, le=MAX_OFFSET, description="Start about so many bytes from its end")
    ] = None,
    follow: bool = False,
    attempt: Annotated[int | None, Query(ge=1)] = None,
    last_event_id: Annotated[int | None, Header(ge=0, le=MAX_OFFSET)] = None,
) -> Response:
    """Each event's id is its cursor. The last is called `end`, and has the task."""
    tasks, found = _tasks(request), await _find(request, task)
    if attempt and attempt > max(len(found.info.attempts), 1) and attempt > found.manifest.attempts:
        raise NotFoundError(f"Task {found.info.id} has no attempt {attempt}.")
    cursor = last_event_id or cursor or (0 if tail is None else await found.log.cursor_near_end(tail))

    async def events() -> AsyncGenerator[bytes]:
        async with aclosing(results.log_of(found, cursor, follow, BEAT_SECONDS)) as batches:
            async for entries in batches:
                wanted = (e for e in entries if e.stream in stream and (not attempt or e.attempt in (attempt, None)))
                yield b"".join(map(_event, wanted)) or b":\n\n"
        yield b"event: end\ndata: %b\n\n" % to_json(found.info)

    def dropped() -> None:
        tasks.followers_dropped += 1
        FOLLOWERS_DROPPED.inc()
        log.warning("a slow reader of a task's log was cut off", task=found.info.id)

    reply = Events(events(), found.settings.timeouts.slow_follower, dropped)
    reply.headers["Hutch-Cursor"] = str(cursor)
    return reply


@router.get("/tasks/{task}/artifacts", response_model=Artifacts)
async def list_artifacts(request: Request, task: str, attempt: Attempt = None) -> Response:
    return Json(Artifacts(await results.artifacts_of(await _find(request, task), attempt)))


@router.get("/tasks/{task}/artifacts/content", response_class=Stream)
async def read_artifact(
    request: Request, task: str, path: str, attempt: Attempt = None, offset: Offset = 0
) -> Response:
    """`Hutch-Artifact` describes all of it, in JSON."""
    pack, entry = await results.find_artifact(await _find(request, task), attempt, file_name(request))
    if offset > entry.size:
        raise InvalidError(f"offset: the artifact has only {entry.size} bytes")
    headers = {"Content-Length": str(entry.size - offset), "Hutch-Artifact": to_json(entry.describe()).decode()}
    return Stream(pack.read(entry, offset), headers=headers)


@router.post("/task-check", openapi_extra=_MANIFEST_IN)
async def check_task(request: Request) -> Response:
    """Gives the manifest back as JSON, if it is sound. Nothing is submitted."""
    return Json((await _tasks(request).submissions.check(project(request), await request.body())).as_given())


@router.get("/task-schema")
async def get_task_schema() -> Response:
    """The JSON Schema of a manifest."""
    return Json(reading.json_schema())


@router.get("/webhook-secret", response_model=SigningSecret, dependencies=[USER])
async def get_webhook_secret(request: Request) -> Response:
    return Json(SigningSecret(webhook.signing_secret(_tasks(request).facilities.keyring, project(request))))


def _event(entry: LogEntry) -> bytes:
    fields: dict[str, object] = {"occurred_at": entry.occurred_at.isoformat(), "stream": entry.stream}
    fields |= {"attempt": entry.attempt, "label": entry.label}
    try:
        fields["text"] = entry.data.decode()
    except UnicodeDecodeError:
        fields["base64"] = base64.b64encode(entry.data).decode()
    return b"id: %d\ndata: %b\n\n" % (entry.cursor, json.dumps(fields).encode())
