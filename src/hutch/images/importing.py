"""Images from registries and from archives."""

import asyncio
import base64
import contextlib
import ipaddress
import json
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from ..host import packages
from ..models.errors import BuildError, HostError, InvalidError
from ..models.records import ImageInfo
from ..models.references import image_name, split_registry
from ..models.requests import Credentials, ImportImage, PullImage
from .assembler import Report
from .assembly.layout import check_platform
from .catalog import Config, Images, rootfs_name
from .uploads import Uploads

_SKOPEO = {"skopeo": "skopeo", "/etc/ssl/certs/ca-certificates.crt": "ca-certificates"}
_RETRIES = "--retry-times=3"


class Importer:
    """`admit` raises unless a project may have an image now, from that host if one is named."""

    def __init__(
        self,
        images: Images,
        uploads: Uploads,
        proxy: str | None,
        no_proxy: list[str],
        certificates: str,
        admit: Callable[[str, str | None], Awaitable[None]],
    ) -> None:
        self._proxy_env = {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy, "NO_PROXY": ",".join(no_proxy)} if proxy else {}
        self._certificates, self._admit = certificates, admit
        self._images, self._uploads, self._parts = images, uploads, images.parts

    async def pull(self, project: str, request: PullImage, report: Report) -> ImageInfo:
        """Its layers are downloaded only if they make a file system that is not here yet."""
        name, source = request.name or request.reference, f"pulled from {request.reference}"
        self._images.check_name(name)
        if packages.missing(_SKOPEO):
            await report("Installing skopeo\n")
            await asyncio.to_thread(packages.require, _SKOPEO)
        registry, path = split_registry(request.reference)
        await self._admit(
            project, None if registry in self._images.settings.insecure_registries else _host_of(registry)
        )
        remote = f"docker://{registry}/{path}"
        verify = f"tls-verify={str(not self._is_insecure(registry)).lower()}"
        async with self._parts.workspace() as scratch:
            await report(f"Pulling {request.reference}\n")
            lines: list[str] = []

            async def keep(line: str) -> None:
                if len(lines) < 100_000 and not line.startswith("time="):
                    lines.append(line)

            inspect = ["inspect", "--config", _RETRIES, f"--{verify}", "--authfile=/dev/stdin", remote]
            await self._skopeo(request, inspect, scratch, keep)
            rootfs, config = self._understand(project, json.loads("".join(lines)))
            with self._parts.holding(rootfs):
                if self._parts[rootfs].exists():
                    return await self._images.put(project, name, rootfs, config, source)
            copy = ["copy", _RETRIES, f"--src-{verify}", "--authfile=/dev/stdin", "--remove-signatures"]
            await self._skopeo(request, [*copy, remote, "oci:layout:pulled"], scratch, report)
            return await self._convert(project, name, scratch / "layout", source, report)

    async def load(self, project: str, request: ImportImage, report: Report) -> ImageInfo:
        await self._admit(project, None)
        async with self._parts.workspace() as scratch:
            archive = self._uploads.take(project, request.archive, scratch / "archive")
            self._images.check_name(request.name or "")
            return await self._convert(project, request.name, archive, "imported", report)

    async def _convert(self, project: str, name: str | None, layout: Path, source: str, report: Report) -> ImageInfo:
        draft = layout.with_name("rootfs")
        made = await self._images.assembler.do("convert", layout.parent, report, layout=layout, image=draft)
        if not (name := name or ((isinstance(made["name"], str) and image_name(made["name"])) or None)):
            raise InvalidError("The archive does not name its image, so give it a name (--name).")
        rootfs, config = self._understand(project, made["config"])
        with self._parts.holding(rootfs):
            await asyncio.to_thread(self._parts.add, rootfs, draft)
            return await self._images.put(project, name, rootfs, config, source)

    def _understand(self, project: str, described: Any) -> tuple[str, Config]:
        try:
            check_platform(described)
            own = described.get("config") or {}
            env = {name: value for name, _, value in (each.partition("=") for each in own.get("Env") or [])}
            config = Config.checked(
                env=env, workdir=own.get("WorkingDir"), user=own.get("User"), shell=own.get("Shell")
            )
            layers = repr(described["rootfs"]["diff_ids"])
        except (AttributeError, KeyError, TypeError) as error:
            raise BuildError(f"The image's configuration is malformed: {error!r:.200}") from None
        return rootfs_name(project, layers, config.settings.workdir, self._images.interpreter), config

    def _is_insecure(self, registry: str) -> bool:
        """As in Docker, a registry on loopback needs no TLS."""
        host = _host_of(registry)
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return True
        return host == "localhost" or registry in self._images.settings.insecure_registries

    async def _skopeo(self, request: PullImage, arguments: list[str], scratch: Path, take_line: Report) -> None:
        """Its credentials come on standard input, so it uses none of the host's and shows none in its arguments."""
        command = ["skopeo", "--insecure-policy", f"--tmpdir={scratch}", *arguments]

        async def take(line: str) -> None:
            if "level=fatal" not in line:
                await take_line(line)

        (trusted := scratch / "trusted").mkdir(exist_ok=True)
        (trusted / "owner.pem").write_text(self._certificates)
        env = self._proxy_env | {"SSL_CERT_DIR": f"/etc/ssl/certs:{trusted}"}
        try:
            await self._images.assembler.run(command, scratch, _auth_file(request.credentials), take, env)
        except HostError as error:
            why = re.sub(r'(?s).*level=fatal msg="(.*)"', r"\1", str(error)).replace('\\"', '"').replace("\\n", " ")
            why = re.sub(r'^(Error parsing image name "[^"]*"|initializing source \S+): ', "", why)
            raise BuildError(f"Cannot pull {request.reference}: {why.strip():.1000}") from None


def _host_of(registry: str) -> str:
    return re.sub(r":\d+$", "", registry).strip("[]")


def _auth_file(credentials: Mapping[str, Credentials]) -> str:
    pairs = {host: os.fsencode(f"{login.username}:{login.password}") for host, login in credentials.items()}
    return json.dumps({"auths": {host: {"auth": base64.b64encode(pair).decode()} for host, pair in pairs.items()}})
