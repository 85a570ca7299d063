import asyncio

import pytest

import nodeplug
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.errors import RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._names import digest
from nodeplug.kubelet import PodError
from tests.plugin.rig import NAME, Listed, allocate, devices


async def test_each_container_gets_its_own_edits(rig):
    class Full(Listed):
        def prepare(self, allocation):
            return nodeplug.Edits(
                env={"IDS": ",".join(d.id for d in allocation.devices), "API": allocation.api},
                mounts=[nodeplug.Mount("/opt/lib", "/lib64", read_only=True)],
                annotations={"a": "b"},
                cdi_devices=["v.io/c=0"],
            )

    node = nodeplug.DeviceNode("/dev/null", "/dev/foo", permissions="r")
    await rig.serve(Full(*devices("a", nodes=[node], numa=0), *devices("b", "c")))
    assert [list(d.numa) for d in rig.resources[NAME].devices.values()] == [[0], [], []]
    first, second = (
        await rig.call(methods.ALLOCATE, allocate(["a"], ["c", "b"]))
    ).container_responses
    assert first == pb.ContainerAllocateResponse(
        envs={"IDS": "a", "API": "device-plugin"},
        devices=[{"host_path": "/dev/null", "container_path": "/dev/foo", "permissions": "r"}],
        mounts=[{"host_path": "/opt/lib", "container_path": "/lib64", "read_only": True}],
        annotations={"a": "b"},
        cdi_devices=[{"name": "v.io/c=0"}],
    )
    assert (second.envs["IDS"], list(second.devices)) == ("c,b", [])


async def test_unknown_and_unhealthy_devices_are_refused(rig):
    await rig.serve(Listed(*devices("a", healthy=False, reason="too hot")))
    with pytest.raises(RpcError, match=r"example.ai/foo: unknown device 'z'.*Fix: "):
        await rig.call(methods.ALLOCATE, allocate(["z"]))
    with pytest.raises(RpcError, match="'a' is unhealthy: too hot"):
        await rig.call(methods.ALLOCATE, allocate(["a"]))


async def test_health_moves_both_ways_and_only_changes_are_sent(rig):
    driver = Listed(*devices("a", healthy=False))
    await rig.serve(driver)
    for healthy in (True, False, True):
        driver.change(devices("a", healthy=healthy))
        await rig.healthy_are(["a"] * healthy)
        assert rig.resources[NAME].capacity == 1
    driver.change(devices("a", attributes={"unseen": 1}) + devices("x", resource="bar"))
    await rig.wait_for_resource("example.ai/bar")
    assert sum(e.kind == "list" and e.plugin == NAME for e in rig.events) == 4


async def test_resources_come_and_go_without_disturbing_others(rig):
    driver, bar = Listed(), "example.ai/bar"
    plugin = await rig.serve(driver)
    for _ in range(2):
        driver.change(devices("a", "b") + devices("x", resource="bar"))
        await rig.wait_for_resource(bar)
        mark = rig.mark()
        driver.change(devices("a", "b"))
        await rig.wait_for_event("disconnected", bar, after=mark)
        assert (rig.resources[bar].capacity, len(rig.sockets())) == (0, 1)
    assert plugin.status.ready
    assert sum(e.kind == "list" and e.plugin == NAME for e in rig.events) == 1


async def test_options_follow_the_hooks(rig):
    await rig.serve(Listed())
    assert await rig.call(methods.GET_OPTIONS) == pb.DevicePluginOptions()


@pytest.mark.parametrize(
    ("prefer", "chosen"),
    [
        (lambda available, required, count: available[::-1], ["a", "d"]),
        (lambda *_: devices("stranger", "c", "c"), ["a", "c"]),
        (lambda *_: 1 / 0, []),
        (lambda *_: ["d"], []),
    ],
)
async def test_a_preference_is_valid_or_absent(rig, prefer, chosen):
    driver = Listed(*devices(*"abcd"))
    driver.prefer = prefer
    await rig.serve(driver)
    assert rig.resources[NAME].options.get_preferred_allocation_available
    wish = {"available_deviceIDs": "abcd", "must_include_deviceIDs": "a"}
    wish = {name: list(ids) for name, ids in wish.items()} | {"allocation_size": 2}
    request = pb.PreferredAllocationRequest(container_requests=[wish])
    response = await rig.call(methods.GET_PREFERRED_ALLOCATION, request)
    assert [list(each.deviceIDs) for each in response.container_responses] == [chosen]


class Resets(Listed):
    def __init__(self):
        super().__init__(*devices("../a"))
        self.resets, self.broken = [], False

    def reset(self, device):
        if self.broken:
            raise nodeplug.PrepareError("cannot wipe")
        self.resets.append(device.id)


async def test_reset_runs_once_per_tenant_even_across_restarts(rig):
    driver = Resets()
    driver.broken = True
    plugin = await rig.serve(driver)
    with pytest.raises(PodError, match="cannot wipe") as caught:
        await rig.run_pod({NAME: 1})
    pod, driver.broken = caught.value.pod, False
    for step in (rig.retry_pod, rig.restart_container):
        await plugin.stop()
        plugin = await rig.serve(driver)
        await step(pod)
        assert driver.resets == ["../a"]
    await rig.delete_pod(pod)
    await rig.run_pod({NAME: 1})
    assert driver.resets == ["../a", "../a"]


async def test_a_stored_reset_mark_is_honoured(rig):
    assert (digest(NAME), digest("../a")) == ("126d599df6593133", "61b4c98bfb92bdc9")
    mark = rig.plugin_directory / "nodeplug/126d599df6593133/61b4c98bfb92bdc9.reset"
    mark.parent.mkdir(parents=True)
    mark.write_text("0123456789abcdef")
    await rig.serve(driver := Resets())
    await rig.call(methods.PRE_START_CONTAINER, pb.PreStartContainerRequest(devices_ids=["../a"]))
    assert (driver.resets, mark.exists()) == (["../a"], False)


async def test_an_allocation_during_a_reset_gets_its_own(rig):
    gate, driver = rig.gate(), Resets()
    driver.reset = lambda device: (driver.resets.append(device.id), gate.block())
    await rig.serve(driver)
    pre_start = pb.PreStartContainerRequest(devices_ids=["../a"])
    await rig.call(methods.ALLOCATE, allocate(["../a"]))
    first = asyncio.create_task(rig.call(methods.PRE_START_CONTAINER, pre_start))
    await gate.reached.wait()
    await rig.call(methods.ALLOCATE, allocate(["../a"]))
    gate.open()
    await first
    await rig.call(methods.PRE_START_CONTAINER, pre_start)
    assert len(driver.resets) == 2


async def test_unprepare_is_refused_unless_it_is_optional(rig):
    class Undoes(Listed):
        def unprepare(self, allocation):
            pass

    assert "--api dra" in (await rig.failure_of(Undoes())).fix
    Undoes.unprepare_optional = True
    await rig.serve(Undoes())
