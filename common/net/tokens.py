"""The join token: one line that gives a worker the master's identity and the right to join.

It holds a secret and the public half of the master's key. A TLS trust anchor is only a name and
a public key (RFC 5280, 6.1.1), so the worker can rebuild one, and the token stays short.
"""

import base64
import datetime
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ef21.common.errors import InputError

MASTER_NAME = "ef21-master"
"""The name in the master's certificate, whatever address it is reached by."""

SECRET_BYTES = 16
CURVE = ec.SECP256R1()

_ANCHOR_NAME = "ef21 run"
_PREFIX = "ef21v1-"


@dataclass(frozen=True)
class Token:
    secret: bytes = field(repr=False)
    public_key: ec.EllipticCurvePublicKey

    @classmethod
    def read(cls, text_or_path: str | Path) -> "Token":
        """Take a token's text, or the path of a file that holds it."""
        given = str(text_or_path).strip()
        if given.startswith(_PREFIX):
            return cls._parse(given, "the token")
        try:
            with Path(given).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
                return cls._parse(file.read(1024).strip(), f"the token in {given}")
        except OSError as error:
            # What was given may be a token with its start cut off, which must reach no log.
            shown = given if "/" in given or "." in given else "the value given"
            raise InputError(
                f"{shown} is neither a token, which starts with {_PREFIX}, nor a readable "
                f"token file ({error.strerror})"
            ) from None

    @classmethod
    def _parse(cls, text: str, what: str) -> "Token":
        try:
            data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX))
            key = ec.EllipticCurvePublicKey.from_encoded_point(CURVE, data[SECRET_BYTES:-2])
            token = cls(data[:SECRET_BYTES], key)
            if token.reveal() == text:
                return token
        except ValueError:
            pass
        raise InputError(f"{what} is damaged; copy all of the master's join.token")

    def reveal(self) -> str:
        point = self.public_key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
        body = self.secret + point
        check = zlib.crc32(body).to_bytes(4)[:2]
        return _PREFIX + base64.urlsafe_b64encode(body + check).decode()

    @property
    def authorization(self) -> tuple[str, str]:
        """The metadata that every call carries."""
        return "authorization", f"Bearer {self.secret.hex()}"

    def trust_anchor(self) -> bytes:
        """A root certificate for the master's key. A root's own signature is never checked."""
        return _certificate(_ANCHOR_NAME, self.public_key, ec.generate_private_key(CURVE))


def master_certificate(key: ec.EllipticCurvePrivateKey) -> bytes:
    return _certificate(MASTER_NAME, key.public_key(), key)


def _certificate(
    name: str, public_key: ec.EllipticCurvePublicKey, signer: ec.EllipticCurvePrivateKey
) -> bytes:
    def common_name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    builder = (
        x509.CertificateBuilder()
        .subject_name(common_name(name))
        .issuer_name(common_name(_ANCHOR_NAME))
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        # The key lives as long as its run, and no host's clock needs to be right.
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.BasicConstraints(name == _ANCHOR_NAME, None), critical=True)
    )
    if name == MASTER_NAME:
        names = x509.SubjectAlternativeName([x509.DNSName(name)])
        builder = builder.add_extension(names, critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)
