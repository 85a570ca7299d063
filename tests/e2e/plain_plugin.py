"""A device plugin or DRA driver on bare grpcio, with the mistakes that people make.

It prints the name of every call that it gets. The test publishes a driver's slices.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path

import grpc

from nodeplug.wire.messages import deviceplugin_pb2 as dp
from nodeplug.wire.messages import dra_pb2 as dra
from nodeplug.wire.messages import registration_pb2 as reg

PLUGINS = Path("/var/lib/kubelet/device-plugins")


async def listen(path, services):
    def handler(name, function):
        async def unary(request, context):
            print("call", name, flush=True)
            return (await function(request)).SerializeToString()

        async def stream(request, context):
            print("call", name, flush=True)
            await function(lambda message: context.write(message.SerializeToString()))

        if name == "ListAndWatch":
            return grpc.unary_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    class Everything(grpc.GenericRpcHandler):
        def service(self, details):
            name = details.method.rpartition("/")[2]
            if name in services:
                return handler(name, services[name])
            print("unimplemented", name, flush=True)
            return None

    server = grpc.aio.server(handlers=[Everything()])
    path.parent.mkdir(parents=True, exist_ok=True)
    server.add_insecure_port(f"unix:{path}")
    await server.start()
    return server


def answer(message):
    async def function(request):
        return message

    return function


async def device_plugin(options):
    endpoint = options.name.rpartition("/")[2] + ".sock"

    async def list_and_watch(send):
        devices = [dp.Device(ID=f"d{number}", health="Healthy") for number in range(2)]
        await send(dp.ListAndWatchResponse(devices=devices))
        while options.fault == "blocks-loop":
            time.sleep(1)
        await asyncio.Event().wait()

    async def allocate(request):
        if options.fault == "hangs":
            await asyncio.Event().wait()
        node = dp.DeviceSpec(host_path=options.node, container_path="/dev/thing", permissions="rw")
        reply = dp.ContainerAllocateResponse(devices=[node])
        return dp.AllocateResponse(container_responses=[reply])

    async def register():
        request = dp.RegisterRequest(
            version="v1beta1", endpoint=endpoint, resource_name=options.name
        )
        async with grpc.aio.insecure_channel(f"unix:{PLUGINS}/kubelet.sock") as channel:
            await channel.unary_unary("/v1beta1.Registration/Register")(request.SerializeToString())

    if options.fault == "registers-first":
        await register()
    services = {
        "GetDevicePluginOptions": answer(dp.DevicePluginOptions()),
        "ListAndWatch": list_and_watch,
        "Allocate": allocate,
    }
    server = await listen(PLUGINS / endpoint, services)
    if options.fault != "never-registers":
        await register()
    return [server]


async def dra_driver(options):
    root = Path(options.root)
    endpoint = root / "plugins" / options.name / "dra.sock"
    kind = f"{options.name}/thing"

    async def notify(request):
        status = reg.RegistrationStatus.FromString(request)
        print("registered" if status.plugin_registered else status.error, flush=True)
        return reg.RegistrationStatusResponse()

    async def prepare(request):
        reply = dra.NodePrepareResourcesResponse()
        for claim in dra.NodePrepareResourcesRequest.FromString(request).claims:
            device = {"name": "thing", "containerEdits": {"env": ["THING=1"]}}
            spec = {"cdiVersion": "0.3.0", "kind": kind, "devices": [device]}
            if options.fault != "writes-no-spec":
                Path("/run/cdi/thing.json").write_text(json.dumps(spec))
            reply.claims[claim.uid].devices.add(
                pool_name="pool", device_name="thing", cdi_device_ids=[f"{kind}=thing"]
            )
        return reply

    async def unprepare(request):
        reply = dra.NodeUnprepareResourcesResponse()
        for claim in dra.NodeUnprepareResourcesRequest.FromString(request).claims:
            reply.claims[claim.uid].SetInParent()
        return reply

    info = reg.PluginInfo(
        type="DRAPlugin",
        name=options.name,
        endpoint=options.endpoint or str(endpoint),
        supported_versions=options.versions.split(","),
    )
    service = {"NodePrepareResources": prepare, "NodeUnprepareResources": unprepare}
    registration = {"GetInfo": answer(info), "NotifyRegistrationStatus": notify}
    return [
        await listen(endpoint, service),
        await listen(root / "plugins_registry" / f"{options.name}-reg.sock", registration),
    ]


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("name", help="a resource, or without a slash a DRA driver")
    parser.add_argument("--fault", default="")
    parser.add_argument("--node", default="/dev/zero")
    parser.add_argument("--root", default="/var/lib/kubelet")
    parser.add_argument("--endpoint")
    parser.add_argument("--versions", default="v1.DRAPlugin,v1beta1.DRAPlugin")
    options = parser.parse_args()
    servers = await (device_plugin if "/" in options.name else dra_driver)(options)
    print("serving", flush=True)
    await servers[0].wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main())
