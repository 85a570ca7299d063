"""`Driver.plugin`."""

from dataclasses import dataclass, replace

import pytest

from nodeplug import Device, DeviceNode, Driver, TemporaryError
from nodeplug.harness import Harness
from nodeplug.plugin.server import scan_once
from nodeplug.plugin.settings import Settings


class Cards(Driver):
    name = "cards.test"
    resource = "card"

    def start(self):
        self.at_start = self.plugin.allocations()

    def discover(self):
        self.at_discover = self.plugin.allocations()
        for id_ in "ab":
            yield Device(
                id_, resource=self.resource, nodes=[DeviceNode("/dev/null", f"/dev/{id_}")]
            )

    def prepare(self, allocation):
        self.prepared = allocation


@pytest.fixture
async def kubelet():
    async with Harness(timeout=30) as kubelet:
        yield kubelet


async def hold(kubelet, api, resource="cards.test/card"):
    if api == "dra":
        claim = await kubelet.create_claim("cards.test")
        await kubelet.run_pod(claims=[claim])
        return f"claim {claim.uid}"
    return f"pod {(await kubelet.run_pod({resource: 1})).uid}"


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
async def test_what_prepare_was_given_is_listed_in_start_discover_and_scan(kubelet, api):
    served = await kubelet.serve(first := Cards(), api=api)
    assert first.at_start == []
    holder = await hold(kubelet, api)
    (first.plugin.state_directory / "note").write_text("kept")
    await served.stop()

    await kubelet.serve(second := Cards(), api=api)
    settings = Settings(
        api=api, plugin_directory=kubelet.plugin_directory, kubelet_root=kubelet.root
    )
    await scan_once(scanned := Cards(), settings)
    for driver in (second, scanned):
        assert driver.at_start == driver.at_discover == [replace(first.prepared, holder=holder)]
        assert (driver.plugin.state_directory / "note").read_text() == "kept"
    plugin = second.plugin
    assert (plugin.node_name, plugin.kubeconfig) == (kubelet.node_name, kubelet.kubeconfig)
    assert plugin.cdi_directory == kubelet.cdi_directory


async def test_only_the_drivers_own_resources_are_listed_whatever_their_domain(kubelet):
    await kubelet.serve(other := type("Other", (Cards,), {"name": "other.test"})())
    await kubelet.serve(ours := type("Ours", (Cards,), {"resource": "vendor.test/card"})())
    theirs = await hold(kubelet, "device-plugin", "other.test/card")
    holder = await hold(kubelet, "device-plugin", "vendor.test/card")
    assert ours.plugin.allocations() == [replace(ours.prepared, holder=holder)]
    assert other.plugin.allocations() == [replace(other.prepared, holder=theirs)]


async def test_a_damaged_checkpoint_does_not_read_as_nothing_held(kubelet):
    await kubelet.serve(driver := Cards())
    (kubelet.plugin_directory / "kubelet_internal_checkpoint").write_text('{"Data": [')
    with pytest.raises(TemporaryError, match="is damaged"):
        driver.plugin.allocations()


async def test_scan_makes_no_state_directory(scratch):
    await scan_once(driver := Cards(), Settings(plugin_directory=scratch / "none"))
    (driver.plugin.state_directory / "note").touch()
    assert not (scratch / "none").exists()


async def test_a_driver_that_uses_the_name_keeps_it(kubelet):
    @dataclass
    class Own(Driver):
        name = "own.test"

        def __post_init__(self):
            self.plugin = "mine"

        def discover(self):
            yield Device("a", resource="card")

    await kubelet.serve(driver := Own())
    await kubelet.run_pod({"own.test/card": 1})
    assert driver.plugin == "mine"


def test_before_serving_there_is_none():
    with pytest.raises(AttributeError, match="from `start` on"):
        _ = Cards().plugin
