"""E2B's code interpreter and network rules, from inside the tests' world."""

import asyncio
import base64

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox

box = Sandbox.create(envs={"A": "a"}, network={"allow_out": ["a.example.com"], "deny_out": ["0.0.0.0/0"]})
lines = []
first = box.run_code("import os; x = 20; print(os.getcwd()); os.environ['A'] + os.environ['B']", envs={"B": "b"})
assert (first.text, first.logs.stdout, first.execution_count) == ("ab", ["/home/user\n"], 1)
plot = box.run_code("import matplotlib.pyplot as p; print(1); p.plot([1]); p.show()", on_stdout=lines.append)
assert (base64.b64decode(plot.results[0].png)[1:4], lines[0].line) == (b"PNG", "1\n")
assert "<table" in box.run_code("import pandas; pandas.DataFrame({'a': [1]})").results[0].html
assert box.run_code("os.environ['B']").error.name == "KeyError"
with pytest.raises(TimeoutException):
    box.run_code("while True: pass", timeout=0.5)
assert box.run_code("x").text == "20"

other = box.create_code_context(cwd="/tmp")
assert box.run_code("import os; os.getcwd(), 'x' in dir()", context=other).text == "('/tmp', False)"
assert [each.id for each in box.list_code_contexts()] == ["default", other.id]
box.remove_code_context(other)
with pytest.raises(NotFoundException):
    box.run_code("1", context=other)
with pytest.raises(SandboxException, match="no Jupyter kernel for 'java'"):
    box.run_code("1", language="java")

REACHED = "for host in a b; do curl -sm 20 http://$host.example.com/hello >/dev/null && echo $host; done; true"
assert box.commands.run(REACHED).stdout == "a\n"
box.update_network({})
assert box.commands.run(REACHED).stdout == "a\nb\n"
box.update_network({"allow_internet_access": False})
assert box.commands.run(REACHED).stdout == ""


async def again():
    return (await (await AsyncSandbox.connect(box.sandbox_id)).run_code("x + 22")).text


assert asyncio.run(again()) == "42"
box.kill()
print("passed")
