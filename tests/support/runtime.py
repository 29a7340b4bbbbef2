"""Which runtime the tests run on. `scripts/test --runtime` chooses it."""

import os

NAME = os.environ.get("HUTCH_TEST_RUNTIME", "gvisor")
MICROVM = NAME != "gvisor"
# How many times as long the tests wait for anything, since a guest, or the whole host, may be emulated.
PATIENCE = int(os.environ.get("HUTCH_TEST_PATIENCE", 4 if MICROVM else 1))
