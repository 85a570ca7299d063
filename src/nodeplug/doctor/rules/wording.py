"""All that rules look for in a message, beyond the catalogue. Saved facts keep just these words."""

import re

from nodeplug.doctor.messages import excerpt, explain

_RESOURCE = r"([\w.-]{1,253}/[\w.-]{0,252}\w)"

# As containerd and CRI-O put it.
NO_HANDLER = re.compile(r'no runtime for "?([\w.-]+)"? is configured|runtime handler "?([\w.-]+)')
# The kubelet's words, then containerd's and CRI-O's.
NO_IMAGE = re.compile(
    r"Back-off pulling image|ErrImagePull|pull policy of Never|failed to pull and unpack image"
    r"|initializing source docker://"
)
SELECTOR_FAILED = re.compile(r"\bCEL\b")
INSUFFICIENT = re.compile(f"Insufficient {_RESOURCE}")
UNAVAILABLE = re.compile(f"devices unavailable for {_RESOURCE}")

_ALL = NO_HANDLER, NO_IMAGE, SELECTOR_FAILED, INSUFFICIENT, UNAVAILABLE


def matched(message: str) -> str:
    """Its parts that some rule goes by."""
    spans = [found.span() for pattern in _ALL for found in pattern.finditer(message)]
    known = explain(message)
    return excerpt(message, spans + (known.spans(message) if known else []))
