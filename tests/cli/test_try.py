import json

import pytest
from click.testing import CliRunner

import nodeplug
from nodeplug.cli.main import main
from tests.cli.support import words
from tests.drivers import Foo


class Refusing(Foo):
    def prepare(self, allocation):
        raise nodeplug.PrepareError("the [bold]fan\x1b[2J is off")


class Crashing(Foo):
    def discover(self):
        raise KeyError("firmware")


class Configured(Foo):
    Config = dict
    undone = ()

    def prepare(self, allocation):
        return nodeplug.Edits(env={"MODE": f"[red]{allocation.config['mode']}"})

    def unprepare(self, allocation):
        Configured.undone = [device.id for device in allocation.devices]


class Broken(Foo):
    def discover(self):
        yield nodeplug.Device("a", resource="foo", healthy=False, reason="on fire")


class Empty(Foo):
    def discover(self):
        return []


class Talkative(Foo):
    def prepare(self, allocation):
        print("preparing")


def try_(driver, *arguments):
    target = [f"{__name__}:{driver.__name__}"] if driver else []
    return CliRunner().invoke(main, ["try", *target, *arguments], env={"COLUMNS": "200"})


def test_try_shows_the_registration_the_devices_and_the_container():
    result = try_(Foo)
    assert result.exit_code == 0, result.output
    assert words(result.stdout) == (
        "Registered with an embedded kubelet 1.34 example.ai/foo device plugin 4 of 4 healthy "
        "Devices example.ai/foo foo-0 and 3 more /dev/null "
        "A pod was admitted. Its container gets device foo-0 of example.ai/foo "
        "node /dev/foo0 from /dev/null (rw) env FOO=foo-0"
    )


def test_try_under_dra_passes_configuration_and_unprepares():
    arguments = ["--api=dra", "--resource=foo=2", '--claim-config={"mode": "fast"}', "--json"]
    pod = json.loads(try_(Configured, *arguments).stdout)["pod"]
    assert (pod["phase"], pod["env"]) == ("Running", {"MODE": "[red]fast"})
    assert [node["containerPath"] for node in pod["nodes"]] == ["/dev/foo0", "/dev/foo1"]
    assert Configured.undone == ["foo-0", "foo-1"]


def test_what_a_driver_prints_does_not_spoil_the_json_of_try():
    result = try_(Talkative, "--json")
    assert json.loads(result.stdout)["pod"]["phase"] == "Running"
    assert "preparing" in result.stderr


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_try_shows_something_on_a_machine_without_devices(scratch, api):
    (scratch / "dev").mkdir()
    (scratch / "dev/zero").touch()
    result = try_(None, f"--host-root={scratch}", f"--api={api}")
    assert result.exit_code == 0, result.output
    assert "Its container gets" in result.stdout
    assert "Warning" not in result.stderr


def test_try_tells_of_a_host_path_that_is_missing(scratch):
    result = try_(Foo, f"--host-root={scratch}")
    assert (result.exit_code, "Warning: there is no /dev/null" in result.stderr) == (0, True)
    result = try_(Foo, f"--host-root={scratch}", "--api=dra")
    assert result.exit_code == 1
    assert "no such file or directory\nFix: " in result.stderr


@pytest.mark.parametrize("command", ["try", "kubelet", "check"])
def test_an_unknown_version_is_wrong_usage(command):
    program = ["true"] if command == "check" else []
    result = CliRunner().invoke(main, [command, "--kubernetes=9", *program])
    assert (result.exit_code, '"1.21" to "1.38"' in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("driver", "arguments", "status", "text"),
    [
        (Refusing, [], 1, r"the [bold]fan\x1b[2J is off"),
        (Crashing, [], 1, "the discover hook raised KeyError"),
        (Broken, [], 1, "unhealthy: on fire"),
        (Empty, [], 1, "no healthy device"),
        (Foo, ["--resource=bar"], 1, "choose one of: example.ai/foo"),
        (Foo, ["--resource=foo=9"], 1, "has 4 healthy devices, not 9"),
        (Foo, ["--api=dra", "--kubernetes=1.25"], 1, "1.32"),
        (Foo, ["--claim-config={}"], 1, "add --api dra"),
        (Foo, ["--domain=Bad_Domain"], 2, "--domain: 'Bad_Domain' is not"),
        (Foo, ["--resource=foo=0"], 2, "a count from 1"),
        (Foo, ["--claim-config=[]"], 2, "not a JSON object"),
    ],
)
def test_try_fails_with_a_reason(driver, arguments, status, text):
    result = try_(driver, *arguments)
    assert (result.exit_code, text in result.output) == (status, True), result.output
