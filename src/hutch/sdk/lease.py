"""Keeps a sandbox alive for as long as this process is."""

import threading

from ..models.errors import HutchError, NotFoundError, NotRunningError
from .client import blocking_client
from .drive import drive
from .endpoint import Endpoint

LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 6


def keep_renewing(endpoint: Endpoint, path: str, seconds: float) -> threading.Event:
    """Until the event is set. On a thread, so that neither a long computation nor a blocked event loop ends it."""
    stop = threading.Event()

    def renew() -> None:
        while not stop.wait(seconds / _RENEWALS_PER_LEASE):
            try:
                drive(blocking_client(endpoint).call("PUT", f"{path}/lease", {"lease": seconds}, patience=0))
            except NotFoundError, NotRunningError:
                return
            except HutchError:  # The daemon is away, and grants a whole lease when it returns.
                pass

    threading.Thread(target=renew, name="hutch-lease", daemon=True).start()
    return stop
