"""Certificates: those of one installation's authority, which only its sandboxes trust, and the daemon's own."""

import secrets
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ..host import kernel

_USES = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
_USES_OF_AUTHORITIES = ("key_cert_sign", "crl_sign")
_AUTHORITY_DAYS, _SERVER_DAYS = 30 * 365, 90
_OWN_DAYS = 820  # macOS accepts no more than 825.
_KEPT = 1000


def new_authority() -> str:
    """Its key and its certificate, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"Hutch {secrets.token_hex(4)}")
    usage = dict.fromkeys((*_USES, "encipher_only", "decipher_only"), False) | dict.fromkeys(_USES_OF_AUTHORITIES, True)
    certificate = (
        _certificate(name, name, key, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.KeyUsage(**usage), critical=True)
    )
    return _pem(key, certificate.sign(key, hashes.SHA256())).decode()


def self_signed(names: list[str]) -> str:
    """A key and a certificate, in PEM, for those names and addresses. It can vouch for no other."""

    def alternative(name: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ip_address(name))
        except ValueError:
            return x509.DNSName(name)

    key, subject = ec.generate_private_key(ec.SECP256R1()), _name(f"Hutch {secrets.token_hex(4)}")
    certificate = (
        _certificate(subject, subject, key, _OWN_DAYS)
        .add_extension(x509.SubjectAlternativeName(map(alternative, names)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    )
    return _pem(key, certificate.sign(key, hashes.SHA256())).decode()


def certificate_of(authority: str) -> str:
    return authority[authority.index("-----BEGIN CERTIFICATE") :]


class Authority:
    def __init__(self, pem: str) -> None:
        key = serialization.load_pem_private_key(pem.encode(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key, self._subject = key, x509.load_pem_x509_certificate(pem.encode()).subject
        self._contexts: dict[tuple[str, object], ssl.SSLContext] = {}

    def context_for(self, host: str) -> ssl.SSLContext:
        """With which to answer as `host`."""
        if (wanted := (host, datetime.now(UTC).date())) not in self._contexts:
            if len(self._contexts) >= _KEPT:
                self._contexts.clear()
            self._contexts[wanted] = self._issue(host)
        return self._contexts[wanted]

    def _issue(self, host: str) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _certificate(_name(host[:64]), self._subject, key, _SERVER_DAYS)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(kernel.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(_pem(key, certificate.sign(self._key, hashes.SHA256())))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _certificate(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - timedelta(days=1), now + timedelta(days)
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)
