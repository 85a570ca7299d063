import json
import random

import msgspec
import pytest

from nodeplug._lib.kube import opaque

AWKWARD = ['"parameters":{', '"', "\\", '\\"', "]}", "[{", ',"data":[', "-Infinity", "é", "data"]


def claim(parameters):
    return b'{"spec":{"opaque":{"driver":"a","parameters":%s},"after":1}}' % parameters


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def any_json(rng, depth=0):
    kind = rng.randrange(4 if depth < 5 else 2) if depth else 3
    if kind < 2:
        return rng.choice([*AWKWARD, 1, -2.5, None, True])
    values = [any_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    keys = [*AWKWARD, "parameters", "fieldsV1"]
    return values if kind == 2 else {rng.choice(keys): value for value in values}


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_cutting_changes_no_meaning(separators):
    rng = random.Random(1)
    for _ in range(2000):
        value = any_json(rng)
        data = json.dumps(value, separators=separators).encode()
        assert opaque.decode(data) == value
        assert json.loads(msgspec.json.encode(opaque.decode(data, raw=True))) == value
        assert opaque.without_unreadable(data) == data


@pytest.mark.parametrize(
    "parameters", [nested(101), nested(9000), b'{"a":"\\ud800"}', b'{"a":"\xff"}', b'{"a":1e999}']
)
def test_an_unreadable_value_stays_as_it_came_and_costs_nothing_else(parameters):
    decoded = opaque.decode(claim(parameters))
    assert decoded["spec"]["after"] == 1
    assert msgspec.json.encode(decoded) == claim(parameters)
    with pytest.raises(ValueError, match=r"it is nested more than 100 deep|not valid in JSON"):
        opaque.load(decoded["spec"]["opaque"]["parameters"])
    assert opaque.without_unreadable(claim(parameters)) == claim(b"null")


def test_the_deepest_value_that_is_allowed_is_decoded():
    assert opaque.decode(claim(nested(100))) == json.loads(claim(nested(100)))


@pytest.mark.parametrize(
    "data", [b'{"data":{"a":', b'{"data":{},"b":NaN}', b'{"b":-Infinity,"data":{}}', b"[" * 5000]
)
def test_what_is_not_json_is_refused(data):
    with pytest.raises(msgspec.MsgspecError):
        opaque.decode(data)
