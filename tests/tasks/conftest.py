import pytest
from support.daemon import Daemon
from support.tasks import QUICK

SETTINGS = """
[pool]
size = 2
[tasks]
concurrency = 16
checkpoint_share = 1
circuit_wait = 4
npm_registry = "https://npm.example.com/files/registry"
timeouts.grace = 1
timeouts.slow_follower = 0.5
"""


@pytest.fixture(scope="package")
def shared_daemon(world):
    daemon = Daemon(SETTINGS + QUICK + world.settings(), world=world)
    daemon.start()
    yield daemon
    daemon.close()


@pytest.fixture
def forge(world):
    forge = world.site.forge
    yield forge
    forge.mood, forge.hooks, forge.hook_statuses = lambda: None, [], []


@pytest.fixture
def daemon_with(own_daemon):
    """One with no network, and these lines under [tasks]."""
    return lambda settings, **options: own_daemon(
        f"[pool]\nsize = 0\nspares = 0\n[tasks]\n{settings}\n{QUICK}", **options
    )
