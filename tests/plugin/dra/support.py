"""A driver that takes notes, and a node on which a test can play the scheduler and the kubelet."""

import contextlib
import itertools
from pathlib import Path

import msgspec
import pytest

import nodeplug
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.messages import dra_pb2
from nodeplug.harness import Harness
from tests.versions import DRA_VERSIONS

NAME = "lab.example.com"
THEN = "2026-01-01T00:00:00Z"
KEY = {"driver": NAME, "pool": "node-1", "device": "a"}  # of an entry in a claim's device status
STORED = Path(__file__).parent / "claims/stored/claim-v1.json"


def on_versions(*versions):
    options = [{"kubernetes": version} for version in versions]
    return pytest.mark.parametrize("node", options, ids=versions, indirect=True)


on_each_version = on_versions(*DRA_VERSIONS)


def device(name, **fields):
    fields.setdefault("nodes", [nodeplug.DeviceNode("/dev/null", f"/dev/{name}")])
    return nodeplug.Device(name, resource="thing", **fields)


def result(name, request="r", **fields):
    return {"request": request, "driver": NAME, "pool": "node-1", "device": name, **fields}


def opaque(parameters, source="FromClaim", requests=(), driver=NAME):
    entry = {"source": source, "opaque": {"driver": driver, "parameters": parameters}}
    return {**entry, "requests": list(requests)} if requests else entry


def raw(value):
    return msgspec.Raw(msgspec.json.encode(value))


def condition(type_, status="True", reason="Done", **fields):
    return {"type": type_, "status": status, "reason": reason, **fields}


def earlier(type_, status="True"):
    return condition(type_, status, "Earlier", message="", lastTransitionTime=THEN)


class Static(nodeplug.Driver):
    name = NAME
    # So that no deadline passes by chance while a test skips time.
    timeouts = nodeplug.Timeouts(dra=1e9, discover=1e9, stuck=1e9)

    def __init__(self, *found):
        self.found = found or [device("a"), device("b")]

    def discover(self):
        return self.found

    def replace(self, *found):
        self.found = found
        self.rescan()


class Lab(Static):
    """`faults[hook]` are raised, or called, one by one."""

    def __init__(self, *found):
        super().__init__(*found)
        self.calls, self.allocations, self.faults = [], [], {}

    def edits(self, allocation):
        return nodeplug.Edits(env={"GOT": ",".join(d.id for d in allocation.devices)})

    def prepare(self, allocation):
        self.allocations.append(allocation)
        self._note("prepare", allocation.devices)
        return self.edits(allocation)

    def unprepare(self, allocation):
        self.allocations.append(allocation)
        self._note("unprepare", allocation.devices)

    def reset(self, device):
        self._note("reset", [device])

    def _note(self, hook, devices):
        self.calls.append(f"{hook} {','.join(d.id for d in devices)}")
        if self.faults.get(hook):
            fault = self.faults[hook].pop(0)
            if isinstance(fault, Exception):
                raise fault
            fault()


class Node(Harness):
    _numbers = itertools.count()

    @property
    def records(self):
        return self.root / "plugins" / NAME / "claims"

    def leftovers(self):
        return [*self.records.glob("*"), *self.cdi_directory.glob("*")]

    def sockets(self):
        made = {}
        for path in self.registry_directory.glob("*.sock"):
            with contextlib.suppress(FileNotFoundError):  # the plugin has just removed it
                made[path] = path.stat().st_mtime_ns
        return sorted(made, key=made.get)

    def writes(self):
        return [r.verb for r in self.api.requests if r.is_write and r.kind == "ResourceSlice"]

    async def serve_dra(self, driver, **options):
        return await self.serve(driver, api="dra", **options)

    async def allocate(self, *results, config=()):
        """A claim with whatever results, which no scheduler has checked."""
        results = [result(r) if isinstance(r, str) else r for r in results]
        requests = []
        for name in dict.fromkeys(r["request"] for r in results):
            parent, _, sub = name.partition("/")
            wish = {"deviceClassName": "any"}
            shape = {"firstAvailable": [{"name": sub, **wish}]} if sub else {"exactly": wish}
            requests.append({"name": parent, **shape})
        metadata = {"name": f"claim-{next(self._numbers)}"}
        body = {"metadata": metadata, "spec": {"devices": {"requests": requests}}}
        claim = await self.api.create("ResourceClaim", body)
        claim["status"] = {"allocation": {"devices": {"results": results, "config": list(config)}}}
        return await self.api.update_status("ResourceClaim", claim)

    async def prepare(self, *claims, **options):
        return await self._call(methods.PREPARE, claims, **options)

    async def unprepare(self, *claims, **options):
        return await self._call(methods.UNPREPARE, claims, **options)

    async def _call(self, versions, claims, socket=None):
        """The answer for one claim, or a list of them."""
        method = versions["v1.DRAPlugin"]
        keys = ("namespace", "name", "uid")
        references = [dra_pb2.Claim(**{k: c["metadata"][k] for k in keys}) for c in claims]
        async with RpcClient(socket or self.sockets()[-1]) as client:
            response = await client.call(method, method.request(claims=references), timeout=60)
        assert set(response.claims) == {reference.uid for reference in references}
        answers = [response.claims[reference.uid] for reference in references]
        return answers[0] if len(answers) == 1 else answers

    async def pass_time_until(self, check, step=10):
        async def later():
            await self.advance(step)
            return check()

        await self.wait_until(later)
