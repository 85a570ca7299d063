"""Drivers and short cuts for the tests of the device plugin API."""

import asyncio
import threading

import pytest

import nodeplug
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug.harness import Harness
from nodeplug.kubelet import WaitTimeout

NAME = "example.ai/foo"


class Listed(nodeplug.Driver):
    """Offers whatever is in `found`, or raises it."""

    name = "example.ai"
    interval = None

    def __init__(self, *found):
        self.found = list(found) or devices("a", "b")

    def discover(self):
        if isinstance(self.found, Exception):
            raise self.found
        return self.found

    def change(self, found):
        self.found = found
        self.rescan()


def devices(*ids, resource="foo", **fields):
    return [nodeplug.Device(id_, resource=resource, **fields) for id_ in ids]


def allocate(*containers):
    return pb.AllocateRequest(container_requests=[{"devices_ids": ids} for ids in containers])


class Gate:
    """Blocks a hook, as a hung system call would, until the test opens it."""

    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self._open = threading.Event()
        self.reached = asyncio.Event()
        self.open = self._open.set

    def block(self):
        self._loop.call_soon_threadsafe(self.reached.set)
        self._open.wait()


class Rig(Harness):
    """A Harness without an API server, and the short cuts of the device plugin tests."""

    def __init__(self, root, version):
        super().__init__(root, kubernetes=version, api_server=None, timeout=30)
        self.gates_to_open = []

    def gate(self):
        self.gates_to_open.append(gate := Gate())
        return gate

    async def failure(self, step=0):
        """The error that ends a plugin, while time passes in steps of so many seconds."""
        with pytest.raises(nodeplug.NodeplugError) as caught:
            await self.wait_until(lambda: self.clock.advance(step), "a plugin to fail")
        assert not isinstance(caught.value, WaitTimeout), caught.value
        return caught.value

    async def failure_of(self, driver):
        await self.serve(driver, wait=False)
        return await self.failure()

    async def call(self, method, request=None):
        async with RpcClient(self.resources[NAME].endpoint) as client:
            return await client.call(method, request, timeout=30)

    async def healthy_are(self, ids):
        await self.wait_until(lambda: self.resources[NAME].healthy == ids)

    def sockets(self):
        found = self.plugin_directory.glob("*.sock")
        return [path for path in found if path.name != "kubelet.sock"]

    def registrations(self):
        return sum(event.kind == "register" for event in self.events)
