"""`python -m hutch.daemon serve|setup|doctor|restore`. The CLI runs this, so that it need not import any of it."""

import argparse
import os
import sys
from pathlib import Path
from typing import get_args

import uvloop

from ..api.dashboard.vendor import vendored
from ..home import Home, cache_directory
from ..host import downloads
from ..host.cache import Cache
from ..host.config import load_config
from ..models.errors import HostError, HutchError
from ..models.fields import RuntimeName
from ..operations import backup
from ..sandboxes.workshop import Supplies
from .checkup import checkup
from .serve import serve


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["serve", "setup", "doctor", "restore"])
    parser.add_argument("--archive", type=Path)
    parser.add_argument("--detach", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--runtime", choices=get_args(RuntimeName))
    options = parser.parse_args()
    os.umask(0o022)
    home, cache = Home.from_environment(), Cache(cache_directory())
    if options.action == "doctor":
        return uvloop.run(checkup(home, cache, options.json))
    if os.geteuid():
        raise HostError("The daemon runs as root. Use sudo, or set HUTCH_URL and HUTCH_TOKEN to reach one.")
    if options.action == "restore":
        backup.restore(options.archive, home)
        print(f"hutch: Restored into {home.path}. `hutch serve` starts it.", file=sys.stderr)
        return 0
    downloads.configure((config := load_config(home)).network)
    supplies = Supplies.gather(cache, config, options.runtime)
    if options.action == "serve":
        return serve(home, config, supplies, options.detach)
    try:
        vendored(cache, config.tasks.npm_registry)
    except HostError as error:  # All else works without it.
        print(f"hutch: {error}", file=sys.stderr)
    if options.runtime:
        print(f"hutch: ready for {supplies.runtime}", file=sys.stderr)
    return 0


try:
    sys.exit(main())
except (HutchError, OSError) as error:
    print(f"hutch: {error}", file=sys.stderr)
    sys.exit(125)
except KeyboardInterrupt:
    sys.exit(130)
