"""What must hold for one driver under either API."""

import asyncio
import dataclasses
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import pytest

import nodeplug
from nodeplug.harness import Harness
from nodeplug.kubelet import Container, PodError, Request
from nodeplug.plugin.observe import http

NAME = "cards.example.com"
CARD = f"{NAME}/card"
SECRET = "made-up-s3cret"

on_both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])


class Cards(nodeplug.Driver):
    name = NAME
    interval = None
    ids = ("c0", "c1")

    def discover(self):
        for id_ in self.ids:
            yield nodeplug.Device(id_, resource="card", env={"CARD": id_})


class OnePath(Cards):
    def discover(self):
        for id_, path in zip(self.ids, ["/dev/null", "/dev/zero"], strict=True):
            yield nodeplug.Device(id_, resource="card", nodes=[nodeplug.DeviceNode(path, "/dev/c")])


@pytest.fixture
async def kubelet():
    async with Harness(timeout=30) as kubelet:
        yield kubelet


async def run_pod(kubelet, api, count=1):
    if api == "dra":
        return await kubelet.run_pod(claims=[await kubelet.create_claim(NAME, count=count)])
    return await kubelet.run_pod({CARD: count})


async def two_requests(kubelet):
    return await kubelet.create_claim(Request(NAME, name="x"), Request(NAME, name="y"))


@on_both_apis
async def test_two_devices_for_one_path_are_refused_by_name(kubelet, api):
    await kubelet.serve(OnePath(), api=api)
    with pytest.raises(PodError, match=r"c0 \(/dev/null\), c1 \(/dev/zero\) all want .* /dev/c"):
        await run_pod(kubelet, api, 2)


async def test_two_requests_for_one_path_are_refused(kubelet):
    await kubelet.serve(OnePath(), api="dra")
    with pytest.raises(PodError, match=r"c0 \(/dev/null\), c1 \(/dev/zero\) all want .* /dev/c"):
        await kubelet.run_pod(claims=[await two_requests(kubelet)])


@on_both_apis
async def test_prepare_may_give_each_a_further_path(kubelet, api):
    class Numbered(OnePath):
        def prepare(self, allocation):
            nodes = [(d.nodes[0].host_path, f"/dev/{d.id}") for d in allocation.devices]
            return nodeplug.Edits(nodes=[nodeplug.DeviceNode(*pair) for pair in nodes])

    await kubelet.serve(Numbered(), api=api)
    pod = await run_pod(kubelet, api, 2)
    assert {node.container_path for node in pod.nodes} == {"/dev/c", "/dev/c0", "/dev/c1"}


async def test_the_variables_of_two_requests_are_joined_only_for_a_container_with_both(kubelet):
    await kubelet.serve(Cards(), api="dra")
    claim = await two_requests(kubelet)
    uses = {"both": claim, "x": (claim, "x"), "y": (claim, "y")}
    pod = await kubelet.run_pod(containers=[Container(n, claims=[use]) for n, use in uses.items()])
    assert [pod.containers[name].env["CARD"] for name in uses] == ["c0,c1", "c0", "c1"]


class Loading(Cards):
    def __init__(self):
        self.calls, self.memory, self.faults = [], {}, []

    def reset(self, device):
        self.calls.append("reset")
        self.memory[device.id] = None

    def prepare(self, allocation):
        self.calls.append("prepare")
        if self.faults and (fault := self.faults.pop(0)):
            raise fault
        self.memory[allocation.devices[0].id] = "firmware"


@on_both_apis
async def test_what_prepare_loads_outlasts_the_reset(kubelet, api):
    await kubelet.serve(driver := Loading(), api=api)
    pod = await run_pod(kubelet, api)
    assert driver.memory[pod.env["CARD"]] == "firmware"
    calls = list(driver.calls)
    await kubelet.restart_container(pod)
    assert driver.calls == calls


async def test_a_prepare_that_is_owed_after_a_reset_outlasts_a_restart(kubelet):
    served = await kubelet.serve(driver := Loading())
    driver.faults = [None, nodeplug.PrepareError("no firmware")]
    pod = await kubelet.create_pod(containers=[Container("main", {CARD: 1})])
    with pytest.raises(PodError, match="no firmware"):
        await kubelet.wait_for_pod(pod)
    await served.restart()
    await kubelet.retry_pod(pod)
    await kubelet.wait_for_pod(pod)
    assert driver.calls == ["prepare", "reset", "prepare", "prepare"]
    assert driver.memory[pod.env["CARD"]] == "firmware"


def leak():
    subprocess.run(["false", "--password", SECRET], check=True)


@on_both_apis
@pytest.mark.parametrize("hook", ["prepare", "reset"])
async def test_a_tenant_is_told_only_the_type_of_an_exception(kubelet, api, hook, caplog):
    await kubelet.serve(type("Leaky", (Cards,), {hook: lambda *_: leak()})(), api=api)
    with pytest.raises(PodError, match=r"raised CalledProcessError.*see the driver's log") as error:
        await run_pod(kubelet, api)
    assert SECRET not in str(error.value)
    assert SECRET in caplog.text


@pytest.mark.parametrize("hook", ["discover", "prepare"])
def test_try_shows_the_author_all_of_an_exception(tmp_path, hook):
    (path := tmp_path / "driver.py").write_text(f"""
import nodeplug
class Crashing(nodeplug.Driver):
    name = "{NAME}"
    def discover(self): yield nodeplug.Device("a", resource="card")
    def {hook}(self, *arguments): raise KeyError("made-up" + "-s3cret")
""")
    done = subprocess.run([sys.executable, "-m", "nodeplug", "try", path], capture_output=True)
    assert (done.returncode, f"KeyError: '{SECRET}'" in done.stderr.decode()) == (1, True)


@pytest.fixture
def address(monkeypatch):
    """Where the plugin's listener is."""
    bound = http._bind("127.0.0.1:0")
    monkeypatch.setattr(http, "_bind", lambda _: bound)
    return f"127.0.0.1:{bound.getsockname()[1]}"


async def get(address, path):
    def fetch():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{address}{path}", timeout=30) as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.read().decode()

    return await asyncio.to_thread(fetch)


async def test_the_listener_shows_no_text_of_an_exception(kubelet, address, caplog):
    failing = type("Leaky", (Cards,), {"discover": lambda _: leak()})()
    served = await kubelet.serve(failing, listen=address, wait=False)
    await kubelet.wait_until(lambda: "CalledProcessError" in served.status.reason)
    assert "CalledProcessError" in (reply := await get(address, "/ready"))
    assert SECRET not in reply
    assert SECRET in caplog.text


async def test_the_listener_shows_no_serial_number(kubelet, address):
    serials = ["A50285BI", "usb-FTDI_FT232R_A50285BJ-if00", "e6614c311b", "0001", "00:11:22:33"]
    plain = ["gpu-4-half-0", "1-1.2#3", "0000:3b:00.1", "ttyUSB0"]
    release = threading.Event()

    class Slow(Cards):
        ids = (*serials, *plain)

        def reset(self, device):
            release.wait()

    served = await kubelet.serve(Slow(), api="dra", listen=address)

    async def all_series():
        text = await get(address, "/metrics")
        return text.count("\nnodeplug_device_healthy{") == len(Slow.ids) and text

    text = await kubelet.wait_until(all_series)
    assert [id_ for id_ in Slow.ids if f'device="{id_}"' in text] == plain
    await kubelet.create_pod(claims=[await kubelet.create_claim(NAME, devices=[serials[0]])])

    async def slow():
        await kubelet.advance(10)
        return serials[0] in served.status.reason

    try:
        await kubelet.wait_until(slow)
        assert "the reset hook has run for" in (reply := await get(address, "/ready"))
        assert serials[0] not in reply
    finally:
        release.set()


async def test_discover_runs_when_a_device_passes_to_the_next_pod(kubelet):
    class Watching(Cards):
        ids, seen = ("c0",), ()

        def discover(self):
            self.seen = [each.holder for each in self.plugin.allocations()]
            return super().discover()

    await kubelet.serve(driver := Watching())
    for _ in range(2):
        pod = await kubelet.run_pod({CARD: 1})
        await kubelet.wait_until(lambda pod=pod: driver.seen == [f"pod {pod.uid}"])
        await kubelet.delete_pod(pod)


async def test_only_hooks_and_the_driver_itself_make_its_config(kubelet, address):
    threads = []

    @dataclasses.dataclass
    class Speed:
        megahertz: int = 800

        def __post_init__(self):
            threads.append(threading.current_thread().name)

    driver = type("Configured", (Cards,), {"Config": Speed})()
    await kubelet.serve(driver, api="dra", listen=address)
    await kubelet.run_pod(claims=[await kubelet.create_claim(NAME, config={"megahertz": 900})])

    async def counted():
        return f'nodeplug_held_devices{{resource="{CARD}"}} 1' in await get(address, "/metrics")

    await kubelet.wait_until(counted)
    assert threads == ["nodeplug-hooks"]
    assert driver.plugin.allocations()[0].config.megahertz == 900
