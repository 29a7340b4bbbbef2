"""The other SDKs that are supported, and a framework that is built on one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.e2b_sdks import JAVASCRIPT, PROGRAMS, older_python, run_javascript, run_python
from support.pages import first_block
from support.programs import from_pypi

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def test_python_2_45():
    env = os.environ | older_python()
    version = [sys.executable, "-c", "import importlib.metadata as m; print(m.version('e2b'))"]
    assert subprocess.check_output(version, env=env) == b"2.45.1\n"
    command = [sys.executable, "-m", "pytest", "-qp", "no:cacheprovider", HERE / "test_e2b.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("version", JAVASCRIPT)
def test_javascript(daemon, version):
    assert run_javascript(daemon, PROGRAMS / "sandbox.mjs", version) == "passed\n"


def test_the_pages_program(daemon):
    assert run_python(daemon, "-c", first_block("docs/e2b.md", "python")) == "hello\n"


def test_the_openai_agents_example(daemon):
    env = {"PYTHONPATH": str(from_pypi("openai-agents==0.30.0"))}
    said = run_python(daemon, HERE.parent.parent / "examples/openai_agents.py", env=env)
    assert "total: 42" in said
