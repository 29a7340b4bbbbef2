"""Turns `[network]` of `hutch.toml` into what the egress process and guests are told."""

from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from ..host.config import Network
from ..host.durable import kept
from ..models.errors import HostError
from .authority import new_authority
from .orders import Settings


def egress_settings(network: Network, authority: Path) -> Settings:
    return {
        "resolvers": network.resolvers,
        "proxy": network.proxy,
        "no_proxy": network.no_proxy,
        "mirrors": network.mirrors,
        "certificates": owners_certificates(network),
        "authority": kept(authority, new_authority) + "\n",
    }


def owners_certificates(network: Network) -> str:
    """Certificates alone, whatever else the files hold: guests get them."""
    found = []
    for path in network.ca_files:
        try:
            found += x509.load_pem_x509_certificates(Path(path).read_bytes())
        except OSError as error:
            raise HostError(f"network.ca_files: cannot read {path}: {error.strerror}.") from None
        except ValueError:
            advice = "If it is DER, convert it with `openssl x509 -inform der`."
            raise HostError(f"network.ca_files: {path} has no certificate in PEM. {advice}") from None
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in found)
