"""A scripted device plugin or DRA driver as a process, with the mistakes that people make.

It prints the name of every call that it gets. The test publishes a driver's slices.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path

import grpc

from nodeplug._lib.wire.messages import dra_pb2 as dra
from tests.fidelity import scripted


class OnBareGrpc:
    """Binds its sockets in place, as other people's plugins do. It has no health service."""

    async def _serve(self, path, routes):
        served = [route for route in routes if route.method.name != "NodeWatchResources"]
        handlers = {route.method.path: route.handler for route in served}

        class Everything(grpc.GenericRpcHandler):
            def service(self, details):
                handler = handlers.get(details.method)
                print("call" if handler else "unimplemented", details.method.rpartition("/")[2])
                return handler

        self._servers.append(server := grpc.aio.server(handlers=[Everything()]))
        path.parent.mkdir(parents=True, exist_ok=True)
        server.add_insecure_port(f"unix:{path}")
        await server.start()


class DevicePlugin(OnBareGrpc, scripted.DevicePlugin):
    pass


class DraDriver(OnBareGrpc, scripted.DraDriver):
    def note_status(self, status):
        print("registered" if status.plugin_registered else status.error)


def block_the_loop(request):
    time.sleep(3600)


async def device_plugin(options):
    endpoint = options.name.rpartition("/")[2] + ".sock"
    plugin = DevicePlugin(Path("/var/lib/kubelet/device-plugins"), endpoint, options.name)
    plugin.devices = scripted.healthy("d0", "d1")
    if options.fault == "two-numa-nodes":
        plugin.devices = [(*device, numa) for numa, device in enumerate(plugin.devices)]
    node = {"host_path": options.node, "container_path": "/dev/thing", "permissions": "rw"}
    faults = {"hangs": scripted.hang, "blocks-loop": block_the_loop}
    plugin.allocate = faults.get(options.fault, scripted.allocated(devices=[node]))
    if options.fault == "registers-first":
        await plugin.register()
    await plugin.listen()
    if options.fault != "never-registers":
        await plugin.register()
    return plugin


async def dra_driver(options):
    root, name = Path(options.root), options.name
    kind = f"{name}/thing"

    def prepare(request):
        device = {"name": "thing", "containerEdits": {"env": ["THING=1"]}}
        spec = {"cdiVersion": "0.3.0", "kind": kind, "devices": [device]}
        if options.fault != "writes-no-spec":
            Path("/run/cdi/thing.json").write_text(json.dumps(spec))
        thing = dra.Device(pool_name="pool", device_name="thing", cdi_device_ids=[f"{kind}=thing"])
        return scripted.prepared(request, thing)

    registration_socket = root / "plugins_registry" / f"{name}-reg.sock"
    driver = DraDriver(registration_socket, root / "plugins" / name / "dra.sock", name)
    driver.prepare = prepare
    driver.info.endpoint = options.endpoint or driver.info.endpoint
    driver.info.supported_versions[:] = options.versions.split(",")
    await driver.listen()
    await driver.announce()
    return driver


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("name", help="a resource, or without a slash a DRA driver")
    parser.add_argument("--fault", default="")
    parser.add_argument("--node", default="/dev/zero")
    parser.add_argument("--root", default="/var/lib/kubelet")
    parser.add_argument("--endpoint")
    parser.add_argument("--versions", default="v1.DRAPlugin,v1beta1.DRAPlugin")
    options = parser.parse_args()
    _alive = await (device_plugin if "/" in options.name else dra_driver)(options)
    print("serving")
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
