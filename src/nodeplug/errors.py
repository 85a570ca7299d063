"""Errors, split by whose fault they are, and the reasons why a plugin is not ready."""

from typing import Literal, NamedTuple

FIX_LABEL = "Fix: "


def with_fix(cause: str, fix: str) -> str:
    """How a cause and its fix are written on one line, wherever they are."""
    return f"{cause.rstrip('.')}. {FIX_LABEL}{fix}" if fix else cause


class Reason(NamedTuple):
    """Why a plugin is not ready, or a device is kept back. Code steers by `kind`."""

    kind: Literal[
        "starting",
        "stopping",
        "discovery",  # `discover` has never succeeded; the cause and the fix are its error's
        "empty",  # it succeeded, and found nothing
        "unregistered",  # waiting for the kubelet, or for another instance to go
        "refused",  # by the kubelet
        "slices",
        "runtime",  # a network driver is not connected to NRI
        "settings",
        "slow-hook",
        "unwritable",
        "held",  # by another pod, or perhaps so
        "invalid",  # what `discover` yielded breaks a rule
        "cdi",  # the container runtime would not apply it
    ]
    cause: str
    fix: str = ""
    effect: str = ""  # what the cause prevents, if it does not say so itself

    def __str__(self) -> str:
        return with_fix(f"{self.effect}: {self.cause}" if self.effect else self.cause, self.fix)


class NodeplugError(Exception):
    """A failure that is understood: it states a cause and a fix, and needs no traceback."""

    def __init__(self, cause: str | BaseException, fix: str = "") -> None:
        self.cause = str(cause)
        self.fix = fix
        super().__init__(self.cause, fix)

    def __str__(self) -> str:
        return with_fix(self.cause, self.fix)


class ConfigError(NodeplugError):
    """The operator's flags, configuration or directories are wrong."""


class DriverError(NodeplugError):
    """The driver's code broke a contract of the SDK."""


class PrepareError(NodeplugError):
    """Raise it from a hook to refuse a request. The pod's owner sees the message."""


class TemporaryError(PrepareError):
    """Raise it from a hook to have that hook called again, for as long as it has time."""


class ServeError(NodeplugError):
    """Serving failed beyond repair, and has stopped."""
