"""The CEL environment of a device selector. Only `selectors` imports this, and only when needed.

The language is the library's. This adds Kubernetes' `device`, quantities and versions.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.quantity import capped_quantity, parse_quantity
from nodeplug.model import SEMVER

_Overload = tuple[str, Any, list[Any], Callable[..., Any]]  # name, result, parameters, code

_TYPE = cel.Type
_STATUS = re.compile(r"^[A-Z_]+: (?:ERROR: <input>:\d+:\d+: )?| \[[A-Z_]+\]$| \(in container ''\)")
_OPAQUE = _TYPE("kubernetes.QuantityOrSemver")
_POOL = descriptor_pool.DescriptorPool()


def _opaque_class() -> Any:
    """The library's only custom values are messages, and its overloads cannot tell two apart.

    So one holds a quantity or a version, as text that is equal where the values are.
    """
    file = descriptor_pb2.FileDescriptorProto(name="opaque", package="kubernetes", syntax="proto3")
    message = file.message_type.add(name="QuantityOrSemver")
    for number, name in enumerate(("quantity", "semver"), 1):
        field = message.field.add(name=name, number=number)
        field.type, field.label = field.TYPE_STRING, field.LABEL_OPTIONAL
    _POOL.Add(file)
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(_OPAQUE.name()))


_Opaque = _opaque_class()


def compile_program(expression: str) -> Any:
    """Raises ValueError."""
    try:
        return _environment().compile(expression)
    except (RuntimeError, TypeError) as error:  # the second for text that is not Unicode
        raise ValueError(_reason(str(error))) from None


def evaluate(program: Any, driver: str, device: Object) -> bool:
    """Raises ValueError."""
    try:
        result = program.eval(data={"device": _variable(driver, device)})
    except RuntimeError as error:
        raise ValueError(_reason(str(error))) from None
    if result.type() == _TYPE.ERROR:  # it comes as a value, and a truthy one
        raise ValueError(_reason(result.value()))
    if result.type() != _TYPE.BOOL:
        raise ValueError(f"it gives {result.type().name().lower()}, not bool")
    return bool(result.value())


def _reason(text: str) -> str:
    return _STATUS.sub("", text.partition("\n")[0]).replace("Key not found in map ", "no such key")


def _variable(driver: str, device: Object) -> Object:
    def by_domain(field: str, read: Callable[[Object], object]) -> Object:
        domains: Object = {}
        for key, value in (device.get(field) or {}).items():
            domain, _, name = key.rpartition("/")
            domains.setdefault(domain or driver, {})[name] = read(value)
        return domains

    return {
        "driver": driver,
        "allowMultipleAllocations": bool(device.get("allowMultipleAllocations")),
        "attributes": by_domain("attributes", _attribute),
        "capacity": by_domain("capacity", _capacity),
    }


def _attribute(attribute: Object) -> object:
    """Its value stands alone under the name of its type."""
    if "version" in attribute:
        return _semver(attribute["version"])
    if "versions" in attribute:
        return [_semver(each) for each in attribute["versions"]]
    return next(iter(attribute.values()), None)


def _capacity(capacity: Object) -> Any:
    return _Opaque(quantity=str(capped_quantity(capacity.get("value"))))


def _quantity(text: object) -> Any:
    return _Opaque(quantity=str(parse_quantity(text)))


def _amount(value: Any) -> Fraction:
    if not (isinstance(value, int) or value.quantity):
        raise ValueError("a version is used as a quantity")
    return Fraction(value if isinstance(value, int) else value.quantity)


def _is_integer(quantity: Any) -> bool:
    return _amount(quantity).denominator == 1 and abs(_amount(quantity)) < 2**63


def _as_integer(quantity: Any) -> int:
    if not _is_integer(quantity):
        raise ValueError("cannot convert value to integer")
    return int(_amount(quantity))


def _semver(text: str, normalize: bool = False) -> Any:
    if normalize and (loose := re.fullmatch(r"v?([0-9]+(?:\.[0-9]+){0,2})([-+].*)?", text)):
        numbers = [str(int(number)) for number in loose[1].split(".")]
        if len(numbers) == 3 or not loose[2]:
            text = ".".join([*numbers, "0", "0"][:3]) + (loose[2] or "")
    if not SEMVER.fullmatch(text):
        raise ValueError(f"{text!r} is not a version such as '1.2.3'")
    return _Opaque(semver=text.partition("+")[0])  # build metadata takes no part in comparisons


def _precedence(version: Any) -> tuple[Any, ...]:
    if not version.semver:
        raise ValueError("a quantity is used as a version")
    numbers, _, pre_release = version.semver.partition("-")
    parts = [(0, int(p), "") if p.isdecimal() else (1, 0, p) for p in pre_release.split(".")]
    return *map(int, numbers.split(".")), not pre_release, parts


def _succeeds(parse: Callable[..., Any], *arguments: Any) -> bool:
    try:
        parse(*arguments)
    except ValueError:
        return False
    return True


def _compare(one: Any, other: Any) -> int:
    key: Callable[[Any], Any] = _amount if one.quantity else _precedence
    return int(key(one) > key(other)) - int(key(one) < key(other))


def _functions() -> Iterator[_Overload]:
    yield "quantity", _OPAQUE, [_TYPE.STRING], _quantity
    yield "isQuantity", _TYPE.BOOL, [_TYPE.STRING], functools.partial(_succeeds, _quantity)
    for parameters in ([_TYPE.STRING], [_TYPE.STRING, _TYPE.BOOL]):
        yield "semver", _OPAQUE, parameters, _semver
        yield "isSemver", _TYPE.BOOL, parameters, functools.partial(_succeeds, _semver)


def _methods() -> Iterator[_Overload]:
    def arithmetic(apply: Callable[..., Fraction], one: Any, other: Any) -> Any:
        return _Opaque(quantity=str(apply(_amount(one), _amount(other))))

    def number(index: int, version: Any) -> Any:
        return _precedence(version)[index]

    yield "compareTo", _TYPE.INT, [_OPAQUE, _OPAQUE], _compare
    yield "isGreaterThan", _TYPE.BOOL, [_OPAQUE, _OPAQUE], lambda a, b: _compare(a, b) > 0
    yield "isLessThan", _TYPE.BOOL, [_OPAQUE, _OPAQUE], lambda a, b: _compare(a, b) < 0
    yield "sign", _TYPE.INT, [_OPAQUE], lambda q: (_amount(q) > 0) - (_amount(q) < 0)
    yield "isInteger", _TYPE.BOOL, [_OPAQUE], _is_integer
    yield "asInteger", _TYPE.INT, [_OPAQUE], _as_integer
    yield "asApproximateFloat", _TYPE.DOUBLE, [_OPAQUE], lambda q: float(_amount(q))
    for name, apply in (("add", operator.add), ("sub", operator.sub)):
        for other in (_OPAQUE, _TYPE.INT):
            yield name, _OPAQUE, [_OPAQUE, other], functools.partial(arithmetic, apply)
    for index, name in enumerate(("major", "minor", "patch")):
        yield name, _TYPE.INT, [_OPAQUE], functools.partial(number, index)
    for scalar in (_TYPE.STRING, _TYPE.INT, _TYPE.BOOL, _OPAQUE):
        yield "includes", _TYPE.BOOL, [scalar, scalar], operator.eq
        yield "includes", _TYPE.BOOL, [_TYPE.LIST, scalar], operator.contains


@functools.cache
def _environment() -> cel.Env:
    overloads: dict[str, list[cel.Overload]] = {}
    for is_method, group in ((False, _functions()), (True, _methods())):
        for name, result, parameters, code in group:
            own = overloads.setdefault(name, [])
            own.append(cel.Overload(f"{name}_{len(own)}", result, parameters, is_method, code))
    return cel.NewEnv(
        _POOL,
        variables={"device": _TYPE.Map(_TYPE.STRING, _TYPE.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=[cel.FunctionDecl(name, own) for name, own in overloads.items()],
    )
