"""Runs in each Python kernel. Before a cell, it brings the kernel up to date with the sandbox that it is now in."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import random
import socket
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

# In the bits above the 128 of a seed, it marks a generator that the user did not seed.
_UNSEEDED = 0x6875_7463_68


class Variables:
    """What the user's code has set stands, unless the sandbox's own value changes."""

    def __init__(self) -> None:
        self._base = dict(os.environ)
        self._set: set[str] = set()
        self._hidden: dict[str, str | None] = {}

    def enter(self, base: dict[str, str], extra: dict[str, str]) -> None:
        _assign(dict.fromkeys(self._set - base.keys()))
        _assign({name: value for name, value in base.items() if self._base.get(name) != value})
        self._base, self._set = base, set(base)
        self._hidden = {name: os.environ.get(name) for name in extra}
        _assign(dict(extra))

    def leave(self) -> None:
        _assign(self._hidden)
        self._hidden = {}


class Generators:
    """A fork has its source's memory, so it would draw the same numbers."""

    def __init__(self) -> None:
        self._sandbox = socket.gethostname()
        self._unseeded: dict[Any, Callable[[], object]] = {}
        self._numpy: Any = None
        self._made_some = False
        self._watch(random, "setstate")
        with contextlib.suppress(ImportError):
            import numpy.random

            self._numpy = numpy.random
            self._watch(numpy.random, "set_state")
            self._mark_new_ones()

    def refresh(self) -> None:
        if (sandbox := socket.gethostname()) == self._sandbox:
            return
        self._sandbox = sandbox
        for seed in self._unseeded.values():
            seed()
        for each in gc.get_objects() if self._made_some else []:
            if type(each) is self._numpy.PCG64 and _is_marked(each.seed_seq):
                each.__init__(_fresh_seed())

    def _watch(self, module: Any, set_state: str) -> None:
        self._unseeded[module] = seed = module.seed

        def noting(setter: Callable[..., object]) -> Callable[..., object]:
            @functools.wraps(setter)
            def call(*values: object, **named: object) -> object:
                result = setter(*values, **named)
                if next(iter([*values, *named.values()]), None) is None:
                    self._unseeded[module] = seed
                else:
                    self._unseeded.pop(module, None)
                return result

            # Pickle looks a function up by these.
            call.__module__, call.__qualname__ = module.__name__, setter.__name__
            return call

        for name in ("seed", set_state):
            setattr(module, name, noting(getattr(module, name)))

    def _mark_new_ones(self) -> None:
        @functools.wraps(make := self._numpy.default_rng)
        def default_rng(seed: object = None) -> object:
            self._made_some |= seed is None
            return make(_fresh_seed() if seed is None else seed)

        default_rng.__module__ = self._numpy.__name__
        self._numpy.default_rng = default_rng


def _fresh_seed() -> int:
    return _UNSEEDED << 128 | int.from_bytes(os.urandom(16), "big")


def _is_marked(sequence: object) -> bool:
    return isinstance(entropy := getattr(sequence, "entropy", None), int) and entropy >> 128 == _UNSEEDED


def _assign(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _install() -> None:
    shell, variables, generators = get_ipython(), Variables(), Generators()

    def before(_: object) -> None:
        # Taken out, since a cell may run another.
        if settings := shell.kernel.get_parent()["metadata"].pop("hutch", None):
            variables.enter(settings["base"], settings["extra"])
            generators.refresh()
            if settings["cwd"]:
                os.chdir(settings["cwd"])

    shell.ask_exit = sys.exit  # Or `exit()` would end the kernel a moment later, in another cell.
    shell.events.register("pre_run_cell", before)
    shell.events.register("post_run_cell", lambda _: variables.leave())


_install()
