"""Programs meet the faults that Debian's gVisor has until it is mended."""

import platform

import pytest

from hutch import HostError
from hutch.home import cache_directory
from hutch.host.cache import Cache
from hutch.host.config import Setup
from hutch.runtimes.gvisor.install import DEBIANS_BUILD, find_runsc

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="The faults are x86-64's")

PRELUDE = """
import ctypes, mmap, os, signal, threading, time
from ctypes import CFUNCTYPE, c_int, c_long
map_ = CFUNCTYPE(c_long, c_long, c_long, c_int, c_int, c_int, c_long)(("mmap", ctypes.CDLL(None)))
PAGE, ANY, FIXED, FRESH = 4096, 7, 0x10, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
"""
# `ret 0` is c2 00 00. Its last byte is the first of a page of the image that the process has not touched.
ACROSS_PAGES = """
file = open("/bin/bash", "rb")
offset = file.read()[::PAGE].index(0) * PAGE
second = map_(0, 2 * PAGE, ANY, FRESH, -1, 0) + PAGE
map_(second, PAGE, mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE | FIXED, file.fileno(), offset)
ctypes.memmove(second - 2, b"\\xc2\\0", 2)
CFUNCTYPE(None)(second - 2)()
"""
# Threads keep a value in xmm1 over a page fault, while they are stopped and continued as they are for a snapshot.
STOPPED_THREADS = """
code = bytes.fromhex(
    "4531c0"                          # xor r8d, r8d
    "b86e000000 0f05 48ffc6"          # again: getppid(); inc rsi
    "66480f6ece c60701 66480f7ec8"    # movq xmm1, rsi; mov byte [rdi], 1; movq rax, xmm1
    "4831f0 4909c0"                   # xor rax, rsi; or r8, rax
    "4881c700002000 ffca 75d8"        # add rdi, 2 MiB; dec edx; jnz again
    "4c89c0 c3"                       # return r8
)
ctypes.memmove(start := map_(0, PAGE, ANY, FRESH, -1, 0), code, len(code))
changed_bits, end = CFUNCTYPE(c_long, c_long, c_long, c_int)(start), time.monotonic() + 8

def work(value):
    area = map_(0, 128 << 20, 3, FRESH, -1, 0)
    while time.monotonic() < end:
        if changed_bits(map_(area, 128 << 20, 3, FRESH | FIXED, -1, 0), value, 64):
            os._exit(1)

if not (child := os.fork()):
    threads = [threading.Thread(target=work, args=[n << 40]) for n in range(6)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    os._exit(0)
while not (ended := os.waitpid(child, os.WNOHANG))[0]:
    for number in (signal.SIGSTOP, signal.SIGCONT):
        os.kill(child, number)
        time.sleep(0.0005)
raise SystemExit(os.waitstatus_to_exitcode(ended[1]))
"""


@pytest.mark.parametrize(
    "program",
    [pytest.param(ACROSS_PAGES, id="across pages"), pytest.param(STOPPED_THREADS, id="stops", marks=pytest.mark.slow)],
)
def test_a_program_runs_as_on_linux(sandbox, program):
    result = sandbox.run(["python3", "-c", PRELUDE + program])
    assert (result.exit_code, result.stderr) == (0, "")


def test_the_default_build_is_preempted_by_no_signal():
    runsc, build = find_runsc(Cache(cache_directory()), Setup())
    assert build != DEBIANS_BUILD or b",asyncpreemptoff=1," in runsc.read_bytes()


@pytest.mark.parametrize(
    ("build", "reason"), [("20240729.0", "cannot be mended"), ("20261109.0", "needs 20261116 or later")]
)
def test_a_build_that_keeps_its_faults_is_refused(tmp_path, build, reason):
    (runsc := tmp_path / "runsc").write_text(f"#!/bin/sh\necho {build}\n")
    runsc.chmod(0o755)
    with pytest.raises(HostError, match=reason):
        find_runsc(Cache(tmp_path / "cache"), Setup(runsc=str(runsc)))
