"""Make foreign text safe to show and to share: no credentials, no control characters."""

import re
from typing import Any

import msgspec

from nodeplug.doctor.facts import Facts
from nodeplug.model.text import printable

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
    return msgspec.convert(_clean_all(msgspec.to_builtins(facts), {}), Facts)


def _clean_all(value: Any, done: dict[str, str]) -> Any:
    if isinstance(value, str):
        if value not in done:
            done[value] = clean(value)
        return done[value]
    if isinstance(value, dict):
        return {_clean_all(key, done): _clean_all(item, done) for key, item in value.items()}
    if isinstance(value, list):
        return [_clean_all(item, done) for item in value]
    return value
