"""Each SDK of E2B's but the one in this environment."""

import shutil
import subprocess
import sys
from pathlib import Path

from .programs import from_pypi, node_modules

PROGRAMS = Path(__file__).parent.parent / "interfaces/programs"
JAVASCRIPT = {
    "2.68": ("e2b@2.68.0", "@e2b/code-interpreter@2.9.1"),
    "2.45": ("e2b@2.45.0", "@e2b/code-interpreter@2.7.2"),
}


def older_python():
    return {"PYTHONPATH": str(from_pypi("e2b==2.45.1", "e2b-code-interpreter==2.10.0"))}


def run_python(daemon, *arguments, env=None):
    return _run(daemon, [sys.executable, *arguments], env or {})


def run_javascript(daemon, program, version):
    directory = node_modules(*JAVASCRIPT[version])
    return _run(daemon, [shutil.which("node"), "--input-type=module"], {}, cwd=directory, input=program.read_text())


def _run(daemon, command, env, **options):
    env = daemon.env | daemon.report("e2b", "env") | env
    done = subprocess.run([*daemon.prefix, *command], env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
