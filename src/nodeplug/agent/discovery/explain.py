"""Why each selector matched or missed."""

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from nodeplug._lib.host.files import resolve, under
from nodeplug._lib.host.layout import CDI_DIRECTORIES
from nodeplug._lib.host.sysfs import BusDevice
from nodeplug._text import encodable
from nodeplug.agent import globs
from nodeplug.agent.config.settings import Group, Match, PathEntry, ResourceEntry, Selector
from nodeplug.agent.discovery.hardware import is_root_hub, mismatches, values_of
from nodeplug.agent.discovery.paths import usable
from nodeplug.agent.discovery.units import Host

_NEAREST = 3


@dataclass(frozen=True)
class Explanation:
    """reason: why nothing matched. warning: a likely mistake, whether or not something did."""

    selector: str
    place: str
    matches: Sequence[str]
    reason: str = ""
    nearest: Sequence[str] = ()
    warning: str = ""


def explain(resource: ResourceEntry, host: Host) -> Iterator[Explanation]:
    for group in resource.groups:
        for entry in group.paths:
            yield _explain_path(entry, host)
        for selector in (*group.usb, *group.match):
            yield _explain_selector(selector, group, host)
        for pattern in group.cdi:
            yield _explain_cdi(pattern, group, host)


def describe(hardware: BusDevice) -> str:
    title = f" ({hardware.title})" if hardware.title else ""
    ids = f"{hardware.vendor}:{hardware.product} at " if hardware.vendor else ""
    return f"{ids}{hardware.name}{title}"


def _explain_path(entry: PathEntry, host: Host) -> Explanation:
    if found := globs.expand(host.root, entry.path):
        matches = usable(found)
        warning = ""
        if left_out := sorted(set(found) - set(matches)):
            warning = f"{encodable(left_out[0])} is left out: it is not UTF-8. Fix: rename it"
        reason = "" if matches else "no name that matches is UTF-8"
        return Explanation(str(entry), str(entry.place), matches, reason, warning=warning)
    # Find the deepest directory that the pattern does reach.
    directory, name = posixpath.split(entry.path)
    while directory != "/" and not globs.expand(host.root, directory):
        directory, name = posixpath.split(directory)
    nearest = _similar(name, usable(globs.expand(host.root, posixpath.join(directory, "*"))))
    missing = posixpath.join(directory, name)
    if not globs.is_literal(missing):
        reason = f"nothing in {directory} matches {name}"
    elif os.path.islink(under(host.root, resolve(host.root, directory)) / name):
        reason = f"{missing} is a link to nothing"
    else:
        reason = f"{missing} does not exist"
    reason += "; it is optional" if entry.optional else ""
    return Explanation(str(entry), str(entry.place), (), reason, nearest)


def _similar(name: str, paths: Sequence[str]) -> list[str]:
    """The paths whose base name starts most like `name`."""

    def shared(path: str) -> int:
        pairs = zip(name.lower(), posixpath.basename(path).lower(), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    least = max(3, len(name.rstrip("*?0123456789")) // 2 + 1)
    close = [path for path in paths if shared(path) >= least]
    return sorted(close, key=shared, reverse=True)[:_NEAREST]


def _explain_cdi(pattern: str, group: Group, host: Host) -> Explanation:
    specs, kind = host.specs, pattern.partition("=")[0]
    chosen, matches = specs.choose(group.cdi), []
    for device in specs.matching(pattern):
        instead = next(other for other in chosen if other.overlaps(device))
        name, other = (each.name.removeprefix(f"{kind}=") for each in (device, instead))
        matches.append(name if name == other else f"{name} (left out: it overlaps {other})")
    matches.sort(key=lambda match: "(" in match)
    reason, nearest, warning = "", [], ""
    if kind not in specs.kinds:
        reason = f"no spec in {' or '.join(map(str, CDI_DIRECTORIES))} has the kind {kind}"
        nearest = [f"{other}=*" for other in specs.kinds if is_a_vendors(other)]
    elif not matches:
        reason = f"no device of {kind} has such a name"
        nearest = [f"{kind}={name}" for name in specs.kinds[kind]]
    if specs.errors:
        warning = f"a runtime ignores {specs.errors[0]}. Fix: correct or remove the file"
    place = str(group.place)
    return Explanation(f"cdi {pattern}", place, matches, reason, nearest[:_NEAREST], warning)


def is_a_vendors(kind: str) -> bool:
    """Not one that a Kubernetes plugin writes for the pods that it serves."""
    return not kind.startswith("k8s.") and not kind.endswith("/claim")


def _explain_selector(selector: Selector, group: Group, host: Host) -> Explanation:
    bus = selector.bus if isinstance(selector, Match) else "usb"
    seen = [h for h in host.devices(bus) if not (group.match and is_root_hub(h))]
    wanted = selector.wanted()
    found = [hardware for hardware in seen if not mismatches(wanted, hardware)]
    warning = _decimal_reading(selector, seen)
    nameless = [h for h in found if group.identity == "serial" and not h.serial.strip()]
    if nameless and not warning:
        warning = (
            f"{describe(nameless[0])} has no serial number, so it is not offered. "
            "Fix: use 'identity: port'"
        )
    unnumbered = [h for h in found if group.usb and not h.usb_node]
    if unnumbered and not warning:
        warning = f"{describe(unnumbered[0])} is not offered: sysfs gives no busnum and devnum"
    hidden = any(h.parent for h in seen) and not any(h.parent_interfaces for h in seen)
    if "parentInterface" in wanted and hidden and not warning:
        warning = (
            "no parent shows a network interface; a pod's own /sys hides the host's. "
            "Fix: mount the host's /sys, or use parent"
        )
    reason, nearest = "", []
    if not seen:
        reason = f"/sys/bus/{bus}/devices shows no {bus.upper()} device"
    elif not found:
        reason = f"none of the {len(seen)} {bus.upper()} devices matches"
        if len(seen) == 1:
            reason = f"the only {bus.upper()} device does not match"
        ranked = sorted(seen, key=lambda hardware: _distance(wanted, hardware))
        nearest = [_differences(wanted, hardware) for hardware in ranked[:_NEAREST]]
    matches = [describe(hardware) for hardware in found]
    return Explanation(str(selector), str(selector.place), matches, reason, nearest, warning)


def _distance(wanted: Mapping[str, str], hardware: BusDevice) -> tuple[bool, int, int]:
    """Hardware that has another value for a fact is nearer than hardware that has none."""
    differing = mismatches(wanted, hardware)
    return is_root_hub(hardware), len(differing), sum(not values_of(hardware, f) for f in differing)


def _differences(wanted: Mapping[str, str], hardware: BusDevice) -> str:
    differences = (
        f"{fact} is {' and '.join(values_of(hardware, fact)) or 'none'}"
        for fact in mismatches(wanted, hardware)
    )
    return f"{describe(hardware)}: {', '.join(differences)}"


def _decimal_reading(selector: Selector, seen: Sequence[BusDevice]) -> str:
    """generic-device-plugin reads bare digits in a file as decimal, and a file may rely on it."""
    ids = {"vendor": selector.vendor, "product": selector.product}
    decimal = {fact: value.as_decimal for fact, value in ids.items() if value}
    for hardware in seen:
        differing = mismatches(selector.wanted(), hardware)
        if differing and all(decimal.get(f) in values_of(hardware, f) for f in differing):
            fixes = " and ".join(f'{fact}: "{decimal[fact]}"' for fact in differing)
            return (
                f"the digits of {' and '.join(differing)} are read as hex, but as decimal they "
                f"would match {describe(hardware)}. Fix: if you mean that device, write {fixes}"
            )
    return ""
