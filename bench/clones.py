"""Row 17: restores in a row, what each extra clone costs the host, and whether the size of memory matters."""

import time
from collections.abc import Iterator

from hutch import HutchError, Pools, Sandbox, Snapshot

from .baselines import PlainGvisor
from .daemon import status
from .figures import percentiles, timed
from .footprint import available
from .starts import DEFAULT_POOL, destroy_all

_IN_A_ROW, _CLONES, _OF_EACH_SIZE = 200, 20, 20


def restores(plain: PlainGvisor, scale: int) -> Iterator[str]:
    Pools().set("base", 0)
    snapshot, retried, times, failures = _snapshot("1G"), status()["fallbacks"], [], 0
    for _ in range(_IN_A_ROW * scale):
        try:
            times.append(_restore(snapshot=snapshot))
        except HutchError:
            failures += 1
    retried = status()["fallbacks"] - retried
    yield f"17. Restores in a row: {failures} failed, {retried} needed a second try; {percentiles(times)}"

    _clone(snapshot)
    before = _settled_memory()
    for _ in range(_CLONES * scale):
        _clone(snapshot)
    each = (before - _settled_memory()) / (_CLONES * scale) / (1 << 20)
    yield f"17. Host memory for each extra clone that has run a command, at {_CLONES * scale}: {each:.1f} MiB"
    destroy_all()

    origins = {f"Restore at {size}": {"snapshot": _snapshot(size)} for size in ("256M", "2G")}
    origins |= {f"Create at {size}": {"memory": size} for size in ("256M", "2G")}
    rounds = [[_restore(**origin) for origin in origins.values()] for _ in range(_OF_EACH_SIZE)]
    for title, samples in zip(origins, zip(*rounds, strict=True), strict=True):
        yield f"17. {title}: {percentiles(list(samples))}"
    for each_snapshot in Snapshot.list():
        each_snapshot.delete()
    Pools().set("base", DEFAULT_POOL)


def _snapshot(memory: str) -> Snapshot:
    with Sandbox.create(memory=memory) as source:
        source.run(["/bin/true"])
        return source.snapshot()


def _clone(snapshot: Snapshot | None = None, memory: str | None = None) -> None:
    if Sandbox.create(snapshot=snapshot, memory=memory).run(["/bin/true"]).exit_code:
        raise HutchError("/bin/true failed")


def _restore(**origin: object) -> float:
    """Until the result of its first command."""
    try:
        return timed(lambda: _clone(**origin))
    finally:
        destroy_all()


def _settled_memory() -> int:
    time.sleep(5)
    return available()
