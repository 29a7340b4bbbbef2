"""What the machine that runs the tests may not be able to show."""

import contextlib
import sys

import pytest
from support.emulated_host import EmulatedHost

pytestmark = [pytest.mark.emulated, pytest.mark.timeout(1500)]
ON_GVISOR = "eats_all_memory or cpu_limit_holds"


@pytest.fixture(scope="module")
def host():
    with contextlib.closing(EmulatedHost()) as made:
        yield made


def test_gvisor_keeps_to_its_limits_on_cgroup_v2(host):
    assert host.run([sys.executable, "-m", "pytest", "-q", "tests/sandboxes/test_limits.py", "-k", ON_GVISOR]) == 0


def test_under_systemd_sandboxes_outlive_a_restart_a_crash_and_a_reboot(host):
    assert host.run([sys.executable, "-m", "support.under_systemd"]) == 0


def test_after_a_power_cut_a_task_finishes_and_every_acknowledged_snapshot_opens(host):
    acknowledged, said = [], []
    with host.running([sys.executable, "-m", "support.power_cut", "before"]) as lines:
        for line in lines:
            said.append(line)
            assert not line.startswith("Traceback"), "".join([*said, *lines])
            acknowledged += line.split()[1:] if line.startswith("acknowledged ") else []
            if len(acknowledged) == 4:  # It is taking the next.
                break
    assert len(acknowledged) == 4, "".join(said)
    assert host.run([sys.executable, "-m", "support.power_cut", "after", *acknowledged]) == 0
