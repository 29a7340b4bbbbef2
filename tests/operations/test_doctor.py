import json
import subprocess

import pytest
from support.daemon import HUTCH

pytestmark = pytest.mark.slow


def test_a_healthy_host_passes_by_running_a_sandbox(daemon, sandbox):
    """The daemon has made a sandbox before, so that it adds nothing to its home meanwhile."""
    before = set(daemon.home.iterdir())
    findings = {finding["check"]: finding for finding in daemon.report("doctor")}
    assert findings["sandbox"]["outcome"] == "ok"
    assert findings["kvm"]["detail"].startswith(("works: a guest booted", "not needed by gvisor"))
    assert "failed" not in {finding["outcome"] for finding in findings.values()}
    assert set(daemon.home.iterdir()) ^ before == set()


@pytest.mark.parametrize(
    ("breakage", "check", "advice"),
    [
        ("mount --bind /dev/null /dev/loop-control", "disks", "loop"),
        ("umount --recursive /sys/fs/cgroup", "cgroups", "controllers"),
    ],
)
def test_each_failure_comes_with_its_fix(daemon, breakage, check, advice):
    """The host is broken only in a mount namespace of the test's own."""
    command = ["unshare", "--mount", "--propagation=private", "sh", "-c", f"{breakage} && exec {HUTCH} doctor --json"]
    done = subprocess.run(command, env=daemon.env, capture_output=True)
    (failure,) = [finding for finding in json.loads(done.stdout) if finding["outcome"] == "failed"]
    assert (done.returncode, failure["check"]) == (1, check)
    assert advice in failure["fix"]
