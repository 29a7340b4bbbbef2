"""Has the daemon's own downloads use the owner's proxy and certificates."""

import contextlib
import http.client
import ssl
import urllib.request

from .config import Network

# Python's own idea of where they are depends on how it was built, and on variables that a daemon clears.
_SYSTEM = "/etc/ssl/certs/ca-certificates.crt"


def configure(network: Network) -> None:
    proxies = dict.fromkeys(("http", "https"), network.proxy) if network.proxy else None
    urllib.request.install_opener(urllib.request.build_opener(urllib.request.ProxyHandler(proxies), _Https(network)))


class _Https(urllib.request.HTTPSHandler):
    """It loads them at each use, so that a start does not wait for that."""

    def __init__(self, network: Network) -> None:
        super().__init__(context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        self._files = [_SYSTEM, *network.ca_files]

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        context = ssl.create_default_context()
        for file in self._files:
            with contextlib.suppress(FileNotFoundError):
                context.load_verify_locations(file)
        return self.do_open(http.client.HTTPSConnection, request, context=context)
