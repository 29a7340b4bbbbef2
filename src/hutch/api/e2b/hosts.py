"""`get_host(port)`: the names `PORT-ID` among the previews."""

import re
import time

from ...network.http_relay import Answer
from ...sandboxes.previews import Ticket
from ...sandboxes.service import Sandboxes
from .credentials import TRAFFIC, traffic_holder
from .notes import made_for_e2b, notes_of

_LABEL = re.compile(r"([1-9]\d{0,4})-([0-9a-f]{16})", re.ASCII)
_LONGEST_CONNECTION = 86400


def ticket(sandboxes: Sandboxes, label: str, shown: bytes) -> Ticket | None:
    """None unless the label is of a sandbox of this interface's. `shown` is the request's traffic token."""
    parts = _LABEL.fullmatch(label)
    if not parts or int(parts[1]) > 65535 or not (sandbox := sandboxes.directory.get(parts[2])):
        return None
    if not made_for_e2b(sandbox):
        return None
    public = notes_of(sandbox).network.get("allowPublicTraffic", True)
    if not public and not traffic_holder(sandboxes.keyring, parts[2], shown):
        raise Answer(403, f"This sandbox's ports need its traffic access token, in {TRAFFIC.decode()}.")
    return Ticket(sandbox, int(parts[1]), time.time() + _LONGEST_CONNECTION)
