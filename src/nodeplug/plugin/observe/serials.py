"""Keeping serial numbers off the listener, which any pod can reach.

A good device ID outlasts a replug, so it often holds a serial number, and nothing says so. An ID
is therefore shown only if its form has no room for one.
"""

import re
from collections.abc import Iterable

from nodeplug.model.devices import Device
from nodeplug.model.names import digest

_WORD = r"(?:[a-z]+[A-Z]*[0-9]{0,3}|[0-9]{1,3})"
_PLAIN = re.compile(rf"(?!(?:[^0-9]*[0-9]){{8}}){_WORD}(?:[-_.#/]{_WORD})*")  # gpu-0, 1-1.2#3
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7](?:#[0-9]+)?")
_HASH_DIGITS = 8  # too few to find the serial number again by trying them all


def public_id(device: Device) -> str:
    serials = (str(value) for name, value in device.attributes.items() if "serial" in name.lower())
    is_plain = _PLAIN.fullmatch(device.id) or _PCI_ADDRESS.fullmatch(device.id)
    if is_plain and not any(serial and serial in device.id for serial in serials):
        return device.id
    return f"sha256:{digest(device.id)[:_HASH_DIGITS]}"


def with_public_ids(text: str, devices: Iterable[Device]) -> str:
    if not (hidden := {device.id: public_id(device) for device in devices if device.id in text}):
        return text
    longest_first = "|".join(map(re.escape, sorted(hidden, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{longest_first})(?!\w)", lambda found: hidden[found[0]], text)
