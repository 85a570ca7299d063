"""A tenant's parameters, against `Driver.Config`."""

import enum
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import pytest

import nodeplug
from nodeplug.plugin.dra.claims.config import ConfigSchema
from tests.plugin.dra.support import raw


class Colour(enum.Enum):
    RED = "red"


class Fast(msgspec.Struct, tag=True, rename="camel"):
    top_speed: int = 0


class Slow(msgspec.Struct, tag=True):
    pause: int = 0


@dataclass
class Inner:
    n: int = 0


@dataclass
class Outer:
    mode: Literal["a", "b"] = "a"
    colour: Colour = Colour.RED
    inner: Inner | None = None
    items: list[Inner] = field(default_factory=list)
    named: dict[str, Inner] = field(default_factory=dict)
    pair: tuple[int, Inner] | None = None
    gear: Fast | Slow | None = None


def test_valid_parameters_become_the_authors_types():
    parameters = {"mode": "b", "items": [{"n": 1}], "gear": {"type": "Fast", "topSpeed": 2}}
    assert ConfigSchema(Outer).parse(raw(parameters), "it") == Outer(
        "b", items=[Inner(1)], gear=Fast(2)
    )
    assert ConfigSchema(dict).parse(raw({"any": [1]}), "it") == {"any": [1]}


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"x": "secret"}, "unknown field 'x' at `$` (known fields: mode, "),
        ({"inner": {"x": "secret"}}, "'x' at `$.inner`"),
        ({"items": [{}, {"x": 1}]}, "'x' at `$.items[1]`"),
        ({"named": {"secret": {"x": 1}}}, "'x' at `$.named[...]`"),
        ({"pair": [1, {"x": 1}]}, "'x' at `$.pair[1]`"),
        ({"gear": {"type": "Slow", "topSpeed": 1}}, "'topSpeed' at `$.gear`"),
        ({"gear": {"type": "secret"}}, "Invalid value - at `$.gear.type`"),
        ({"mode": "secret"}, "`$.mode` must be one of 'a', 'b'"),
        ({"colour": "secret"}, "Invalid enum value - at `$.colour`"),
        ({"inner": {"n": "secret"}}, "Expected `int`, got `str` - at `$.inner.n`"),
    ],
)
def test_a_refusal_says_where_and_quotes_no_value(parameters, cause):
    with pytest.raises(nodeplug.PrepareError) as refusal:
        ConfigSchema(Outer).parse(raw(parameters), "it")
    assert cause in str(refusal.value) and "secret" not in str(refusal.value)


@pytest.mark.parametrize("kind", [int, Outer(), type("Plain", (), {})])
def test_a_config_that_cannot_validate_is_the_drivers_fault(kind):
    with pytest.raises(nodeplug.DriverError, match="Config"):
        ConfigSchema(kind)
