"""`hutch dashboard`."""

import html
import os
import sys
import tempfile
import webbrowser
from pathlib import Path

from .arguments import Parser
from .calls import call, daemon_url
from .report import print_json


def dashboard(parser: Parser, words: list[str]) -> None:
    parser.epilog = "The link signs one browser in, within 5 minutes, with your token's project and role."
    parser.add_argument("--no-open", action="store_true", help="only print the link")
    parser.add_json()
    options = parser.parse_args(words)
    url = f"{daemon_url()}/#ticket={call('POST', '/dashboard/tickets')['ticket']}"
    print_json({"url": url}) if options.json else print(url)
    has_a_screen = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
    if has_a_screen and not (options.no_open or options.json):
        # Through a file, as other users can read a browser's arguments.
        with tempfile.NamedTemporaryFile("w", prefix="hutch-", suffix=".html", delete=False) as page:
            page.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">')
        webbrowser.open(Path(page.name).as_uri())
