import pytest
from support.daemon import Daemon

# As Docker's is, and more: the hub must need nothing of the host but its own sockets.
FIREWALL = "table inet strict { chain forward { type filter hook forward priority 0; policy drop; }; }\n"


@pytest.fixture(scope="package")
def shared_daemon(world):
    world.run("host", "nft", "--file", "-", input=FIREWALL)
    daemon = Daemon(f"[pool]\nsize = 2\n{world.settings()}", world=world)
    daemon.start()
    yield daemon
    daemon.close()


@pytest.fixture(autouse=True)
def clean_slate(world):
    for notes in (world.lookups, world.arrivals, world.site.requests):
        notes.clear()
