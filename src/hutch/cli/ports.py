"""`hutch forward`, `hutch tunnel` and `hutch preview`."""

import contextlib
import re
import resource

from ..sdk.blocking import PortLink, Sandbox
from .arguments import Parser
from .local_daemon import ensure_daemon
from .report import print_json, relative, warn

_MOST_FILES = 10240


def forward(parser: Parser, words: list[str]) -> None:
    parser.epilog = "A LOCAL of 0 takes any free port. It runs until it is interrupted."
    parser.add_sandbox()
    parser.add_argument("ports", nargs="+", metavar="[LOCAL:]PORT", help="by default LOCAL is the same as PORT")
    parser.add_argument("--address", default="127.0.0.1", help="where to listen; default: 127.0.0.1")
    parser.add_json()
    options = parser.parse_intermixed_args(words)
    wanted = [_parse(parser, r"(?:(\d{1,5}):)?(\d{1,5})", text, "PORT or LOCAL:PORT") for text in options.ports]
    ensure_daemon()
    sandbox = Sandbox.get(options.sandbox)
    with contextlib.ExitStack() as undo:
        links = []
        for local, port in wanted:
            link = sandbox.forward(int(port), int(local or port), host=options.address, on_error=_report)
            links.append((undo.enter_context(link), f"port {port} of the sandbox"))
        _run(links, "", options.json)


def tunnel(parser: Parser, words: list[str]) -> None:
    parser.epilog = "In the sandbox, localhost:PORT then leads to HOST:LOCAL. It runs until it is interrupted."
    parser.add_sandbox()
    parser.add_argument("ports", nargs="+", metavar="PORT[:[HOST:]LOCAL]", help="by default localhost and PORT")
    parser.add_json()
    options = parser.parse_intermixed_args(words)
    pattern = r"(\d{1,5})(?::(?:\[?([^\s\[\]]+)\]?:)?(\d{1,5}))?"
    wanted = [_parse(parser, pattern, text, "PORT, PORT:LOCAL or PORT:HOST:LOCAL") for text in options.ports]
    ensure_daemon()
    sandbox = Sandbox.get(options.sandbox)
    with contextlib.ExitStack() as undo:
        links = []
        for port, host, local in wanted:
            link = sandbox.tunnel(int(port), int(local or port), host=host or "localhost", on_error=_report)
            links.append((undo.enter_context(link), f"{host or 'localhost'}:{local or port}"))
        _run(links, " in the sandbox", options.json)


def preview(parser: Parser, words: list[str]) -> None:
    parser.add_sandbox()
    parser.add_argument("port", type=int)
    parser.add_argument("--ttl", default="1h", metavar="DURATION", help="how long the URL works; default: 1h")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    made = Sandbox.get(options.sandbox).preview(options.port, ttl=options.ttl)
    if options.json:
        return print_json(made)
    print(made.url)
    return warn(f"Anybody who has this URL can use it. It expires {relative(made.expires_at)}.")


def _parse(parser: Parser, pattern: str, text: str, forms: str) -> tuple[str, ...]:
    if not (found := re.fullmatch(pattern, text, re.ASCII)):
        parser.error(f"{text!r} is not {forms}")
    return found.groups("")


def _report(error: Exception) -> None:
    warn(str(error))


def _run(links: list[tuple[PortLink, str]], where: str, as_json: bool) -> None:
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # Each connection takes two.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, min(most, _MOST_FILES)), most))
    if as_json:
        print_json([{"host": link.host, "port": link.port} for link, _ in links])
    else:
        print(*(f"{link.url.removeprefix('http://')}{where} leads to {end}" for link, end in links), sep="\n")
    print(end="", flush=True)
    for link, _ in links:
        link.wait()
