import e2b
import pytest


@pytest.fixture
def for_e2b(daemon, monkeypatch):
    for name, value in (variables := daemon.report("e2b", "env")).items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def box(for_e2b):
    return e2b.Sandbox.create()
