"""A driver whose hooks wait for the test, and a node that calls them."""

import asyncio
import threading

import pytest

import nodeplug
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from tests.plugin.dra.support import NAME, Node, device
from tests.plugin.rig import allocate
from tools.waiting import eventually

THING = f"{NAME}/thing"
both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])


class Slow(nodeplug.Driver):
    """A hook that is named in `held`, as in "reset a", runs until the test calls `finish`."""

    name = NAME
    interval = None
    unprepare_optional = True

    def __init__(self, found="abcd", held=(), parallel_hooks=1):
        self.found = [device(d) if isinstance(d, str) else d for d in found]
        self.parallel_hooks = parallel_hooks
        self.began, self.ended, self.failing = [], [], set()
        self.gates = {call: threading.Event() for call in held}

    def discover(self):
        return self.found

    def reset(self, device):
        self.work("reset", [device])

    def prepare(self, allocation):
        self.work("prepare", allocation.devices)
        return nodeplug.Edits(env={f"GOT_{d.id}": d.nodes[0].host_path for d in allocation.devices})

    def unprepare(self, allocation):
        self.work("unprepare", allocation.devices)

    def work(self, hook, devices):
        self.began.append(call := f"{hook} {','.join(d.id for d in devices)}")
        if gate := self.gates.get(call):
            gate.wait()
        self.ended.append(call)
        if call in self.failing:
            raise nodeplug.PrepareError(f"{call} failed")

    async def reaches(self, *calls):
        await eventually(lambda: set(calls) <= set(self.began))

    def finish(self, *calls):
        for call in calls or self.gates:
            self.gates[call].set()


class Lab(Node):
    """Plays the kubelet's calls by hand, so that the test chooses devices and retries."""

    async def with_driver(self, driver, api):
        self.api_in_use = api
        self.drivers_in_use.append(driver)
        self.served = await self.serve(driver, api=api)
        return driver

    async def call(self, method, request):
        async with RpcClient(self.resources[THING].endpoint) as client:
            return await client.call(method, request, timeout=60)

    async def admit(self, *ids):
        """What a tenant holds. Its `start` gives the error, or ""."""
        if self.api_in_use == "dra":
            return await self.allocate(*ids)
        await self.call(methods.ALLOCATE, allocate(ids))
        return ids

    def start_tenant(self, tenant):
        async def start():
            if self.api_in_use == "dra":
                return (await self.prepare(tenant)).error
            try:
                request = pb.PreStartContainerRequest(devices_ids=tenant)
                await self.call(methods.PRE_START_CONTAINER, request)
            except RpcError as error:
                return error.message
            return ""

        return asyncio.create_task(start())

    async def queued(self, count):
        await eventually(lambda: self.metric("nodeplug_queued_jobs") == count)

    def metric(self, series):
        lines = self.served._plugin.context.metrics.render().decode().splitlines()
        return next((float(s.split()[-1]) for s in lines if s.startswith(f"{series} ")), None)

    async def on_offer(self, ids):
        async def listed():
            if self.api_in_use == "dra":
                slices = await self.slices()
                return [d["name"] for s in slices for d in s["spec"].get("devices", ())] == [*ids]
            return self.resources[THING].healthy == [*ids]

        await self.wait_until(listed, f"{ids!r} to be on offer")

    async def skip(self, seconds):
        self.clock.advance(seconds)
        await asyncio.sleep(0)

    @property
    def allowance(self):
        return 40 if self.api_in_use == "dra" else 25
