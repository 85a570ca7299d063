"""The ResourceSlices of the breakable DRA driver."""

import asyncio
import contextlib
import os

from nodeplug._lib.kube.errors import ApiError
from tests.check.broken import DRIVER
from tests.check.broken.common import BROKEN, FAULT, POLL_SECONDS, UNPLUGGED

NODE = os.environ["NODE_NAME"]
_STEM = os.urandom(3).hex() if FAULT == "random-ids" else "foo"
NAMES = [f"{_STEM}-{i}" for i in range(4)]


def working():
    return NAMES[1:] if UNPLUGGED.exists() or BROKEN.exists() else NAMES


def essence(item):
    spec = item["spec"]
    return spec if FAULT == "insists-on-fields" else [d["name"] for d in spec.get("devices", ())]


class Slices:
    def __init__(self, client, version):
        self.nodes = client.collection("v1", "nodes")
        self.slices = client.collection(f"resource.k8s.io/{version}", "resourceslices")
        self.selector = f"spec.driver={DRIVER}"
        if FAULT != "owns-every-node":
            self.selector += f",spec.nodeName={NODE}"

    async def wanted(self):
        uid = (await self.nodes.get(NODE))["metadata"]["uid"]
        owner = {"apiVersion": "v1", "kind": "Node", "name": NODE, "uid": uid}
        halves = {
            "no-devices": [[], []],
            "repeats-device": [NAMES[:2], NAMES[1:]],
            "invalid-device-name": [["Foo_0"], ["Foo_1"]],
        }.get(FAULT, [working()[:-2], NAMES[2:]])
        count = 3 if FAULT == "miscounts-slices" else 2
        wanted = {}
        for index, names in enumerate(halves):
            name = f"{NODE}-broken-{index}"
            wanted[name] = {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceSlice",
                "metadata": {
                    "name": name,
                    "ownerReferences": [] if FAULT == "no-owner" else [owner],
                },
                "spec": {
                    "driver": DRIVER,
                    "nodeName": NODE,
                    "pool": {"name": NODE, "generation": 1, "resourceSliceCount": count},
                    "devices": [{"name": n, "attributes": {"id": {"string": n}}} for n in names],
                },
            }
        return wanted

    async def reconcile(self, wanted):
        listing = await self.slices.list(fields=self.selector)
        present = {item["metadata"]["name"]: item for item in listing.items}
        for name in present.keys() - wanted.keys():
            await self.slices.delete(name)
        for name, item in wanted.items():
            if name not in present:
                await self.slices.create(item)
            elif FAULT == "rewrites-slices" or essence(present[name]) != essence(item):
                await self.slices.update({**item, "metadata": present[name]["metadata"]})
        return listing.version

    async def keep(self):
        while True:
            try:
                version = await self.reconcile(await self.wanted())
                if FAULT == "publishes-once":
                    return
                if FAULT not in ("rewrites-slices", "insists-on-fields"):
                    await self.await_change(version)
            except ApiError as error:
                print("cannot publish:", error)
            await asyncio.sleep(POLL_SECONDS)

    async def follow_hardware(self):
        """`keep` notices the deletion, and publishes what there is now."""
        known = working()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if known != (known := working()):
                await self.slices.delete(f"{NODE}-broken-0")

    async def await_change(self, version):
        while True:
            try:
                watch = self.slices.watch(version, fields=self.selector)
                async with contextlib.aclosing(watch) as events:
                    async for kind, _ in events:
                        if kind == "DELETED":
                            return
            except ApiError:
                if FAULT != "never-relists":
                    raise
                version = (await self.slices.list(fields=self.selector)).version

    async def withdraw(self):
        if FAULT == "deletes-slices-on-exit":
            await self.slices.delete_all(fields=self.selector)
