"""Methods that were meant to be hooks, and would never be called."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from nodeplug.model.errors import DriverError
from nodeplug.plugin.hooks.driver import Driver

_OURS = "nodeplug.plugin."  # where Driver is, and any subclass that adds hooks


def refuse_slips(driver: Driver) -> None:
    """Raise DriverError for an unused method with nearly a hook's name, and its parameters."""
    kind = type(driver)
    ours = next(base for base in kind.__mro__ if base.__module__.startswith(_OURS))
    hooks, own = _methods(ours), _methods(kind)
    used = {name for by, each in own.items() for name in _names(_code(each)) if name != by}
    unwritten = [n for n in hooks if own.get(n) is hooks[n] and n[0] != "_" and n != "rescan"]
    for name in sorted(own.keys() - hooks.keys() - used):
        for hook in unwritten if name[0] != "_" else ():
            if _is_slip(name, hook) and _fits(driver, name, hook):
                raise DriverError(
                    f"{kind.__name__}.{name} is not a hook, so nodeplug never calls it",
                    f"rename it to {hook}, or begin its name with '_' if it is your own",
                )


def _methods(kind: type) -> dict[str, Any]:
    members = {name: getattr(kind, name, None) for name in dir(kind)}
    return {name: member for name, member in members.items() if hasattr(member, "__code__")}


def _code(method: Any) -> CodeType:
    code: CodeType = getattr(inspect.unwrap(method), "__code__", method.__code__)
    return code


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_slip(name: str, hook: str) -> bool:
    """Apart from case and '_': one letter more, less or other, or two that are swapped."""
    a, b = name.lower().replace("_", ""), hook
    while a and a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]


def _fits(driver: Driver, name: str, hook: str) -> bool:
    signature = inspect.signature(getattr(driver, name))
    given = list(signature.parameters)
    wanted = list(inspect.signature(getattr(driver, hook)).parameters)
    try:
        signature.bind(*wanted)
    except TypeError:
        return False
    if wanted and given[: len(wanted)] == wanted:
        return True
    # With another first letter it is mostly another word, such as `preset`.
    return len(given) == len(wanted) and name[0].lower() == hook[0]
