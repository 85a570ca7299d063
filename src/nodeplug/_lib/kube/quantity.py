"""Kubernetes quantities, such as `80Gi` and `500m`, as exact numbers."""

import math
import re
from fractions import Fraction

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE]?))",
    re.ASCII,
)
_OF_ANY_SIZE = re.compile(r"(-?\d++(?:\.\d++)?(?:e-?\d++)?)([KMGTPE]i|[numkMGTPE]?)", re.ASCII)
_LARGEST = 2**63 - 1


def parse_quantity(quantity: object) -> Fraction:
    """The value, rounded up to a billionth as the API server does."""
    match = _QUANTITY.fullmatch(str(quantity)) if isinstance(quantity, str | int | float) else None
    if not match:
        raise ValueError(f"{quantity!r} is not a quantity such as 8, '80Gi' or '500m'")
    number, exponent, suffix = match.groups()
    scale = _BINARY.get(suffix) or Fraction(10) ** (int(exponent) if exponent else _DECIMAL[suffix])
    value = Fraction(number) * scale
    rounded = Fraction(math.ceil(abs(value) * 10**9), 10**9)
    return -rounded if value < 0 else rounded


def capped_quantity(quantity: object) -> Fraction:
    """For what an API server has stored, which may have any number of digits. At most 2**63 - 1."""
    try:
        value: Fraction | float = parse_quantity(quantity)
    except ValueError:
        if not (match := _OF_ANY_SIZE.fullmatch(str(quantity))):
            raise
        value = float(match[1]) * (_BINARY.get(match[2]) or 10.0 ** _DECIMAL[match[2]])
    return Fraction(max(-_LARGEST, min(value, _LARGEST)))


def format_quantity(value: Fraction, like: str = "1Ki") -> str:
    """As the API server spells it: 1024Mi is 1Gi, and 0.5 is 500m.

    That is the largest suffix that needs no fraction, of the family that `like` has.
    """
    if not value:
        return "0"
    if like.endswith("i") and value.denominator == 1 and abs(value) >= 1024:
        suffix = next((s for s in reversed(_BINARY) if value % _BINARY[s] == 0), "")
        return f"{value // _BINARY.get(suffix, 1)}{suffix}"
    nanos = math.ceil(value * 10**9)
    suffix = next(s for s in reversed(_DECIMAL) if nanos % 10 ** (_DECIMAL[s] + 9) == 0)
    exponent = _DECIMAL[suffix]
    if exponent and re.search(r"[eE][-+]?\d+$", like):
        suffix = f"e{exponent}"
    return f"{nanos // 10 ** (exponent + 9)}{suffix}"
