"""`hutch pool`."""

from ..sdk.blocking import Pools
from .arguments import Parser
from .local_daemon import ensure_daemon
from .report import print_json, print_table, warn


def pool(parser: Parser, words: list[str]) -> None:
    parser.usage = "hutch pool set IMAGE_OR_SNAPSHOT --size N [--wait] | ls | rm IMAGE_OR_SNAPSHOT"
    parser.add_argument("action", choices=["set", "ls", "rm"])
    parser.add_argument("source", nargs="?", help="an image or a snapshot")
    parser.add_argument("--size", type=int, metavar="N", help="how many to keep ready")
    parser.add_argument("--wait", action="store_true", help="return when the pool is full")
    parser.add_json()
    options = parser.parse_intermixed_args(words)
    if (options.action == "ls") != (options.source is None) or (options.action == "set") != (options.size is not None):
        parser.error(f"usage: {parser.usage}")
    ensure_daemon()
    if options.action == "rm":
        return Pools().remove(options.source)
    if options.action == "set":
        pools = [Pools().set(options.source, options.size, wait=options.wait)]
    else:
        pools = list(Pools().list())
    if options.json:
        return print_json(pools if options.action == "ls" else pools[0])
    rows = [(p.image, p.snapshot, p.size, p.ready, p.hits, p.misses) for p in pools]
    print_table([("IMAGE", "SNAPSHOT", "SIZE", "READY", "HITS", "MISSES"), *rows])
    for each in pools:
        if each.error:
            warn(f"The pool of {each.image or each.snapshot} is not being refilled. {each.error}")
    return None
