"""One build of a Dockerfile."""

import asyncio
import contextlib
import os
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..guest.spawn import PATH
from ..host.cache import content_key
from ..host.checksums import checksum
from ..models.errors import BuildError, InvalidError
from ..models.records import ImageInfo
from ..models.references import image_name
from ..models.requests import BuildImage, PullImage
from .assembler import Report
from .base import ARCHITECTURE
from .catalog import STEP, Config, Images, Settings, rootfs_name
from .dockerfile.parser import WITHOUT_EFFECT, Instruction, parse
from .dockerfile.words import Words
from .importing import Importer
from .stage import Stage

_PLATFORM = f"linux/{ARCHITECTURE}"
_PREDEFINED = {
    side + name: value
    for side in ("BUILD", "TARGET")
    for name, value in {"PLATFORM": _PLATFORM, "OS": "linux", "ARCH": ARCHITECTURE, "VARIANT": ""}.items()
}


@dataclass
class Step:
    """A RUN. With a `script`, that is the program, and `command` is empty. What it changes goes into `delta`."""

    rootfs: Path
    settings: Settings
    command: list[str]
    script: str | None
    delta: Path
    offline: bool


class Build:
    """Stages that the target does not need are not built."""

    def __init__(
        self,
        images: Images,
        importer: Importer,
        run_step: Callable[[Step], Awaitable[None]],
        project: str,
        request: BuildImage,
        workspace: Path,
        report: Report,
    ) -> None:
        self._images, self._parts, self._importer, self._run_step = images, images.parts, importer, run_step
        self._project, self._request, self._workspace, self._report = project, request, workspace, report
        self._file = parse(request.dockerfile)
        self._words = Words(self._file.escape)
        self._undeclared = set(request.args)
        self._globals = dict(_PREDEFINED)
        self._stages: dict[int | str, Stage] = {}
        self._held = contextlib.ExitStack()
        self._context = self._new_stage(None, "", Config())
        self._names = [_stage_name(stage[0]) for stage in self._file.stages]

    async def run(self, context: list[Path]) -> ImageInfo:
        for archive in context:
            self._context.add({"action": "archive", "path": archive})
        for instruction in self._file.preamble:
            with _at(instruction):
                self._declare(instruction, self._globals, self._words.with_variables(self._globals))
        target = self._request.target
        if target and target.lower() not in self._names:
            raise BuildError(f"The Dockerfile has no stage {target!r}.")
        with self._held:
            stage = await self._stage(self._names.index(target.lower()) if target else len(self._names) - 1)
            if self._undeclared:
                await self._report(
                    f"No ARG declares these, so they have no effect: {', '.join(sorted(self._undeclared))}\n"
                )
            # The key of a stage that has changed no file is still the name of its parent's part.
            rootfs = stage.key if stage.key.startswith("rootfs") else rootfs_name(stage.key, self._images.interpreter)
            self._held.enter_context(self._parts.holding(rootfs))
            if not self._parts[rootfs].exists():
                await self._report("Writing the image\n")
                await asyncio.to_thread(self._parts.add, rootfs, await stage.assemble(stage.config.settings.workdir))
            return await self._images.put(self._project, self._request.name, rootfs, stage.config, "built")

    async def _stage(self, index: int) -> Stage:
        if index in self._stages:
            return self._stages[index]
        instructions, stage = self._file.stages[index], None
        label = f"{self._names[index] or index} " if len(self._names) > 1 else ""
        for number, instruction in enumerate(instructions, 1):
            if not stage:  # Its parent's steps come first, in the report too.
                with _at(instruction):
                    stage = await self._from(index, instruction)
            await self._report(f"[{label}{number}/{len(instructions)}] {instruction!s:.200}\n")
            await asyncio.sleep(0)  # Most steps never wait, and other requests must not wait for them all.
            if number > 1 and instruction.keyword not in WITHOUT_EFFECT:
                words = self._words.with_variables({"PATH": PATH} | stage.args | stage.config.env)
                with _at(instruction):
                    await getattr(self, f"_do_{instruction.keyword.lower()}")(index, stage, instruction, words)
        assert stage
        self._stages[index] = stage
        return stage

    async def _from(self, index: int, instruction: Instruction) -> Stage:
        words = self._words.with_variables(self._globals)
        if any(words.expand(value) != _PLATFORM for _, value in instruction.flags):
            raise BuildError(f"this host builds only for {_PLATFORM}.")
        if (reference := words.expand(words.split(instruction.text)[0])) == "scratch":
            return self._new_stage(None, "", Config())
        parent = await self._source(index, reference)
        stage = self._new_stage(parent, parent.key, parent.config)
        stage.args = dict(parent.args)
        return stage

    async def _source(self, index: int, reference: str) -> Stage:
        """An earlier stage, or an image."""
        if reference.lower() in self._names[:index]:
            return await self._stage(self._names.index(reference.lower()))
        if reference.isdecimal() and int(reference) < index:
            return await self._stage(int(reference))
        if (name := image_name(reference)) not in self._stages:
            image = self._images.get(self._project, name)
            if not image or (self._request.pull and image.info.source == f"pulled from {name}"):
                pull = PullImage(reference=name, credentials=self._request.credentials)
                await self._importer.pull(self._project, pull, self._report)
            image = self._images.find(self._project, name)
            async with self._images.derived(rootfs := self._images.current_rootfs(image), image.rootfs, None):
                self._held.enter_context(self._parts.holding(rootfs))
            self._stages[name] = self._new_stage(self._parts[rootfs], rootfs, Config(**image.config))
        return self._stages[name]

    async def _do_arg(self, index: int, stage: Stage, instruction: Instruction, words: Words) -> None:
        self._declare(instruction, stage.args, words)

    async def _do_env(self, index: int, stage: Stage, instruction: Instruction, words: Words) -> None:
        given = words.split(instruction.text)
        if "=" not in given[0] and len(given) > 1:
            given = [f"{given[0]}={instruction.text[len(given[0]) :].strip()}"]
        if not all("=" in word for word in given):
            raise BuildError("ENV takes NAME=VALUE.")
        pairs = (words.expand(word).partition("=") for word in given)
        _configure(stage, env=stage.config.env | {name: value for name, _, value in pairs})

    async def _do_workdir(self, index: int, stage: Stage, instruction: Instruction, words: Words) -> None:
        _configure(stage, workdir=posixpath.normpath(_within(stage, words.expand(instruction.text))))
        _make_directory(stage, instruction, ".", stage.config.user)

    async def _do_volume(self, index: int, stage: Stage, instruction: Instruction, words: Words) -> None:
        for path in instruction.as_list or words.split(instruction.text):
            _make_directory(stage, instruction, words.expand(path), None)

    async def _do_user(self, index: int, stage: Stage, instruction: Instruction, words: Words) -> None:
        _configure(stage, user=words.expand(instruction.text))

    async def _do_shell(self, index: int, stage: Stage, instruction: Instruction, words: Words) -> None:
        if not instruction.as_list:
            raise BuildError('SHELL takes a list, such as ["/bin/bash", "-c"].')
        _configure(stage, shell=instruction.as_list)

    async def _do_copy(self, index: int, stage: Stage, instruction: Instruction, words: Words) -> None:
        flags = {name: words.expand(value) for name, value in instruction.flags}
        *sources, destination = instruction.as_list or words.split(instruction.without_heredocs) or [""]
        if not destination or not (sources or instruction.heredocs):
            raise BuildError(f"{instruction.keyword} takes a source and a destination.")
        if "chmod" in flags and not re.fullmatch("0?[0-7]{3,4}", flags["chmod"]):
            raise BuildError("--chmod takes an octal mode, such as 755.")
        to = _within(stage, words.expand(destination))
        to = posixpath.normpath(to) + "/" * (posixpath.basename(to) in ("", ".", ".."))
        common = {"to": to, "owner": flags.get("chown"), "mode": int(flags["chmod"], 8) if "chmod" in flags else None}
        for heredoc in instruction.heredocs:
            text = words.expand(heredoc.text, quotes=False) if heredoc.expands else heredoc.text
            step: dict[str, object] = {"action": "write", "name": heredoc.name, "text": text, **common}
            stage.add(step | {"where": instruction.where}, step)
        if not (patterns := [words.expand(source) for source in sources]):
            return
        if any(re.match(r"\w+://|git@", pattern) for pattern in patterns):
            raise BuildError("Hutch does not download for ADD. Put the file in the context.")
        if "from" in flags:
            if (named := flags["from"].lower()) in (*self._names[index:], *map(str, range(index, len(self._names)))):
                raise BuildError(f"--from can name only an earlier stage, and {named:.50} is none.")
            identity = (source := await self._source(index, flags["from"])).key
        else:
            file = await (source := self._context).assemble(None)
            identity = await self._images.assembler.do("fingerprint", self._workspace, source=file, patterns=patterns)
        step = {"action": "copy", "patterns": patterns, "unpack": instruction.keyword == "ADD", **common}
        stage.add(step | {"source": source, "where": instruction.where}, step, identity)

    _do_add = _do_copy

    async def _do_run(self, index: int, stage: Stage, instruction: Instruction, words: Words) -> None:
        for name, value in instruction.flags:
            options = dict(option.partition("=")[::2] for option in words.expand(value).split(","))
            if name == "mount":
                path = options.get("target") or options.get("dst") or options.get("destination") or ""
                _make_directory(stage, instruction, path, f"{options.get('uid', 0)}:{options.get('gid', 0)}")
            elif value not in ("none", "default"):
                raise BuildError(f"Hutch does not support RUN --{name}={value:.100}.")
        config, source, script = stage.config, instruction.source, None
        if len(instruction.heredocs) == 1 and re.fullmatch(r"<<-?\s*\S+", instruction.text):
            source = instruction.heredocs[0].text
            script = source if source.startswith("#!") else None
        command = [] if script else instruction.as_list or [*config.shell, source]
        settings = Settings(config.workdir or "/", config.settings.user, stage.args | config.env)
        part = f"{STEP}-{content_key(self._project, stage.key, repr((command, script, settings)))}"
        delta = self._workspace / os.urandom(8).hex()
        if self._request.cache and self._parts[part].exists():
            os.link(self._parts[part], delta)
            delta.touch()
            await self._report("Using the cache\n")
        else:
            await self._run_step(
                Step(await stage.assemble(), settings, command, script, delta, ("network", "none") in instruction.flags)
            )
            self._parts[part].unlink(missing_ok=True)
            await asyncio.to_thread(self._parts.add, part, delta)
        # By what it did rather than what it was: another run of it would not fit the steps that are cached after it.
        stage.add(
            {"action": "delta", "path": delta, "where": instruction.where}, await asyncio.to_thread(checksum, delta)
        )

    def _declare(self, instruction: Instruction, args: dict[str, str], words: Words) -> None:
        for name, equals, default in (words.expand(word).partition("=") for word in words.split(instruction.text)):
            if (value := self._request.args.get(name, default if equals else self._globals.get(name))) is not None:
                args[name] = value
            self._undeclared.discard(name)
        Config.checked(env=args)

    def _new_stage(self, parent: Stage | Path | None, key: str, config: Config) -> Stage:
        file = self._workspace / f"{os.urandom(8).hex()}.erofs"
        return Stage(self._images.assembler, file, parent, key or content_key(self._project), config)


def _make_directory(stage: Stage, instruction: Instruction, path: str, owner: str | None) -> None:
    step = {"action": "mkdir", "path": _within(stage, path), "owner": owner}
    stage.add({**step, "where": instruction.where}, step)


def _configure(stage: Stage, **changes: object) -> None:
    stage.config = Config.checked(**dict(stage.config) | changes)


def _within(stage: Stage, path: str) -> str:
    return "/" + posixpath.join(stage.config.workdir or "/", path).lstrip("/")


def _stage_name(instruction: Instruction) -> str | None:
    words = instruction.text.split()
    if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
        raise BuildError(f"{instruction.where}write FROM IMAGE, or FROM IMAGE AS NAME.")
    return words[2].lower() if words[1:] else None


@contextlib.contextmanager
def _at(instruction: Instruction) -> Iterator[None]:
    try:
        yield
    except (BuildError, InvalidError) as error:
        raise BuildError(
            str(error) if str(error).startswith("Dockerfile, ") else instruction.where + str(error)
        ) from None
