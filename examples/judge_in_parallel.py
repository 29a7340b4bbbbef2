"""Runs several untrusted programs at once, each in a sandbox of its own, and says how each ended.

It takes a time limit, such as 10s.
"""

import asyncio
import sys

from hutch import AsyncSandbox

TIME_LIMIT = sys.argv[1] if len(sys.argv) > 1 else "5s"
PROGRAMS = {
    "right": "print(sum(range(101)))",
    "wrong": "print(sum(range(100)))",
    "endless": "while True: pass",
    "greedy": "print(len(b'x' * (1 << 32)))",
}


async def judge(program: str, timeout: str) -> str:
    async with await AsyncSandbox.create(cpus=1, memory="256M") as sandbox:
        result = await sandbox.run(["python3", "-"], stdin=program, user="user", timeout=timeout)
    if result.oom_killed:
        return "out of memory"
    if result.timed_out:
        return "timed out"
    return "passed" if result.stdout == "5050\n" else "failed"


async def main() -> None:
    verdicts = await asyncio.gather(*(judge(program, TIME_LIMIT) for program in PROGRAMS.values()))
    for name, verdict in zip(PROGRAMS, verdicts, strict=True):
        print(f"{name}: {verdict}")


asyncio.run(main())
