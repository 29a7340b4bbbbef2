"""The certificate of a listener. Any that is not on loopback has one."""

import ipaddress
import json
import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from ..home import Home
from ..host import programs
from ..host.config import Config, Listener
from ..host.durable import write_durably
from ..models.errors import HostError
from ..network.authority import certificate_of, self_signed


@dataclass(frozen=True)
class Tls:
    context: ssl.SSLContext
    ends: datetime


def tls_for(listener: socket.socket | None, settings: Listener, config: Config, home: Home) -> Tls | None:
    if settings.tls_certificate:
        certificate, key = Path(settings.tls_certificate), Path(settings.tls_key or settings.tls_certificate)
    elif listener and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        _renew(config, home)
        certificate, key = home.certificate, home.certificate_key
    else:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
        return Tls(context, x509.load_pem_x509_certificate(certificate.read_bytes()).not_valid_after_utc)
    except (OSError, ValueError) as error:
        files = f"{certificate} and {key} are" if key != certificate else f"No tls_key is set, and {certificate} is"
        raise HostError(f"{files} not a certificate and its key, in PEM: {error}") from error


def _renew(config: Config, home: Home) -> None:
    """Only if it has ended or lacks a name from the settings, since every client needs a copy."""
    previews = (config.previews.url or "//*.localhost").split("/")[2].partition(":")[0]
    wanted = {*config.server.tls_names, config.server.host, previews} - {"0.0.0.0", "::", ""}
    if home.certificate.exists() and home.certificate_key.exists():
        has = x509.load_pem_x509_certificate(home.certificate.read_bytes())
        names = {str(name.value) for name in has.extensions.get_extension_for_class(x509.SubjectAlternativeName).value}
        if wanted <= names and has.not_valid_after_utc > datetime.now(UTC):
            return
    links = json.loads(programs.run("ip", "-json", "address"))
    own = {each["local"] for link in links for each in link["addr_info"] if each["scope"] != "link"}
    pem = self_signed(sorted({*wanted, *own, "localhost", socket.gethostname()}))
    home.certificate.unlink(missing_ok=True)
    write_durably(home.certificate_key, pem.removesuffix(certificate_of(pem)))
    write_durably(home.certificate, certificate_of(pem))
