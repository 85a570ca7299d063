import os
import threading

import pytest

import nodeplug
from nodeplug.harness import Harness

NAME = "net.test"
TIMEOUT = 400  # of the runtime: no busy machine reaches it, and tests move the clock past it


def refuse():
    raise nodeplug.PrepareError("no carrier", "plug it in")


class Wires(nodeplug.NetworkDriver):
    """Like real links, these are out of `discover`'s sight while they are in a pod."""

    name = NAME
    timeouts = nodeplug.Timeouts(dra=1000, stuck=5000, discover=5000)

    def __init__(self):
        self.places = {"w0": None, "w1": None, "w2": None}  # the sandbox that has each
        self.calls = []
        self.before = {}  # by hook: something to run first, once
        self.gate = threading.Event()
        self.scans = 0

    def discover(self):
        self.scans += 1
        free = [name for name, place in self.places.items() if not place]
        return [nodeplug.Resource("wire"), *(nodeplug.Device(n, resource="wire") for n in free)]

    def prepare(self, allocation):
        self._note("prepare", allocation)

    def unprepare(self, allocation):
        self._note("unprepare", allocation)

    def attach(self, allocation, sandbox):
        assert os.path.exists(sandbox.network_namespace)
        self._note("attach", allocation, sandbox)
        for device in allocation.devices:
            if self.places[device.id]:
                raise nodeplug.PrepareError(f"{device.id} is in another pod")
            self.places[device.id] = sandbox

    def detach(self, allocation, sandbox):
        self._note("detach", allocation, sandbox)
        for device in allocation.devices:
            if self.places[device.id] == sandbox:
                self.places[device.id] = None

    def hooks(self):
        return [call[0] for call in self.calls]

    def owners(self):
        return {name: place.pod_name for name, place in self.places.items() if place}

    def _note(self, hook, allocation, sandbox=None):
        self.calls.append((hook, allocation, sandbox))
        self.before.pop(hook, lambda: None)()


@pytest.fixture
def wires():
    return Wires()


@pytest.fixture
async def node(wires):
    async with Harness(timeout=60, wiping_delay=10_000) as kubelet:
        kubelet.nri.request_timeout = TIMEOUT
        yield kubelet
        wires.gate.set()


@pytest.fixture
async def plugin(node, wires):
    return await node.serve(wires, api="dra")
