"""Every check, in the order in which they run. Their IDs are public and never change.

A module holds one subject, and its checks run in the order of their definitions.
"""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from nodeplug.check.checks import (
    claims,
    containers,
    device_plugin,
    hardware,
    idleness,
    kubelet_faults,
    manifests,
    odd_claims,
    restarts,
    slices,
    start,
    transport,
)
from nodeplug.check.definition import Check
from nodeplug.check.errors import UsageError

# Quick and harmless ones come first.
_MODULES = (
    start,
    device_plugin,
    claims,
    containers,
    odd_claims,
    transport,
    slices,
    kubelet_faults,
    restarts,
    idleness,
    hardware,
    manifests,  # late, since its classes and taints stay
)
_DEFINED = [
    check
    for module in _MODULES
    for value in vars(module).values()
    for check in (value if isinstance(value, tuple) else [value])
    if isinstance(check, Check)
]
CHECKS = tuple(sorted(_DEFINED, key=lambda check: (not check.at_start, check is start.complete)))
# No other check means anything without these, so they run even if they are not selected.
GATES = (start.registers, start.lists_devices)


def select(only: Sequence[str], skip: Sequence[str]) -> list[Check]:
    """Each name is an ID, a group such as `dra`, a glob, or several with commas between."""
    wanted = _matching(only) if only else {check.id for check in CHECKS}
    wanted -= _matching(skip)
    if not wanted:
        raise UsageError(
            "every check is skipped", "skip fewer; `nodeplug check --list` has them all"
        )
    return [check for check in CHECKS if check.id in wanted]


def _matching(names: Sequence[str]) -> set[str]:
    ids = [check.id for check in CHECKS]
    found: set[str] = set()
    for name in filter(None, (part.strip() for text in names for part in text.split(","))):
        if not (matches := {i for i in ids if fnmatchcase(i, name) or i.startswith(f"{name}.")}):
            guess = "".join(f"did you mean {i}? " for i in difflib.get_close_matches(name, ids, 1))
            raise UsageError(f"no check is called {name!r}", f"{guess}See `nodeplug check --list`")
        found |= matches
    return found
