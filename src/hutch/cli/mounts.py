"""`hutch mount` and `hutch unmount`."""

from ..sdk.blocking import Sandbox
from .arguments import Parser
from .local_daemon import ensure_daemon
from .reach import add_bucket_options, bucket_of
from .report import print_json, print_table


def mount(parser: Parser, words: list[str]) -> None:
    parser.epilog = "With a sandbox alone, it lists its mounts."
    parser.add_sandbox()
    parser.add_argument("url", nargs="?", metavar="s3://BUCKET[/PREFIX]")
    parser.add_argument("path", nargs="?", metavar="PATH[:ro]", help="where, in the sandbox")
    parser.add_argument("-r", "--read-only", action="store_true")
    add_bucket_options(parser)
    parser.add_json()
    options = parser.parse_intermixed_args(words)
    if options.url and not options.path:
        parser.error("give the path to mount it at")
    path, _, access = (options.path or "").partition(":")
    if access not in ("", "ro", "rw"):
        parser.error("write PATH or PATH:ro")
    bucket = bucket_of(options.url, options.read_only or access == "ro", options) if options.url else None
    ensure_daemon()
    sandbox = Sandbox.get(options.sandbox)
    mounts = (sandbox.mount(path, **bucket) if bucket else sandbox.last_seen).mounts
    if options.json:
        print_json(mounts)
    elif not bucket:
        rows = [(path, m["url"], m["endpoint"], "read" if m["read_only"] else "write") for path, m in mounts.items()]
        print_table([("PATH", "BUCKET", "ENDPOINT", "ACCESS"), *rows])


def unmount(parser: Parser, words: list[str]) -> None:
    parser.add_sandbox()
    parser.add_argument("path")
    parser.add_argument("-f", "--force", action="store_true", help="even if it is in use, or writes would be lost")
    options = parser.parse_args(words)
    ensure_daemon()
    Sandbox.get(options.sandbox).unmount(options.path, force=options.force)
