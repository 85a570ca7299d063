"""How to reach the API server: its address, TLS, and the header that says who we are."""

import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

# Gives the Authorization header, or "". Its argument is the one that was just refused, if any.
Authorize = Callable[[str], Awaitable[str]]


class CredentialError(Exception):
    """A token cannot be had just now."""


@dataclass(frozen=True)
class Connection:
    server: str
    tls: ssl.SSLContext | None
    authorize: Authorize
    namespace: str = "default"  # of the kubeconfig's context

    def __post_init__(self) -> None:
        """Trust what kubectl trusts, on every Python.

        From 3.13 Python refuses a CA without key usage, as `openssl req -x509` makes them. Before
        that it refuses an intermediate CA without its root.
        """
        if self.tls:
            self.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
            self.tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN


def bearer(token: str) -> str:
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise CredentialError("the token is empty, or is not one line of ASCII")
    return f"Bearer {token}"


def token_file(path: Path) -> Authorize:
    """The file is read for each request, since the kubelet replaces it every hour or so."""

    async def authorize(refused: str) -> str:
        try:
            return bearer(path.read_text())
        except (OSError, ValueError) as error:
            raise CredentialError(f"cannot read the token: {error}") from None

    return authorize
