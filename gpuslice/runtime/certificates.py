"""Self-signed certificates."""

import ipaddress
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_CLOCK_SKEW = timedelta(hours=1)


class KeyPair(NamedTuple):
    """A certificate and its key, both as PEM."""

    certificate: bytes
    key: bytes

    def life_left(self, hosts: Iterable[str], now: datetime) -> timedelta:
        """Returns how long it can serve these hosts: none if it is damaged or lacks one."""
        try:
            certificate = x509.load_pem_x509_certificate(self.certificate)
            key = serialization.load_pem_private_key(self.key, None)
            named = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        except (ValueError, TypeError, x509.ExtensionNotFound):
            return timedelta(0)
        usable = key.public_key() == certificate.public_key() and all(
            _general_name(host) in named.value for host in hosts
        )
        return max(certificate.not_valid_after_utc - now, timedelta(0)) if usable else timedelta(0)


def issue(
    hosts: Iterable[str], now: datetime, lifetime: timedelta, *, for_clients_too: bool = False
) -> KeyPair:
    uses = [ExtendedKeyUsageOID.SERVER_AUTH]
    if for_clients_too:
        uses.append(ExtendedKeyUsageOID.CLIENT_AUTH)
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    # Clients find a trusted certificate by its subject, and may trust two of ours at once.
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"gpuslice-{serial:x}")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), serial)
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .sign(key, hashes.SHA256())
    )
    # The API server cannot sign tokens with an elliptic key in PKCS #8.
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    return KeyPair(
        certificate.public_bytes(pem),
        key.private_bytes(pem, form, serialization.NoEncryption()),
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
