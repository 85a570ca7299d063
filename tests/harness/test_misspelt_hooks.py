import pytest
from click.testing import CliRunner

from nodeplug import Device, Driver, DriverError, NetworkDriver
from nodeplug.cli.main import main
from nodeplug.driver import check_driver
from nodeplug.harness.trial import refuse_misspelt_hooks


class Cards(Driver):
    name = "cards.test"

    def discover(self):
        yield Device("a", resource="card")


class Typo(Cards):
    def rest(self, device):
        pass


def having(base=Cards, **members):
    return type("Mine", (base,), members)()


def test_try_fails_and_serving_does_not_guess(caplog):
    result = CliRunner().invoke(main, ["try", f"{__name__}:Typo"])
    assert result.exit_code == 1
    assert "Typo.rest is not a hook" in result.stderr
    caplog.clear()
    check_driver(Typo())
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("name", "method", "hook"),
    [
        ("perpare", lambda self, allocation: None, "prepare"),
        ("prepar", lambda self, a: None, "prepare"),
        ("Prepare", lambda self, allocation, again=False: None, "prepare"),
        ("un_prepare", lambda self, allocation: None, "unprepare"),
        ("resett", lambda self, card: self.library.resett(card), "reset"),
        ("rest", staticmethod(lambda device: None), "reset"),
        ("eset", lambda self, device: None, "reset"),
        ("prefir", lambda self, available, required, count: None, "prefer"),
        ("strat", lambda self: None, "start"),
    ],
)
def test_a_method_one_slip_from_a_hook_is_refused(name, method, hook):
    with pytest.raises(DriverError, match=rf"Mine.{name} is not a hook(?s:.*)rename it to {hook},"):
        refuse_misspelt_hooks(having(**{name: method}))


def test_so_is_one_of_a_network_driver():
    with pytest.raises(DriverError, match="rename it to detach"):
        refuse_misspelt_hooks(having(NetworkDriver, detatch=lambda self, allocation, sandbox: None))


@pytest.mark.parametrize(
    "members",
    [
        {"smart": lambda self, disk: None},
        {"stat": lambda self, path: None},
        {"step": lambda self, size=1: None},
        {"step": lambda self, *sizes: None},
        {"preset": lambda self: None},
        {"preset": lambda self, name: None},
        {"rest": lambda self, *, seconds: None},
        {"step": lambda self: None, "stop": lambda self: None},
        {"stat": lambda self: None, "discover": lambda self: [self.stat() for _ in "ab"]},
        {"_prepare": lambda self, allocation: None},
        dict.fromkeys(["restart", "status", "scan", "attach"], lambda self: None),
        {"preset": 1, "prepared": property(lambda self: 1 / 0), "Start": dict},
    ],
)
def test_a_drivers_own_names_pass(members):
    assert refuse_misspelt_hooks(having(**members)) is None
