"""Which runtime the tests run on. `scripts/test --runtime` chooses it."""

import os

NAME = os.environ.get("HUTCH_TEST_RUNTIME", "gvisor")
MICROVM = NAME != "gvisor"
# How many times as long the tests wait for anything, since a guest, or the whole host, may be emulated.
PATIENCE = int(os.environ.get("HUTCH_TEST_PATIENCE", 4 if MICROVM else 1))
# That has no network, and only what earlier runs have put in the cache.
IN_EMULATED_HOST = "HUTCH_TEST_EMULATED_HOST" in os.environ
# A command by which root ends its own sandbox. Linux lets nothing inside kill PID 1.
SUICIDE = "echo c >/proc/sysrq-trigger" if MICROVM else "kill -9 1"
# A file that every snapshot of memory has.
SAVED = "state" if MICROVM else "pages.img"
# By how much a test stretches the limits that it gives Hutch, and the work that has to fit them.
PACE = min(PATIENCE, 12)
# Prints the name of each process, but for the kernel's threads.
LIST_PROGRAMS = f"exec ps {'-N --ppid 2 -p 2' if MICROVM else '-e'} --no-headers -o comm"
