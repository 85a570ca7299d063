"""Kubernetes' rules for names, and the DRA name of a device."""

import hashlib
import re

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_DNS_LABEL = re.compile(_LABEL)
_DNS_SUBDOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_NAME_PART = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?")
_QUOTA_PREFIX = "requests."
_CDI_KIND_PART = r"[A-Za-z](?:[A-Za-z0-9_.-]*[A-Za-z0-9])?"
CDI_KIND = re.compile(f"{_CDI_KIND_PART}/{_CDI_KIND_PART}")
CDI_DEVICE = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_.:-]*[A-Za-z0-9])?")


def is_dns_label(name: str) -> bool:
    return len(name) <= 63 and _DNS_LABEL.fullmatch(name) is not None


def is_dns_subdomain(name: str) -> bool:
    return len(name) <= 253 and _DNS_SUBDOMAIN.fullmatch(name) is not None


def is_cdi_name(name: str) -> bool:
    kind, _, device = name.partition("=")
    return bool(CDI_KIND.fullmatch(kind) and CDI_DEVICE.fullmatch(device))


def full_name(resource: str, domain: str) -> str:
    """`domain/name`, unless the resource has a domain of its own."""
    return resource if "/" in resource else f"{domain}/{resource}"


def resource_name_problem(name: str) -> str | None:
    """Say why `domain/name` is not a valid extended resource, or None if it is one."""
    domain, slash, part = name.partition("/")
    if not slash:
        return "it has no domain"
    if "kubernetes.io/" in name or name.startswith(_QUOTA_PREFIX):
        return "Kubernetes reserves that domain"
    if not is_dns_subdomain(_QUOTA_PREFIX + domain):
        return "the domain must be a lower-case DNS name of at most 244 characters"
    if len(part) > 63 or not _NAME_PART.fullmatch(part):
        return (
            "the part after the domain must be 1 to 63 letters, digits, '-', '_' or '.', "
            "starting and ending with a letter or digit"
        )
    return None


def dra_name(device_id: str) -> str:
    """The device's name in a ResourceSlice: its ID, or a readable part of it plus a hash.

    The scheduler remembers devices by this name, so the scheme can never change.
    """
    if is_dns_label(device_id):
        return device_id
    readable = re.sub(r"[^a-z0-9]+", "-", device_id.lower())[:46].strip("-")
    return f"{readable}-{digest(device_id)}" if readable else digest(device_id)


def digest(text: str) -> str:
    """Sixteen hex digits that stand for `text` in names."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
