import argparse
import contextlib
import os
import platform
import tempfile
from pathlib import Path

from hutch.cli.arguments import RUNTIMES
from hutch.home import Home, cache_directory
from hutch.host.cache import Cache
from hutch.host.config import load_config
from hutch.images.base import base_image
from hutch.runtimes.gvisor.install import find_runsc

from . import clones, dashboard, egress, footprint, history, interfaces, reach, snapshots, starts, tasks, transfers
from .baselines import PlainGvisor
from .daemon import running_daemon, status

ROWS = {
    1: starts.warm_start,
    2: starts.cold_start,
    3: starts.burst,
    4: starts.one_command,
    5: starts.cli_exec,
    6: transfers.large_file,
    7: transfers.small_files,
    8: footprint.idle,
    9: snapshots.snapshot,
    10: snapshots.restore,
    11: snapshots.fork,
    12: egress.download,
    13: tasks.one_command,
    14: tasks.restart,
    15: history.long_past,
    17: clones.restores,
    18: interfaces.through_e2b,
    19: interfaces.interpreter,
    20: interfaces.through_mcp,
    21: dashboard.large,
    -1: tasks.large,
    0: reach.ports_and_volumes,
}

parser = argparse.ArgumentParser("scripts/bench")
parser.add_argument(
    "rows",
    nargs="*",
    type=int,
    metavar="ROW",
    help="1 to 15; 17 is clones, 18 E2B, 19 code, 20 MCP, 21 the dashboard, 0 ports and volumes, -1 large tasks",
)
parser.add_argument("--scale", type=int, default=1, metavar="N", help="multiply every size and count")
parser.add_argument("--runtime", choices=RUNTIMES, default="gvisor", help="for Hutch; the baselines stay on runsc")
parser.add_argument("--tcp", action="store_true", help="reach the daemon over TCP with a token, not its socket")
parser.add_argument(
    "--guarded", action="store_true", help="give the sandboxes of rows 1 to 4 an allow-list and a secret"
)
parser.add_argument("--watched", action="store_true", help="with the dashboard open and the metrics being scraped")
options = parser.parse_args()
if not set(options.rows) <= ROWS.keys():
    parser.error("the rows are -1 to 15, and 17 to 21")

cache, owners = Cache(cache_directory()), load_config(Home.from_environment())
runsc, build = find_runsc(cache, owners.setup)
print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}, runsc {build}")
with (
    tempfile.TemporaryDirectory(dir="/var/tmp") as scratch,
    running_daemon(Path(scratch, "home"), options.tcp, options.runtime, owners),
    dashboard.watched() if options.watched else contextlib.nullcontext(),
):
    print(f"Hutch on {status()['runtime']}\n")
    plain = PlainGvisor(runsc, base_image(cache, owners.setup).rootfs, Path(scratch))
    if options.guarded:
        starts.guard()
    for row in options.rows or ROWS:
        for result in ROWS[row](plain, options.scale):
            print(result, flush=True)
