"""What /metrics says after known things have happened."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

import nodeplug
from nodeplug.agent import load_agent
from nodeplug.harness import Harness
from nodeplug.kubelet import PodError
from tests.outside import NODEPLUG, SECONDS, free_address, scrape

FOO = "example.ai/foo"
pytestmark = [pytest.mark.kubelet(timeout=SECONDS), pytest.mark.usefixtures("clean_environment")]


class Cards(nodeplug.Driver):
    name = "example.ai"
    broken = (2,)
    refusing = False

    def discover(self):
        for i in range(3):
            yield nodeplug.Device(f"foo-{i}", resource="foo", healthy=i not in self.broken)

    def prepare(self, allocation):
        if self.refusing:
            raise nodeplug.PrepareError("the cable is out")
        return nodeplug.Edits(env={"A": "1"})


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def value(address):
    """Reads one series, which is None if it is absent."""

    async def read(name, **labels):
        families = text_string_to_metric_families(await scrape(address))
        samples = (sample for family in families for sample in family.samples)
        return next((s.value for s in samples if (s.name, s.labels) == (name, labels)), None)

    return read


async def test_devices_and_their_health(async_kubelet, address, value):
    await async_kubelet.serve(driver := Cards(), listen=address)
    assert await value("nodeplug_devices", resource=FOO) == 3
    assert await value("nodeplug_unhealthy_devices", resource=FOO) == 1
    driver.broken = ()
    driver.rescan()
    await async_kubelet.wait_for_resource(FOO, healthy=3)
    assert await value("nodeplug_devices", resource=FOO) == 3
    assert await value("nodeplug_unhealthy_devices", resource=FOO) == 0


async def test_allocations_and_hook_calls(async_kubelet, address, value):
    await async_kubelet.serve(driver := Cards(), listen=address)
    assert await value("nodeplug_allocations_total", resource=FOO) == 0
    for _ in range(2):
        await async_kubelet.delete_pod(await async_kubelet.run_pod({FOO: 2}))
    driver.refusing = True
    with pytest.raises(PodError):
        await async_kubelet.run_pod({FOO: 1})
    assert await value("nodeplug_allocations_total", resource=FOO) == 2
    assert await value("nodeplug_hook_calls_total", hook="prepare", outcome="ok") == 2
    assert await value("nodeplug_hook_calls_total", hook="prepare", outcome="error") == 1


async def test_hook_seconds_add_up(async_kubelet, address, value):
    loop = asyncio.get_running_loop()

    class Slow(Cards):
        timeouts = nodeplug.Timeouts(allocate=1000, stuck=2000)

        def prepare(self, allocation):
            asyncio.run_coroutine_threadsafe(async_kubelet.advance(100), loop).result()

    await async_kubelet.serve(Slow(), listen=address)
    for _ in range(2):
        await async_kubelet.run_pod({FOO: 1})
    assert 200 <= await value("nodeplug_hook_seconds_total", hook="prepare") < 300


async def test_a_kubelets_restart_costs_a_registration_and_a_repair(async_kubelet, address, value):
    plugin = await async_kubelet.serve(Cards(), listen=address)
    assert await value("nodeplug_restarts_total", resource=FOO) == 0
    await async_kubelet.restart()
    await plugin.wait_ready()
    assert await value("nodeplug_restarts_total", resource=FOO) == 1
    assert await value("nodeplug_socket_repairs_total") == 1


async def test_a_lost_socket_costs_a_repair(async_kubelet, address, value):
    await async_kubelet.serve(Cards(), listen=address)
    assert await value("nodeplug_socket_repairs_total") == 0
    async_kubelet.resources[FOO].endpoint.unlink()
    assert await async_kubelet.wait_until(lambda: value("nodeplug_socket_repairs_total")) == 1


@pytest.mark.parametrize("change", ["api: neither", "domain: other.example", None])
async def test_config_in_use_follows_the_file(async_kubelet, address, value, scratch, change):
    async def becomes(wanted):
        return await value("nodeplug_config_in_use") == wanted

    good = "devices: [{name: zero, groups: [{paths: [{path: /dev/zero}]}]}]\n"
    (file := scratch / "config.yaml").write_text(good)
    agent = load_agent(config=file, devices=[], domain=None, api=None, environ={})
    await async_kubelet.serve(agent, listen=address)
    assert await becomes(1)
    if change:
        file.write_text(good + change)
    else:
        file.unlink()
    await async_kubelet.wait_until(lambda: becomes(0))
    file.write_text(good)
    await async_kubelet.wait_until(lambda: becomes(1))


async def test_ready_follows_the_kubelet(async_kubelet, address, value):
    plugin = await async_kubelet.serve(Cards(), listen=address)
    assert await value("nodeplug_ready") == 1
    await async_kubelet.stop()
    await async_kubelet.wait_until(lambda: not plugin.status.ready)
    assert await value("nodeplug_ready") == 0


async def test_claims_and_slice_writes(async_kubelet, address, value):
    await async_kubelet.serve(driver := Cards(), api="dra", listen=address)
    claim = await async_kubelet.create_claim("example.ai")
    for _ in range(2):
        await async_kubelet.delete_pod(await async_kubelet.run_pod(claims=[claim]))
    driver.refusing = True
    with pytest.raises(PodError):
        await async_kubelet.run_pod(claims=[claim])
    assert await value("nodeplug_claims_total", call="prepare", outcome="ok") == 2
    assert await value("nodeplug_claims_total", call="unprepare", outcome="ok") == 2
    assert await value("nodeplug_claims_total", call="prepare", outcome="error") == 1
    assert await value("nodeplug_allocations_total", resource=FOO) == 2
    assert await value("nodeplug_slice_writes_total", verb="create") == 1


async def test_a_drivers_prefix_names_three_metrics(async_kubelet, address, value):
    driver = Cards()
    driver.metrics_prefix = "cards"
    await async_kubelet.serve(driver, listen=address)
    names = ("devices", "allocations_total", "restarts_total")
    assert [await value(f"cards_{name}", resource=FOO) for name in names] == [3, 0, 0]
    assert await value("nodeplug_devices", resource=FOO) is None
    assert await value("nodeplug_unhealthy_devices", resource=FOO) == 1


async def test_the_agent_keeps_the_names_of_generic_device_plugin(address, value):
    entry = "{name: zero, groups: [{count: 3, paths: [{path: /dev/zero}]}]}"
    names = ("devices", "allocations_total", "restarts_total")
    zero = "devic.es/zero"

    async def counts():
        return [await value(f"generic_device_plugin_{name}", resource=zero) for name in names]

    async def registered_again():
        return (await counts())[2]

    async with Harness(timeout=SECONDS) as kubelet:
        flags = [*kubelet.serve_arguments, f"--device={entry}", f"--listen={address}"]
        await kubelet.spawn([*NODEPLUG, "serve", *flags])
        for _ in range(2):
            await kubelet.run_pod({zero: 1})
        assert await counts() == [3, 2, 0]
        await kubelet.restart()
        await kubelet.wait_until(registered_again)
        assert await counts() == [3, 2, 1]
