"""Snapshots, and the templates that there are."""

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ...models.errors import NotFoundError
from ...models.requests import TakeSnapshot
from ...sandboxes import interpreters
from ...sandboxes.snapshots.snapshot import Snapshot
from ..context import project, service
from ..replies import Json, done
from . import catalog
from .errors import Unsupported
from .notes import find
from .paging import Paged
from .routing import Message, Routes, body_of, native, query_of

routes = Routes()


class _NewSnapshot(Message):
    name: str | None = None
    memory: bool = True


class _Listing(Paged):
    sandbox: str | None = Field(None, alias="sandboxID")
    name: str | None = None


@routes.on("POST", "/sandboxes/{sandbox}/snapshots")
async def take_snapshot(request: Request) -> Response:
    asked, tags = await body_of(request, _NewSnapshot), {}
    if asked.name:
        name, tag = catalog.split(asked.name)
        tags = catalog.labels(name, [tag or catalog.DEFAULT_TAG])
    wanted, key = native(TakeSnapshot, tags=tags, files_only=not asked.memory), request.headers.get("idempotency-key")
    return Json(_describe(await catalog.save(service(request), find(request), wanted, key)), 201)


@routes.on("GET", "/snapshots")
async def list_snapshots(request: Request) -> Response:
    asked = query_of(request, _Listing)

    def fits(snapshot: Snapshot) -> bool:
        named = not asked.name or asked.name.lower() in (catalog.name_of(snapshot), *_names(snapshot))
        return named and asked.sandbox in (None, snapshot.info.sandbox) and snapshot.info.name != interpreters.SNAPSHOT

    found = filter(fits, service(request).snapshots.requested(project(request)))
    return asked.page((each.info.created_at, each.info.id, _describe(each)) for each in found)


@routes.on("GET", "/templates/aliases/{template:path}")
async def find_template(request: Request) -> Response:
    if not catalog.versions(service(request), project(request), name := request.path_params["template"]):
        catalog.find(service(request), project(request), name)
    return Json({"templateID": name, "public": False})


@routes.on("DELETE", "/templates/{template}")
async def delete_template(request: Request) -> Response:
    """A name without a tag stands for all its versions."""
    sandboxes, reference = service(request), request.path_params["template"]
    if reference == "tags":  # That is another route of E2B's.
        raise Unsupported("changing a template's tags; build it again with them")
    one = catalog.snapshot_of(sandboxes, project(request), reference)
    if not (found := catalog.versions(sandboxes, project(request), reference.lower()) or ([one] if one else [])):
        raise NotFoundError(f"There is no template or snapshot {reference!r:.80}.")
    await catalog.delete(sandboxes, project(request), found)
    return done()


def _names(snapshot: Snapshot) -> list[str]:
    return [f"{catalog.name_of(snapshot)}:{tag}" for tag in catalog.tags_of(snapshot)]


def _describe(snapshot: Snapshot) -> dict[str, object]:
    names = _names(snapshot)
    return {"snapshotID": names[0] if names else f"{snapshot.info.id}:{catalog.DEFAULT_TAG}", "names": names}
