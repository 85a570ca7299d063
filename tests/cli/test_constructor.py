"""`--option`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pytest
from click.testing import CliRunner

import nodeplug
from nodeplug.cli.constructor import construct
from nodeplug.cli.main import main


class Tunable(nodeplug.Driver):
    name = "tunable.example.com"

    def __init__(
        self,
        text: str = "a",
        count: "int" = 1,
        *,
        wipe_seconds: float = 1,
        on: bool = False,
        path: Path | None = None,
        mode: Literal["fast", "slow"] = "fast",
        links: Sequence[str] = (),
        limit: int | None = 1,
        guessed=0.5,
        bare=None,
        unknown: "Missing" = None,  # noqa: F821
    ):
        self.given = locals()

    def discover(self):
        yield nodeplug.Device(self.given["text"], resource="r")


class Needy(Tunable):
    def __init__(self, address: str, **more: int):
        self.given = {"address": address, **more}


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("text=007", "007"),
        ('text=a="b", é', 'a="b", é'),
        ("text=", ""),
        ("count=-3", -3),
        ("wipe-seconds=5", 5.0),
        ("on=True", True),
        ("on=false", False),
        ("path=/a b", Path("/a b")),
        ("mode=slow", "slow"),
        ('links=["a", "b"]', ["a", "b"]),
        ("limit=null", None),
        ("guessed=2", 2.0),
        ("bare=2", "2"),
    ],
)
def test_a_value_is_converted_by_its_annotation(option, value):
    got = construct(Tunable, [option]).given[option.partition("=")[0].replace("-", "_")]
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("driver", "option", "complaint"),
    [
        (Tunable, "count", "is not NAME=VALUE"),
        (Tunable, "cuont=1", "Tunable has no option 'cuont'. Fix: use one of: text, count, "),
        (Tunable, "count=1.5", "--option count: Expected `int`"),
        (Tunable, "on=maybe", "of the type bool"),
        (Tunable, "mode=quick", r"Literal\['fast', 'slow'\]"),
        (Tunable, "links=a,b", r"type Sequence\[str\] as JSON"),
        (Tunable, "links=[1]", r"Expected `str`, got `int` - at `\$\[0\]`"),
        (Tunable, "unknown=1", "the type of the option unknown is unknown"),
        (Tunable(), "count=1", "names an instance"),
        (Needy, "other=1", "Needy needs the option address"),
        (nodeplug.Driver, "count=1", "add it to the class's __init__"),
    ],
)
def test_a_mistake_gets_one_clear_error(driver, option, complaint):
    with pytest.raises(nodeplug.NodeplugError, match=complaint):
        construct(driver, [option])


def test_any_keyword_goes_to_a_constructor_that_takes_any_and_the_last_counts():
    assert construct(Needy, ["address=a", "n=1", "n=2"]).given == {"address": "a", "n": 2}


@pytest.mark.parametrize("command", ["scan", "try"])
def test_the_commands_pass_it_on_and_the_agent_takes_none(command):
    run = CliRunner().invoke
    shown = run(main, [command, f"{__name__}:Tunable", "--option=text=mine", "--json"]).stdout
    assert json.loads(shown)["resources"][0]["devices"][0]["id"] == "mine"
    assert "a driver of your own" in run(main, [command, "--option=text=mine"]).stderr
