"""What a template's name stands for: a snapshot with tags that say so, any other snapshot, or an image."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...images import base
from ...images.catalog import Settings
from ...models import code
from ...models.errors import InvalidError, NotFoundError
from ...models.references import image_name
from ...models.requests import CreateSandbox, TakeSnapshot
from ...sandboxes.sandbox import Sandbox
from ...sandboxes.service import Sandboxes
from ...sandboxes.snapshots.snapshot import Snapshot
from .errors import Unsupported

USER, HOME = base.USER, f"/home/{base.USER}"
DEFAULT_TAG = "default"
# Starts the names of the images that builds make.
BUILT = "e2b/"
# Tags of snapshots: the template's name, each of its own tags, and whether a build left it `still` or `running`.
_NAME, _TAG, _BUILD = "e2b/template", "e2b/tag/", "e2b/build"
_INTERPRETER = "code-interpreter-v1"


@dataclass(frozen=True)
class Template:
    """Its commands run as `user`, in `workdir` or else in their user's home.

    A snapshot that no build made `keeps_network`, unless a create has rules of its own.
    """

    image: str
    snapshot: str | None
    user: str
    workdir: str | None
    keeps_network: bool = False


def split(reference: str) -> tuple[str, str]:
    """A name, and its tag if it has one."""
    if not (
        parts := re.fullmatch(r"([a-z0-9]+(?:[_.-][a-z0-9]+)*)(?::([\w.-]{1,50}))?", reference.lower()[:120], re.ASCII)
    ):
        raise InvalidError(f"{reference!r:.80} is not a template's NAME or NAME:TAG, of letters, digits, '-' and '_'")
    return parts[1], parts[2] or ""


def find(sandboxes: Sandboxes, project: str, reference: str) -> Template:
    if snapshot := snapshot_of(sandboxes, project, reference):
        template = _template(snapshot.info.image, snapshot.info.id, snapshot.contents.recipe.settings)
        return replace(template, keeps_network=not was_built(snapshot))
    name = reference.removesuffix(f":{DEFAULT_TAG}")
    if name in (_INTERPRETER, code.IMAGE):
        return Template(code.IMAGE, None, USER, None)
    with contextlib.suppress(InvalidError):
        if image := sandboxes.images.get(project, image_name(name)):
            return _template(image.info.name, None, image.settings)
    raise NotFoundError(f"The template {reference!r:.80} was not found: no build, snapshot or image has that name.")


def snapshot_of(sandboxes: Sandboxes, project: str, reference: str) -> Snapshot | None:
    name, _, tag = reference.lower().partition(":")
    tagged = [each for each in versions(sandboxes, project, name) if (tag or DEFAULT_TAG) in tags_of(each)]
    if tagged:
        return tagged[-1]
    with contextlib.suppress(NotFoundError):
        return sandboxes.snapshots.find(project, reference.removesuffix(f":{DEFAULT_TAG}"), prefix=False)
    return None


def versions(sandboxes: Sandboxes, project: str, name: str) -> list[Snapshot]:
    """Oldest first."""
    return [each for each in sandboxes.snapshots.requested(project) if name_of(each) == name]


def name_of(snapshot: Snapshot) -> str | None:
    return snapshot.info.tags.get(_NAME)


def tags_of(snapshot: Snapshot) -> list[str]:
    return [key.removeprefix(_TAG) for key in snapshot.info.tags if key.startswith(_TAG)]


def labels(name: str, tags: Iterable[str]) -> dict[str, str]:
    return {_NAME: name} | {_TAG + tag: "" for tag in tags}


def built(running: bool) -> dict[str, str]:
    return {_BUILD: "running" if running else "still"}


def was_built(snapshot: Snapshot) -> bool:
    return _BUILD in snapshot.info.tags


async def save(sandboxes: Sandboxes, sandbox: Sandbox, request: TakeSnapshot, key: str | None) -> Snapshot:
    """Takes the snapshot, and deletes the versions of its template that no tag leads to any more."""
    info, _ = await sandboxes.taking.take(sandbox, request, key)
    taken: set[str] = set()
    hidden = []
    for version in reversed(versions(sandboxes, info.project, info.tags[_NAME]) if _NAME in info.tags else []):
        hidden += [version] * taken.issuperset(tags_of(version))
        taken.update(tags_of(version))
    snapshot = sandboxes.snapshots[info.id]
    await delete(sandboxes, info.project, hidden)
    return snapshot


async def delete(sandboxes: Sandboxes, project: str, snapshots: list[Snapshot]) -> None:
    """With the images that were built for them."""
    images = {each.info.image for each in snapshots if each.info.image.startswith(BUILT)}
    await sandboxes.snapshots.delete(snapshots)
    for image in images - {each.info.image for each in sandboxes.snapshots.requested(project)}:
        with contextlib.suppress(NotFoundError):
            await sandboxes.images.remove(project, image)


def without_memory(sandboxes: Sandboxes, project: str, request: CreateSandbox) -> CreateSandbox:
    """For a create with volumes, which saved memory cannot take on."""
    if not request.snapshot or (info := sandboxes.snapshots.find(project, request.snapshot).info).files_only:
        return request
    if info.tags.get(_BUILD) == "still":
        limits = {"cpus": request.cpus or info.cpus, "memory": request.memory or info.memory}
        return request.model_copy(update={"snapshot": None, "image": info.image, **limits})
    if sandboxes.snapshots[info.id].contents.recipe.volumes:
        return request
    raise Unsupported("volumes on a template with a start command, or on a snapshot of memory that had none")


def _template(image: str, snapshot: str | None, settings: Settings) -> Template:
    if image in (base.NAME, code.IMAGE):
        return Template(image, snapshot, USER, None)
    return Template(image, snapshot, settings.user, None if settings.workdir == HOME else settings.workdir)
