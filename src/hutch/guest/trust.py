"""Has the sandbox's programs trust more certificate authorities, beside the public ones."""

import contextlib
import os

from .system import PRIVATE, RUN, read_file, write_file

ROOTS = "roots.pem"
_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
# What distributions make the bundle from again.
_SOURCES = ("/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors")
_ADDED = f"{RUN}/certificates.pem"
# For programs that would otherwise use a bundle of their own.
_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "AWS_CA_BUNDLE", "CONDA_SSL_VERIFY"),
    *("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "HTTPLIB2_CA_CERTS"),
)


class Trust:
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._certificates = ""

    def add(self, certificates: str, image_env: dict[str, str]) -> None:
        if certificates == self._certificates:
            return
        self._certificates = certificates
        system = next(filter(os.path.isfile, _BUNDLES), _BUNDLES[0])
        self.variables = dict.fromkeys(_VARIABLES, system) | {"NODE_EXTRA_CA_CERTS": _ADDED}
        sources = [directory for directory in _SOURCES if not _on_a_mount(directory)]
        for directory in (os.path.dirname(system), *{_SOURCES[0]}.intersection(sources)):
            with contextlib.suppress(OSError):
                os.makedirs(directory, exist_ok=True)
        for path in (_ADDED, *(f"{directory}/hutch.crt" for directory in sources)):
            if read_file(path) != certificates:
                write_file(path, certificates)
        # An image that names bundles of its own keeps them.
        own = {name: image_env[name] for name in self.variables if os.path.isfile(image_env.get(name, ""))}
        self.variables |= own
        for bundle in {system, *own.values()}:
            if certificates not in (trusted := read_file(bundle) or read_file(f"{PRIVATE}/{ROOTS}")):
                write_file(bundle, f"{trusted.rstrip()}\n{certificates}")


def _on_a_mount(path: str) -> bool:
    return path != "/" and (os.path.ismount(path) or _on_a_mount(os.path.dirname(path)))
