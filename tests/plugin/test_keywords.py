"""Each keyword and setting of the SDK shows at the kubelet. A test fails when one is ignored."""

import asyncio
import contextlib
import json
import logging
import threading

import pytest

import nodeplug
from nodeplug import CounterSet, Device, DeviceNode, Edits, Resource, Timeouts, Version
from nodeplug.kubelet import Kubelet, PodError
from tests.echo import Echo
from tests.outside import SECONDS, free_address, scrape

FOO = "example.ai/foo"
pytestmark = [pytest.mark.kubelet(timeout=SECONDS), pytest.mark.usefixtures("clean_environment")]


def driver_of(*discovered, edits=None, **settings):
    hooks = {"discover": lambda self: discovered, "prepare": lambda self, allocation: edits}
    return type("Made", (nodeplug.Driver,), {"name": "example.ai", **hooks, **settings})()


async def a_pod(kubelet, api):
    if api == "dra":
        return await kubelet.run_pod(claims=[await kubelet.create_claim("example.ai")])
    return await kubelet.run_pod({FOO: 1})


@contextlib.asynccontextmanager
async def serving(driver, kubelet, **keywords):
    task = asyncio.create_task(
        nodeplug.serve(
            driver,
            plugin_directory=kubelet.plugin_directory,
            kubelet_root=kubelet.root,
            cdi_directory=kubelet.cdi_directory,
            kubeconfig=kubelet.kubeconfig,
            node_name=kubelet.node_name,
            **keywords,
        )
    )
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def test_serve_uses_the_places_that_it_is_given(scratch):
    address = free_address()
    keywords = {"api": "dra", "domain": "other.io", "host_root": scratch, "listen": address}
    kubelet = Kubelet(node_name="other", timeout=SECONDS)
    async with kubelet, serving(Echo(), kubelet, **keywords):
        pod = await kubelet.run_pod(claims=[await kubelet.create_claim("other.io")])
        assert (pod.env["API"], pod.env["ROOT"]) == ("dra", str(scratch))
        assert 'resource="other.io/foo"' in await scrape(address)


@pytest.mark.parametrize(("level", "shown"), [("debug", {"DEBUG", "INFO"}), ("error", set())])
async def test_serve_logs_from_the_level_that_it_is_given(caplog, level, shown):
    caplog.set_level(logging.INFO, "nodeplug")  # which also has the level put back afterwards
    caplog.handler.setLevel(logging.NOTSET)
    async with Kubelet(timeout=SECONDS) as kubelet, serving(Echo(), kubelet, log_level=level):
        await kubelet.run_pod({FOO: 1})
    ours = {record.levelname for record in caplog.records if record.name.startswith("nodeplug")}
    assert ours - {"WARNING"} == shown


async def test_annotations_and_cdi_names_reach_the_container(async_kubelet):
    device = {"name": "all", "containerEdits": {"env": ["LIBS=1"]}}
    spec = {"cdiVersion": "0.5.0", "kind": "vendor.com/libs", "devices": [device]}
    (async_kubelet.cdi_directory / "vendor.json").write_text(json.dumps(spec))
    edits = Edits(annotations={"a": "b"}, cdi_devices=["vendor.com/libs=all"])
    await async_kubelet.serve(driver_of(Device("a", resource="foo"), edits=edits))
    pod = await async_kubelet.run_pod({FOO: 1})
    assert (pod.annotations["a"], pod.env) == ("b", {"LIBS": "1"})


async def test_owners_reach_the_runtime_and_status_the_claim(async_kubelet):
    node = DeviceNode("/dev/null", uid=7, gid=8, mode=0o640)
    edits = Edits(status={"a": {"data": {"firmware": 2}}})
    device = Device("a", resource="foo", nodes=[node])
    await async_kubelet.serve(driver_of(Resource("foo", api="dra"), device, edits=edits))
    await a_pod(async_kubelet, "dra")
    (spec,) = (json.loads(path.read_text()) for path in async_kubelet.cdi_directory.glob("*.json"))
    (written,) = (n for d in spec["devices"] for n in d["containerEdits"].get("deviceNodes", ()))
    assert (written["uid"], written["gid"], written["fileMode"]) == (7, 8, 0o640)

    async def statuses():
        return (await async_kubelet.api.list("ResourceClaim"))[0]["status"].get("devices")

    assert [each["data"] for each in await async_kubelet.wait_until(statuses)] == [{"firmware": 2}]


async def test_health_and_numa_reach_the_kubelet(async_kubelet, caplog):
    devices = [Device(id, resource="foo", numa=numa) for id, numa in (("a", 0), ("b", 1))]
    broken = Device("c", resource="foo", healthy=False, reason="on fire")
    await async_kubelet.serve(driver_of(*devices, broken))
    assert async_kubelet.resources[FOO].unhealthy == ["c"]
    assert "on fire" in caplog.text
    assert (await async_kubelet.run_pod({FOO: 1}, numa=[1])).devices == {FOO: ["b"]}


@pytest.mark.kubelet(kubernetes="1.36")
async def test_attributes_capacity_and_raw_fields_reach_the_slice(async_kubelet):
    uses = [{"counterSet": "card", "counters": {"cores": {"value": "2"}}}]
    device = Device(
        "a",
        resource="foo",
        attributes={"firmware": Version("1.2.3")},
        capacity={"memory": "1Gi"},
        dra={"consumesCounters": uses},
    )
    await async_kubelet.serve(driver_of(CounterSet("card", {"cores": 4}), device), api="dra")
    specs = [each["spec"] for each in await async_kubelet.slices()]
    (published,) = (device for spec in specs for device in spec.get("devices") or ())
    assert published["attributes"]["firmware"] == {"version": "1.2.3"}
    assert published["capacity"] == {"memory": {"value": "1Gi"}}
    assert published["consumesCounters"] == uses
    (counters,) = (each for spec in specs for each in spec.get("sharedCounters") or ())
    assert counters == {"name": "card", "counters": {"cores": {"value": "4"}}}


async def test_an_allocation_carries_the_claim(async_kubelet):
    seen = []
    driver = driver_of(Device("a", resource="foo"), Config=dict, prepare=seen.append)
    await async_kubelet.serve(driver, api="dra")
    claim = await async_kubelet.create_claim("example.ai", config={"a": 1}, class_config={"b": 2})
    await async_kubelet.run_pod(claims=[claim])
    (allocation,) = seen
    assert (allocation.request, allocation.claim["metadata"]["uid"]) == ("device", claim.uid)
    assert (allocation.config["a"], allocation.class_config) == (1, {"b": 2})
    assert [result["device"] for result in allocation.results] == ["a"]


async def test_a_refusals_fix_reaches_the_pod(async_kubelet):
    def prepare(self, allocation):
        raise nodeplug.PrepareError("the cable is out", fix="plug it in")

    await async_kubelet.serve(driver_of(Device("a", resource="foo"), prepare=prepare))
    with pytest.raises(PodError, match="Fix: plug it in"):
        await async_kubelet.run_pod({FOO: 1})


@pytest.mark.parametrize("cause", ["interval", "watch"])
async def test_what_causes_a_scan(async_kubelet, scratch, cause):
    def discover(self):
        return [
            Device(name, resource="foo") for name in ("a", *(p.name for p in scratch.iterdir()))
        ]

    settings = {"interval": 0.01} if cause == "interval" else {"watch": [scratch / "b"]}
    await async_kubelet.serve(driver_of(discover=discover, **settings))
    (scratch / "b").touch()
    await async_kubelet.wait_for_resource(FOO, healthy=2, timeout=20)  # the usual interval is 30


async def test_unprepare_needs_dra_unless_it_is_optional(async_kubelet):
    device, hook = Device("a", resource="foo"), {"unprepare": lambda self, allocation: None}
    with pytest.raises(nodeplug.DriverError, match="unprepare"):
        await async_kubelet.serve(driver_of(device, **hook))
    await async_kubelet.serve(driver_of(device, unprepare_optional=True, **hook))
    assert (await async_kubelet.run_pod({FOO: 1})).phase == "Running"


@pytest.fixture
def hang(async_kubelet):
    """A hook that lasts until the test sets `hang.over`."""

    def hook(*arguments):
        hook.over.wait()

    hook.over = threading.Event()
    yield hook
    hook.over.set()


# Each limit below is so far under its default that the default cannot end the wait.
@pytest.mark.parametrize(
    ("limit", "hook", "api"),
    [
        ("allocate", "prepare", "device-plugin"),
        ("pre_start", "reset", "device-plugin"),
        ("dra", "prepare", "dra"),
    ],
)
async def test_a_call_ends_at_its_limit(async_kubelet, hang, limit, hook, api):
    settings = {"timeouts": Timeouts(**{limit: 0.1}), hook: hang}
    await async_kubelet.serve(driver_of(Device("a", resource="foo"), **settings), api=api)
    async_kubelet.timeout = 8
    with pytest.raises(PodError, match=hook):
        await a_pod(async_kubelet, api)


async def test_discover_ends_at_its_limit(async_kubelet, hang):
    driver = driver_of(discover=hang, timeouts=Timeouts(discover=0.1))
    plugin = await async_kubelet.serve(driver, wait=False)
    await async_kubelet.wait_until(lambda: "failing" in plugin.status.reason, timeout=30)


async def test_start_ends_when_it_is_stuck(async_kubelet, hang):
    with pytest.raises(nodeplug.ServeError, match="start"):
        await async_kubelet.serve(driver_of(start=hang, timeouts=Timeouts(stuck=0.1)))


async def test_stop_ends_at_its_limit(async_kubelet, hang):
    driver = driver_of(Device("a", resource="foo"), stop=hang, timeouts=Timeouts(stop=0.1))
    plugin = await async_kubelet.serve(driver)
    await asyncio.wait_for(plugin.stop(), 4.5)
    assert not plugin.running
