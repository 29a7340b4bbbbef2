"""Projects, tokens and the audit log. An admin of the default project reaches those of all projects."""

import contextlib
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from ...models.errors import HutchError
from ...models.team import AuditEntry, ProjectInfo, TokenInfo
from ...models.team_requests import CreateToken, ProjectName, SetProject
from ...store import audit
from ..context import ADMIN, OPERATOR, Cursor, PageSize, acted_on, caller, node, service
from ..replies import Json, done

router = APIRouter(tags=["team"])


@dataclass
class ProjectList:
    projects: list[ProjectInfo]


@dataclass
class TokenList:
    tokens: list[TokenInfo]


@dataclass
class AuditPage:
    entries: list[AuditEntry]
    next_cursor: int | None


@router.get("/projects", response_model=ProjectList)
async def list_projects(request: Request) -> Response:
    projects, own = service(request).projects, _reach(request, None)
    return Json(ProjectList([projects.describe(name) for name in ([own] if own else projects.names())]))


@router.put("/projects/{project}", response_model=ProjectInfo, dependencies=[OPERATOR])
async def set_project(request: Request, project: ProjectName, change: SetProject | None = None) -> Response:
    """Makes it, or changes it."""
    request.scope["concerns"] = project
    await service(request).set_project(project, change or SetProject())
    return Json(service(request).projects.describe(project))


@router.get("/tokens", response_model=TokenList, dependencies=[ADMIN])
async def list_tokens(request: Request, project: ProjectName | None = None) -> Response:
    return Json(TokenList(node(request).operations.tokens.describe(_reach(request, project))))


@router.post("/tokens", status_code=201, response_model=TokenInfo, dependencies=[ADMIN])
async def create_token(request: Request, wanted: CreateToken) -> Response:
    """This reply alone has the token."""
    request.scope["concerns"] = owner = _reach(request, wanted.project) or caller(request).project
    acted_on(request, f"{owner}/{wanted.name}")
    return Json(await service(request).background.finish(node(request).operations.tokens.create(owner, wanted)), 201)


@router.delete("/tokens/{token}", status_code=204, dependencies=[ADMIN])
async def revoke_token(request: Request, token: str, project: ProjectName | None = None) -> Response:
    """Its requests that are under way have been cut off when this returns."""
    request.scope["concerns"] = owner = _reach(request, project) or caller(request).project
    acted_on(request, f"{owner}/{token:.80}")
    request.scope["revoking"] = True
    await service(request).background.finish(node(request).operations.tokens.revoke(owner, token))
    return done()


@router.get("/audit", response_model=AuditPage, dependencies=[ADMIN])
async def read_audit_log(
    request: Request,
    project: ProjectName | None = None,
    token: str | None = None,
    cursor: Cursor = None,
    limit: PageSize = 100,
) -> Response:
    """Newest first."""
    with contextlib.suppress(HutchError):  # The disk is full. The latest entries come when it has room.
        await node(request).operations.backlog.deliver()
    entries = await service(request).database.run(audit.page, _reach(request, project), token, cursor, limit)
    return Json(AuditPage(entries, entries[-1].id if len(entries) == limit else None))


def _reach(request: Request, named: str | None) -> str | None:
    """The project that it is about. None, for all, if an operator names none."""
    asking = caller(request)
    if named in (None, asking.project):
        return named if asking.is_operator else asking.project
    asking.require("admin", of_the_host=True)
    return service(request).projects.find(str(named)).name
