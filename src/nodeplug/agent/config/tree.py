"""A document as a tree that keeps each scalar's spelling and line, and the limits on its size.

The usual loaders turn the USB IDs 0403 and 1e10 into the numbers 259 and 10000000000.0. Here every
scalar stays text, and the setting that it belongs to decides what it means.
"""

from dataclasses import dataclass
from typing import TypeAlias

from nodeplug.agent.config.problems import Mistake, Place

MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded


@dataclass(frozen=True, slots=True)
class Scalar:
    place: Place
    text: str
    quoted: bool = False


@dataclass(frozen=True, slots=True)
class Items:
    place: Place
    items: "list[Node]"


@dataclass(frozen=True, slots=True)
class Pairs:
    place: Place
    pairs: "list[tuple[Scalar, Node]]"


Node: TypeAlias = Scalar | Items | Pairs


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and not node.quoted and node.text.lower() in ("", "~", "null")


def is_empty(node: Node) -> bool:
    """As a template leaves a value whose variable is unset."""
    if isinstance(node, Scalar):
        return is_null(node) or not node.text.strip()
    return isinstance(node, Items) and not node.items


def too_deep(place: Place) -> Mistake:
    return Mistake(place, f"it nests more than {MAX_DEPTH} levels deep", "check its brackets")


def too_many(place: Place) -> Mistake:
    return Mistake(
        place,
        f"it holds more than {MAX_VALUES:,} keys and values, with any aliases expanded",
        "use globs and count instead of listing every device",
    )
