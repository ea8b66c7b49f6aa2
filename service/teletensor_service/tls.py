"""The server's certificate files, which both protocols use."""

import ssl
from dataclasses import dataclass
from pathlib import Path


class TlsError(Exception):
    """The message names the flag and the cause."""


def _refuse_password() -> str:
    raise TlsError("--tls-key is encrypted; give a copy without a password")


@dataclass(frozen=True)
class Tls:
    cert: Path
    key: Path
    # With it, every client needs a certificate that it has signed.
    client_ca: Path | None

    def check(self) -> None:
        """gRPC would only fail to bind, and not say why."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        flags = "--tls-cert and --tls-key must be a PEM certificate and its key"
        try:
            context.load_cert_chain(self.cert, self.key, _refuse_password)
            flags = "--tls-client-ca must be a PEM certificate"
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            raise TlsError(f"{flags}: {getattr(error, 'reason', None) or error.strerror}") from None
