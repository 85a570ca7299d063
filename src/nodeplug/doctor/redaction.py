"""Make foreign text safe to show and to share: no credentials, no control characters."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from nodeplug._text import printable
from nodeplug.doctor.facts import Fact, Facts

F = TypeVar("F", bound=Fact)

MARK = "[redacted]"
_LONGEST = 1000

_PASSWORD = r"pass(?:w(?:or)?d|phrase)"
_LABEL = (
    rf"(?:token|{_PASSWORD}|secret|credential|[a-z][-_]?key(?:[-_]?data)?)(?:s|_\w{{1,30}})?"
    r"|authorization|auth|cookie|_pass|\bpwd"
)
_VALUE = r"""\[?b?(?:\\*"[^"]*|'[^']*)|(?:(?:Bearer|Basic|Token) +)?[^\s"',;&]+"""
# Group 1 of each is kept, and the rest of the match goes.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"()-----BEGIN [A-Z ]{0,30}KEY-----.*?(?:-----END [A-Z ]{0,30}KEY-----|$)",
        r"()\beyJ[\w-]{8,}(?:\.[\w-]*){0,2}",  # a JSON web token
        r"()\bLS0tLS1CRUdJTi[\w+/=]*",  # PEM in base64, as kubeconfigs hold it
        r"()\b[a-z0-9]{6}\.[a-z0-9]{16}\b(?![./-]\w)",  # a bootstrap token
        r"(\bBearer +)[\w.~+/=-]{8,}",
        r"()\bgh[opsur]_\w{20,}",  # GitHub's tokens
        r"(://)(?:[^\s/@]{1,500}|[\w.-]{1,100}:(?!\d{1,5}/)[^\s@]{1,500})(?=@)",
        r"([?&](?:sig|[\w-]{0,20}signature)=)[^\s&\"']+",
        rf"""({_PASSWORD}: )\w[^\n"',;:]*""",
        rf"""((?:{_LABEL}|\bkey(?=\\*["']?=))\\{{0,8}}["']? *(?:=>|[=:])[ \t]*)(?:{_VALUE})""",
        rf"""(--[\w-]{{0,40}}(?:{_LABEL})(?:["'],)? +)(?:{_VALUE})""",
    )
]
_CDI_NAME = re.compile(r"[\w.-]+/[\w.-]+=[\w.:-]+")


def redact(text: str) -> str:
    if _CDI_NAME.fullmatch(text):  # as in example.com/yubikey=a, which rules have to compare
        return text
    for secret in _SECRETS:
        text = secret.sub(rf"\1{MARK}", text)
    return text


def clean(text: str) -> str:
    """One line of bounded length, without anything that looks like a credential."""
    text = printable(redact(text[: 2 * _LONGEST]))
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def cleaned(facts: Facts) -> Facts:
    """The same facts, with every string in them cleaned."""
    return _with_strings(facts, functools.cache(clean))


def bounded(fact: F) -> F:
    """With no more of each string than `clean` reads. Raises if a field has the wrong type."""
    return _with_strings(fact, lambda text: text[: 2 * _LONGEST])


def _with_strings(fact: F, change: Callable[[str], str]) -> F:
    return msgspec.convert(_change_all(msgspec.to_builtins(fact), change), type(fact))


def _change_all(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): _change_all(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_change_all(item, change) for item in value]
    return value
