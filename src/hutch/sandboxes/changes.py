"""Changing what a sandbox may reach, in any state but destroyed."""

import contextlib
from collections.abc import Callable, Mapping
from types import NoneType

from ..models.errors import NotRunningError
from ..models.requests import ChangeSandbox
from ..models.rules import describe_network
from .access import Access
from .background import Background
from .ledger import Changes, Ledger
from .sandbox import Sandbox


class AccessChanges:
    def __init__(self, access: Access, ledger: Ledger, background: Background) -> None:
        self._access, self._ledger, self._background = access, ledger, background

    async def change(self, sandbox: Sandbox, request: ChangeSandbox, annotations: Mapping[str, object] = {}) -> None:
        """When this returns, connections that the new rules forbid have been cut."""
        await self._background.finish(self._change(sandbox, request, annotations))

    async def annotate(self, sandbox: Sandbox, name: str, value: Callable[[], object]) -> None:
        """`value` is called when no other change can come between."""

        async def write() -> None:
            async with sandbox.changing:
                await self._ledger.record(sandbox, {"annotations": sandbox.record.annotations | {name: value()}}, None)

        await self._background.finish(write())

    async def _change(self, sandbox: Sandbox, request: ChangeSandbox, annotations: Mapping[str, object]) -> None:
        info, changes, said = sandbox.info, Changes(), []
        async with sandbox.changing:
            if info.state in ("starting", "destroyed"):
                raise sandbox.not_running()
            if request.network:
                changes["network"] = request.network.applied_to(info.network)
                said.append(f"network: {describe_network(changes['network'])}")
            if request.secrets is not None:
                self._access.check_secrets(info.project, [s for s in request.secrets if s not in info.secrets], {})
                changes["secrets"] = request.secrets
                said.append(f"secrets: {', '.join(request.secrets) or 'none'}")
            if not changes:
                return
            if annotations:
                changes["annotations"] = {**sandbox.record.annotations, **annotations}
            await self._ledger.record(sandbox, changes, ("changed", "; ".join(said)[:1000]))
            if machine := sandbox.machine:
                self._access.grant(machine, sandbox.record)
        await self._access.confirm()
        if machine and "secrets" in changes:
            with contextlib.suppress(NotRunningError):  # It is told when it is resumed.
                await sandbox.channel.call("access", self._access.for_agent(info), NoneType)
