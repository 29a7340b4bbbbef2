"""`hutch pool`."""

from ..sdk.blocking import Pools
from .arguments import Parser
from .local_daemon import ensure_daemon
from .report import print_json, print_table, warn


def pool(parser: Parser, words: list[str]) -> None:
    parser.usage = "hutch pool set IMAGE --size N [--wait] | ls | rm IMAGE"
    parser.add_argument("action", choices=["set", "ls", "rm"])
    parser.add_argument("image", nargs="?")
    parser.add_argument("--size", type=int, metavar="N", help="how many to keep ready")
    parser.add_argument("--wait", action="store_true", help="return when the pool is full")
    parser.add_json()
    options = parser.parse_intermixed_args(words)
    if (options.action == "ls") != (options.image is None) or (options.action == "set") != (options.size is not None):
        parser.error(f"usage: {parser.usage}")
    ensure_daemon()
    if options.action == "rm":
        return Pools().remove(options.image)
    if options.action == "set":
        pools = [Pools().set(options.image, options.size, wait=options.wait)]
    else:
        pools = list(Pools().list())
    if options.json:
        return print_json(pools if options.action == "ls" else pools[0])
    print_table(
        [("IMAGE", "SIZE", "READY", "HITS", "MISSES"), *((p.image, p.size, p.ready, p.hits, p.misses) for p in pools)]
    )
    for each in pools:
        if each.error:
            warn(f"The pool of {each.image} is not being refilled. {each.error}")
    return None
