"""`--option NAME=VALUE`: keywords for a driver's constructor, converted by its annotations."""

import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, get_type_hints

from nodeplug.driver import Driver
from nodeplug.errors import ConfigError, DriverError

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_MODULES = r"\b(typing|collections\.abc|pathlib)\."


def construct(driver: Driver | type[Driver], options: Sequence[str]) -> Driver:
    """Of two options with one name, the last counts."""
    if isinstance(driver, Driver):
        if options:
            raise ConfigError(
                "--option is for a constructor, and TARGET names an instance", "name its class"
            )
        return driver
    kind, parameters = driver.__name__, inspect.signature(driver).parameters.values()
    named = {each.name: each for each in parameters if each.kind in _BY_NAME}
    rest = next((each for each in parameters if each.kind is each.VAR_KEYWORD), None)
    keywords = {}
    for option in options:
        name, equals, text = option.partition("=")
        if not (name and equals):
            raise ConfigError(f"--option {option!r} is not NAME=VALUE", "write it like cards=4")
        name = name.replace("-", "_")
        if not (parameter := named.get(name, rest)):
            fix = f"use one of: {', '.join(named)}" if named else "add it to the class's __init__"
            raise ConfigError(f"{kind} has no option {name!r}", fix)
        keywords[name] = _converted(name, text, _type_of(parameter, driver))
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in keywords:
            raise ConfigError(f"{kind} needs the option {name}", f"pass --option {name}=VALUE")
    return driver(**keywords)


def _type_of(parameter: inspect.Parameter, driver: type[Driver]) -> Any:
    """Only this annotation is evaluated: another may name what only a type checker imports."""
    if parameter.annotation is parameter.empty:
        return str if parameter.default in (None, parameter.empty) else type(parameter.default)
    owner = next(base for base in driver.__mro__ if "__init__" in vars(base))
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return get_type_hints(holder, vars(sys.modules[owner.__module__]), None, True)["it"]
    except NameError as error:
        raise DriverError(
            f"the type of the option {parameter.name} is unknown: {error}", "import it at run time"
        ) from None


def _converted(name: str, text: str, kind: Any) -> Any:
    """The text as it is if the type takes that, and otherwise read as JSON."""
    import msgspec

    try:
        return msgspec.convert(text, kind, strict=False, dec_hook=_path)
    except msgspec.ValidationError as error:
        fault = error
    except TypeError as error:
        raise DriverError(f"the option {name} cannot be set: {error}", "change its type") from None
    try:
        return msgspec.convert(msgspec.json.decode(text), kind, strict=False, dec_hook=_path)
    except msgspec.ValidationError as error:
        fault = error
    except (ValueError, RecursionError, msgspec.DecodeError):
        pass  # it was not meant as JSON
    wanted = kind.__name__ if type(kind) is type else re.sub(_MODULES, "", str(kind))
    nested = "`array" in str(fault) or "`object" in str(fault)
    how = ' as JSON, such as ["a", "b"] or {"a": 1}' if nested else ""
    raise ConfigError(f"--option {name}: {fault}", f"give it a value of the type {wanted}{how}")


def _path(kind: type[Any], value: object) -> object:
    if issubclass(kind, PurePath) and isinstance(value, str) and value:
        return kind(value)
    raise TypeError(f"Expected `{kind.__name__}`")
