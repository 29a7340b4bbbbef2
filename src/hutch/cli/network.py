"""`hutch network`."""

from ..models.rules import describe_network
from ..sdk.blocking import Sandbox
from .arguments import Parser
from .local_daemon import ensure_daemon
from .reach import add_rule_options, network_of
from .report import print_json


def network(parser: Parser, words: list[str]) -> None:
    parser.epilog = "A list that is given replaces the sandbox's, and what is left out stays as it is."
    parser.add_sandbox()
    parser.add_argument("network", nargs="?", choices=["public", "none"], help="start again from this")
    add_rule_options(parser)
    parser.add_json()
    options = parser.parse_intermixed_args(words)
    wanted = network_of(options)
    ensure_daemon()
    sandbox = Sandbox.get(options.sandbox)
    info = sandbox.set_network(wanted) if wanted else sandbox.last_seen
    print_json(info.network) if options.json else print(describe_network(info.network))
