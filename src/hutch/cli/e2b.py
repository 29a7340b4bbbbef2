"""`hutch e2b`."""

import shlex

from ..models.e2b import API_PATH, SANDBOX_PATH, key_for
from ..models.errors import HostError
from ..sdk.client import blocking_client
from ..sdk.drive import drive
from ..sdk.endpoint import Endpoint
from .arguments import Parser
from .local_daemon import ensure_daemon, local_home
from .report import print_json


def e2b(parser: Parser, words: list[str]) -> None:
    parser.epilog = 'In a shell: eval "$(hutch e2b env)"'
    parser.add_argument("action", choices=["env"])
    parser.add_argument("--dotenv", action="store_true", help="print NAME=VALUE lines, for a .env file or Docker")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    status = drive(blocking_client(endpoint := Endpoint.find()).call("GET", "/status"))
    if not (url := endpoint.url or status["url"]):
        raise HostError("The daemon has no TCP port, as its usual one was taken. Set HUTCH_PORT, and restart it.")
    token = home.token.read_text().strip() if (home := local_home()) else endpoint.token
    variables = {
        "E2B_API_KEY": key_for(token),
        "E2B_API_URL": url + API_PATH,
        "E2B_SANDBOX_URL": url + SANDBOX_PATH,
        "E2B_VOLUME_API_URL": url + API_PATH,
        "E2B_DOMAIN": "localhost",  # So that nothing can fall back on E2B's own hosts.
    }
    if options.json:
        return print_json(variables)
    for name, value in variables.items():
        print(f"{name}={value}" if options.dotenv else f"export {name}={shlex.quote(value)}")
    return None
