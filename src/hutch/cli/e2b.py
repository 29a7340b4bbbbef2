"""`hutch e2b`."""

import shlex

from ..models.e2b import API_PATH, SANDBOX_PATH, key_for
from ..sdk.endpoint import Endpoint
from .arguments import Parser
from .calls import daemon_url
from .local_daemon import local_home
from .report import print_json


def e2b(parser: Parser, words: list[str]) -> None:
    parser.epilog = 'In a shell: eval "$(hutch e2b env)"'
    parser.add_argument("action", choices=["env"])
    parser.add_argument("--dotenv", action="store_true", help="print NAME=VALUE lines, for a .env file or Docker")
    parser.add_json()
    options = parser.parse_args(words)
    url = daemon_url()
    token = home.token.read_text().strip() if (home := local_home()) else Endpoint.find().token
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
