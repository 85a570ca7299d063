import asyncio
import contextlib
import inspect
import json
import re
from unittest import mock

from nodeplug._lib.host.files import resolve
from nodeplug.plugin.observe import http
from tests.agent.support import agent_for


def paths(name, *host_paths, api="device-plugin", count=1):
    entries = [path if isinstance(path, dict) else {"path": path} for path in host_paths]
    return {"name": name, "api": api, "groups": [{"count": count, "paths": entries}]}


def sticks(name="serial", api="device-plugin", identity="port", mount_path="/dev/stick"):
    expose = {"subsystem": "tty", "mountPath": mount_path} if mount_path else {"subsystem": "tty"}
    group = {"match": {"bus": "usb", "vendor": "0403"}, "expose": [expose], "identity": identity}
    return {"name": name, "api": api, "groups": [group]}


class Rig:
    """An agent beside a kubelet."""

    def __init__(self, kubelet, tree, config):
        self.kubelet, self.tree, self._config = kubelet, tree, config
        self.served = None

    def configure(self, *resources):
        draft = self._config.with_name("draft")
        draft.write_text(json.dumps({"devices": resources}))
        draft.replace(self._config)

    async def start(self, *resources, domain=None, **settings):
        if self.served:
            await self.served.stop()
        self.configure(*resources)
        agent = agent_for(self.tree.root, config=self._config, domain=domain)
        bound = http._bind("127.0.0.1:0")
        self._address = bound.getsockname()
        with mock.patch.object(http, "_bind", return_value=bound):
            self.served = await self.kubelet.serve(agent, listen="127.0.0.1:0", **settings)

    async def hold(self, resource):
        """A pod with one device of the resource."""
        if resource["api"] == "dra":
            return await self.kubelet.run_pod(claims=[await self.kubelet.create_claim("devic.es")])
        return await self.kubelet.run_pod({f"devic.es/{resource['name']}": 1})

    async def release(self, pod):
        await self.kubelet.delete_pod(pod)
        for claim in pod.claims:
            await self.kubelet.delete_claim(claim)

    def devices(self, name):
        offers = self.served.snapshot.resources
        offer = offers.get(f"{self.served.driver.name}/{name}")
        return list(offer.as_shown().devices.values()) if offer else []

    async def metric(self, name):
        """Its values, by the tuple of their labels' values."""
        reader, writer = await asyncio.open_connection(*self._address)
        with contextlib.closing(writer):
            writer.write(b"GET /metrics HTTP/1.1\r\n\r\n")
            text = (await reader.read()).decode()
        found = re.findall(rf"^{name}{{(.*)}} (.*)$", text, re.MULTILINE)
        return {tuple(re.findall('"(.*?)"', labels)): float(value) for labels, value in found}

    def node_in(self, pod):
        """The node that a runtime would have given the pod's container, or None if it refuses."""
        (node,) = pod.containers["main"].nodes
        path = resolve(self.tree.root, resolve(self.kubelet.root.parents[-1], node.host_path))
        return path if self.tree.path(path).exists() else None

    async def until(self, check, what):
        """No time is skipped, so that a timer cannot stand in for an event that was missed."""
        return await self.kubelet.wait_until(check, what)

    async def after_polls(self, check, what):
        """For what sends no event, and so is asked about: a pod's end, or a container's start."""

        async def reached():
            if inspect.isawaitable(result := check()):
                result = await result
            if not result:
                await self.kubelet.advance(1)
            return result

        return await self.kubelet.wait_until(reached, what)

    async def metric_is(self, name, values):
        async def reached():
            return await self.metric(name) == values

        await self.after_polls(reached, f"{name} to be {values}")
