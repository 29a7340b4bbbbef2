"""Each way of getting Hutch runs a real project's tests."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import runtime

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.heavy]
ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".uv/bin"


def run(*command, **options):
    subprocess.run(command, check=True, **options)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    run(TOOLS / "pip", "download", "--quiet", "--no-deps", "--no-binary=idna", "--dest", directory, "idna==3.10")
    with tarfile.open(directory / "idna-3.10.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "idna-3.10"


def install(requirement, directory):
    run(TOOLS / "uv", "venv", "--quiet", "--python", sys.executable, directory / "venv")
    run(TOOLS / "uv", "pip", "install", "--quiet", "--python", directory / "venv", requirement, cwd=directory)
    return directory / "venv/bin/hutch"


def from_a_wheel(directory):
    run(TOOLS / "uv", "build", "--quiet", "--wheel", "--out-dir", directory, ROOT)
    return install(next(directory.glob("*.whl")), directory)


def from_a_git_url(directory):
    return install(f"git+{ROOT.as_uri()}", directory)


def from_a_fresh_clone(directory):
    run("git", "clone", "--quiet", ROOT, directory / "clone")
    # With this process's environment, which says how to reach the package index; the daemon gets none of it.
    run(directory / "clone/hutch", "--version", env={k: v for k, v in os.environ.items() if k != "VIRTUAL_ENV"})
    return directory / "clone/hutch"


@pytest.mark.parametrize("get", [from_a_wheel, from_a_git_url, from_a_fresh_clone])
def test_a_real_projects_tests_run_in_a_warm_sandbox(own_daemon, project, tmp_path, get):
    daemon = own_daemon("", start=False)
    command = [get(tmp_path), "run", "--copy", project, "--", "python3", "-m", "unittest"]
    done = subprocess.run(command, env=daemon.env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "\nOK" in done.stderr and "Ran 0" not in done.stderr
    assert [sandbox["warm"] for sandbox in daemon.report("ls", "--all")] == [not runtime.MICROVM]
