"""CEL selectors. tests/e2e/test_doctor_pods.py holds these cases against a real scheduler."""

import subprocess
import sys

import pytest

from nodeplug._lib.kube.selectors import SelectorError, compile_selector

DRIVER = "gpu.example.com"
DEVICE = {
    "name": "gpu-0",
    "attributes": {
        "model": {"string": "A && B"},
        "index": {"int": 3},
        "shared": {"bool": False},
        "firmware": {"version": "1.10.0-rc.2+build"},
        "other.example.com/family": {"string": "big"},
    },
    "capacity": {"memory": {"value": "80Gi"}},
}
OWN = f'device.attributes["{DRIVER}"]'
MEMORY = f"device.capacity['{DRIVER}'].memory"

# None: it fails on the device.
CASES = [
    (f'device.driver == "{DRIVER}"', True),
    (f'{OWN}.model == "A && B" && {OWN}.index > 2 && !{OWN}.shared', True),
    (f"{OWN}.model.lowerAscii().matches('^a')", True),
    (f'{OWN}.index == "3"', False),
    ('device.attributes["other.example.com"].family in ["big", "small"]', True),
    ('has(device.attributes["absent.example.com"].family)', False),
    ('"absent.example.com" in device.attributes', False),
    ('"model" in device.attributes[device.driver]', True),
    (f"{OWN}.?colour.orValue('red') == 'red'", True),
    (f"{OWN}.colour == 'red'", None),
    (f"{OWN}.colour == 'red' && false", False),
    ('device.attributes["absent.example.com"].family == "big"', None),
    (f"{MEMORY} == quantity('81920Mi')", True),
    (f"{MEMORY}.compareTo(quantity('80G')) > 0", True),
    (f"{MEMORY}.isGreaterThan(quantity('80Gi'))", False),
    (f"{MEMORY}.sub(quantity('79Gi')).add(1).asInteger() == 1073741825", True),
    ("quantity('500m').isInteger() || isQuantity('5 GB')", False),
    ("quantity('-500m').asApproximateFloat() == -0.5", True),
    (f"{OWN}.firmware.isGreaterThan(semver('1.9.0'))", True),
    (f"{OWN}.firmware.isLessThan(semver('1.10.0'))", True),
    (f"{OWN}.firmware.compareTo(semver('1.10.0-rc.10')) == -1", True),
    (f"{OWN}.firmware == semver('1.10.0-rc.2') && {OWN}.firmware.minor() == 10", True),
    ("semver('v01.2', true) == semver('1.2.0') && !isSemver('v1.2')", True),
    (f"{OWN}.index.isLessThan(semver('1.0.0'))", None),
    (f"cel.bind(gpu, {OWN}, gpu.index == 3 && gpu.shared)", False),
    ("!device.allowMultipleAllocations", True),
]


@pytest.mark.parametrize(("expression", "expected"), CASES)
def test_a_selector_against_a_device(expression, expected):
    selector = compile_selector(expression)
    if expected is None:
        with pytest.raises(SelectorError):
            selector.matches(DRIVER, DEVICE)
    else:
        assert selector.matches(DRIVER, DEVICE) is expected


@pytest.mark.parametrize("attribute", [{"int": 1}, {"ints": [0, 1]}])
def test_includes_takes_a_list_or_one_value(attribute):
    device = {"attributes": {"numa": attribute}}
    selectors = [compile_selector(f"{OWN}.numa.includes({number})") for number in (1, 2)]
    assert [each.matches(DRIVER, device) for each in selectors] == [True, False]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("true && (false && 1 == 1) // && no\n", {"true": True, "false": False, "1 == 1": True}),
        ("true && false || true", {"true && false || true": True}),
        ("true && false ? false : true", {"true && false ? false : true": True}),
        (
            "(false ||\n  true) && !(true && true)",
            {"false || true": True, "!(true && true)": False},
        ),
        ("""r'\\d' != "\\"&&" && true""", {"""r'\\d' != "\\"&&\"""": True, "true": True}),
        (f"{OWN}.?a.hasValue() && true", {f"{OWN}.?a.hasValue()": False, "true": True}),
        (
            f"cel.bind(a, {OWN}, a.shared && cel.bind(b, [1, 3], a.index in b && true))",
            {"a.shared": False, "a.index in b": True, "true": True},
        ),
    ],
)
def test_each_top_level_clause_is_evaluated_alone(expression, expected):
    clauses = compile_selector(expression).clauses
    assert {clause.text: clause.matches(DRIVER, DEVICE) for clause in clauses} == expected


def nested(template, times, innermost):
    return "".join(template.format(n=n, next=n + 1) for n in range(times)) + innermost + ")" * times


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("", "Syntax error"),
        ("device.driver ==", "Syntax error"),
        ("device.attributes[", "Syntax error"),
        ("devise.driver == 'a'", "undeclared reference to 'devise"),
        ("device.driver", "gives string, not bool"),
        (f"{OWN}.colour == 'red'", 'no such key: "colour"'),
        ("quantity('lots').sign() == 1", "'lots' is not a quantity"),
        ("true" + " " * 10240, "longer than 10240 bytes"),
        ("(" * 4000 + "true" + ")" * 4000, "recursion limit"),
        (nested("[0,1,2,3,4,5,6,7,8,9].all(v{n}, ", 9, "true"), "budget exceeded"),
        (nested("cel.bind(v{next}, v{n} + v{n} + v{n}, ", 20, "true"), "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_or_costly_selector_gets_one_error(expression, reason):
    with pytest.raises(SelectorError) as caught:
        compile_selector(expression).matches(DRIVER, DEVICE)
    assert reason in caught.value.reason
    assert "\n" not in str(caught.value)


def test_the_library_is_imported_late_and_its_absence_is_explained():
    script = """
import sys
sys.modules["cel_expr_python"] = None
from nodeplug._lib.kube import selectors
try:
    selectors.compile_selector("true")
except selectors.CelMissing as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "pip install 'nodeplug[cel]'" in output


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ('device.driver == "device"', set()),
        ('device.attributes["a.io"].x == 1 || has(device.attributes["a.io"].y)', {"x", "y"}),
        ("device.capacity['a.io']['z'].isInteger()", {"z"}),
        ('device.attributes["a.io"].?x.orValue(0) == 1', {"x"}),
        ('device.attributes["a.io"].size() == 1', None),
        ('device.attributes["a.io"].exists(name, name == "x")', None),
        ('device.attributes["a.io"]["x" + "y"] == 1', None),
        ('"a.io" in device.attributes', None),
        ('cel.bind(a, device.attributes["a.io"], a.x == 1)', None),
    ],
)
def test_what_a_selector_reads_is_known_only_if_it_is_plain(expression, names):
    assert compile_selector(expression).reads == names
