import contextlib

import pytest
from hypothesis import settings
from support import runtime
from support.daemon import Daemon
from support.disks import small_disk
from support.world import World

from hutch import Sandbox
from hutch.sdk.client import PATIENCE_SECONDS, Retries

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        limit = item.get_closest_marker("timeout")
        seconds = limit.args[0] if limit else float(item.config.getini("timeout"))
        item.add_marker(pytest.mark.timeout(seconds * runtime.PATIENCE), append=False)
        if (exception := item.get_closest_marker("gvisor_only")) and runtime.MICROVM:
            item.add_marker(pytest.mark.skip(reason=f"see {exception.args[0]!r} in docs/runtimes.md"))
        if item.get_closest_marker("heavy") and runtime.IN_EMULATED_HOST:
            item.add_marker(pytest.mark.skip(reason="see 'The emulated host' in docs/runtimes.md"))
        if item.get_closest_marker("microvm_only") and not runtime.MICROVM:
            item.add_marker(pytest.mark.skip(reason="it is about microVMs"))


@pytest.fixture(scope="session")
def shared_daemon():
    daemon = Daemon("[pool]\nsize = 2\n")
    daemon.start()
    yield daemon
    daemon.close()


@pytest.fixture(scope="session")
def world():
    with contextlib.closing(World()) as made:
        yield made


@pytest.fixture(autouse=True)
def no_other_daemon(monkeypatch):
    monkeypatch.delenv("HUTCH_URL", raising=False)
    monkeypatch.delenv("HUTCH_TOKEN", raising=False)
    monkeypatch.setenv("HUTCH_HOME", "/nonexistent")


@pytest.fixture(autouse=True)
def patient_clients(monkeypatch):
    """An emulated host's daemon takes minutes to stop and start."""
    if runtime.IN_EMULATED_HOST:
        usual = Retries.__init__
        monkeypatch.setattr(
            Retries,
            "__init__",
            lambda self, client, patience=PATIENCE_SECONDS: usual(self, client, patience * runtime.PACE),
        )


@pytest.fixture
def daemon(shared_daemon, monkeypatch, no_other_daemon):
    """Fails the test if destroying its sandboxes leaves a process, disk, link, cgroup or file."""
    monkeypatch.setenv("HUTCH_HOME", str(shared_daemon.home))
    yield shared_daemon
    shared_daemon.start()
    shared_daemon.destroy_all()
    shared_daemon.assert_holds_only_its_pool()


@pytest.fixture
def own_daemon(monkeypatch, no_other_daemon):
    """Makes daemons with settings of the test's own. The SDK talks to the last one made."""
    daemons = []

    def make(config="[pool]\nsize = 0\nspares = 0\n", parent=None, start=True, world=None):
        daemons.append(daemon := Daemon(config, parent, world))
        monkeypatch.setenv("HUTCH_HOME", str(daemon.home))
        if start:
            daemon.start()
        return daemon

    yield make
    for daemon in daemons:
        daemon.close()


@pytest.fixture
def sandbox(daemon):
    return Sandbox.create()


@pytest.fixture
def small_host_disk(tmp_path):
    """It has about 850M left once a home has its own copy of the base image, and any template."""
    with small_disk(tmp_path, "1700M" if runtime.MICROVM else "1300M") as mount:
        yield mount
