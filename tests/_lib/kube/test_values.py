"""Conversion between API versions, and quantities."""

import copy
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeplug._lib.kube.conversion import from_v1, to_v1
from nodeplug._lib.kube.quantity import format_quantity, parse_quantity

WISH = {"deviceClassName": "c", "count": 2, "future": True}
CHOICE = {"name": "b", "firstAvailable": [{"name": "s", **WISH}]}
V1_REQUESTS = {"devices": {"requests": [{"name": "a", "exactly": WISH}, CHOICE]}}
BETA_REQUESTS = {"devices": {"requests": [{"name": "a", **WISH}, CHOICE]}}


@pytest.mark.parametrize(
    ("kind", "v1", "beta"),
    [
        (
            "ResourceSlice",
            {"devices": [{"name": "a", "future": 1}, {"name": "b"}]},
            {"devices": [{"name": "a", "basic": {"future": 1}}, {"name": "b", "basic": {}}]},
        ),
        ("ResourceClaim", V1_REQUESTS, BETA_REQUESTS),
        ("ResourceClaimTemplate", {"spec": V1_REQUESTS}, {"spec": BETA_REQUESTS}),
        ("DeviceClass", {"selectors": []}, {"selectors": []}),
    ],
)
def test_conversion_goes_both_ways_and_keeps_unknown_fields(kind, v1, beta):
    new = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "spec": v1}
    old = {"apiVersion": "resource.k8s.io/v1beta1", "kind": kind, "spec": beta}
    originals = copy.deepcopy((new, old))
    assert (to_v1(old), from_v1(new, "v1beta1")) == originals == (new, old)
    assert from_v1(new, "v1beta2") == {**new, "apiVersion": "resource.k8s.io/v1beta2"}


@pytest.mark.parametrize(
    ("text", "value"),
    [("80Gi", 80 << 30), ("1.5k", 1500), ("500m", "1/2"), ("1e3", 1000), ("1E", 10**18), (8, 8)],
)
def test_quantities(text, value):
    assert parse_quantity(text) == Fraction(value)


@pytest.mark.parametrize("text", ["", "80GB", "1K", "Gi", "1 Gi", "1e999999", "٣", None, True])
def test_what_is_no_quantity(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


@given(st.integers(-(2**62), 2**62), st.sampled_from(["n", "m", "", "Ki"]))
def test_formatting_keeps_the_value(number, suffix):
    value = parse_quantity(f"{number}{suffix}")
    assert parse_quantity(format_quantity(value)) == value


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        *[("1024", "1024"), ("1024Ki", "1Mi"), ("0.5Ki", "512"), ("1.5Ki", "1536"), ("0Gi", "0")],
        *[("2000", "2k"), ("-0.25", "-250m"), ("1e4", "10e3"), ("1e2", "100"), ("1000E", "1000E")],
    ],
)
def test_a_quantity_keeps_its_family_of_suffixes(text, spelling):
    assert format_quantity(parse_quantity(text), like=text) == spelling
