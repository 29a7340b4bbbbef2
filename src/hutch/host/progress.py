"""Tells whoever is waiting for set-up what it is doing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn


@contextmanager
def step(description: str) -> Iterator[None]:
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    console.print(f"hutch: {description}")
    started = time.monotonic()
    columns = SpinnerColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task(description)
        yield
    console.print(f"hutch: done in {time.monotonic() - started:.0f} s")
