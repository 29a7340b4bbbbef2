"""`python -m hutch.daemon serve|setup|doctor`. The CLI runs this, so that it need not import any of it."""

import argparse
import os
import sys
from typing import get_args

import uvloop

from ..home import Home, cache_directory
from ..host.cache import Cache
from ..host.config import load_config
from ..models.errors import HostError, HutchError
from ..models.fields import RuntimeName
from ..sandboxes.workshop import Supplies
from .checkup import checkup
from .serve import serve


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["serve", "setup", "doctor"])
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
    config = load_config(home)
    supplies = Supplies.gather(cache, config, options.runtime)
    if options.action == "serve":
        return serve(home, config, supplies, options.detach)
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
