"""Runs a project's tests in a sandbox, showing their output as it comes.

python examples/run_project_tests.py DIRECTORY
"""

import sys

from hutch import Sandbox

with Sandbox.create(memory="512M") as sandbox:
    sandbox.files.upload(sys.argv[1], "/workspace", user="user")
    tests = sandbox.start(["python3", "-m", "unittest"], user="user", stdin=False, timeout="5m")
    for chunk in tests.output():
        print(chunk.text, end="", flush=True)
    sys.exit(tests.wait().exit_code)
