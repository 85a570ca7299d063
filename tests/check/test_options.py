import pytest

from nodeplug.check import Hardware, run
from nodeplug.check.errors import UsageError
from nodeplug.check.options import plain_parameters


def test_parameters_that_expand_without_end_are_refused():
    value = ["x"]
    for _ in range(64):
        value = [value, value]
    with pytest.raises(UsageError, match="too large"):
        plain_parameters({"a": value})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"command": "./plugin --flag"}, "as a list"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"kubernetes": "2.0"}, "not modelled"),
        ({"isolate": "yes"}, "choose from"),
        ({"only": "stop", "skip": "stop"}, "every check is skipped"),
        ({"claim": ["a"]}, "not an object"),
        ({"hardware": Hardware(unplug="true")}, "only one of --unplug and --replug"),
        ({"hardware": Hardware(heal="true")}, "only one of --break and --heal"),
        ({"hardware": Hardware(dev="missing")}, "not a directory"),
        ({"hardware": Hardware(dev="/dev")}, "real hardware"),
        ({"hardware": Hardware(sys="/")}, "real hardware"),
        ({"hardware": Hardware(dev="."), "isolate": "none"}, "need a namespace"),
        ({"objects": "missing.yaml"}, "cannot read missing.yaml"),
    ],
)
def test_wrong_arguments_are_refused(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        run(**{"command": ["true"], **arguments})
