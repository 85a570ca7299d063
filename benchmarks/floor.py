"""The least that a device plugin on grpc.aio can do: constant replies, and no checks."""

import asyncio
import sys

import grpc

from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb


async def get_options(request, context):
    return pb.DevicePluginOptions()


async def list_and_watch(request, context):
    devices = [pb.Device(ID=f"foo-{index}", health="Healthy") for index in range(8)]
    yield pb.ListAndWatchResponse(devices=devices)
    await asyncio.Event().wait()


async def allocate(request, context):
    response = pb.AllocateResponse()
    edits = response.container_responses.add()
    edits.devices.add(host_path="/dev/null", container_path="/dev/foo", permissions="rw")
    return response


def encode(message):
    return message.SerializeToString()


async def serve(directory):
    unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
    handlers = {
        "GetDevicePluginOptions": unary(get_options, pb.Empty.FromString, encode),
        "ListAndWatch": stream(list_and_watch, pb.Empty.FromString, encode),
        "Allocate": unary(allocate, pb.AllocateRequest.FromString, encode),
    }
    service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)
    server = grpc.aio.server(handlers=[service])
    server.add_insecure_port(f"unix:{directory}/floor.sock")
    await server.start()
    async with grpc.aio.insecure_channel(f"unix:{directory}/kubelet.sock") as channel:
        await channel.unary_unary("/v1beta1.Registration/Register", encode)(
            pb.RegisterRequest(version="v1beta1", endpoint="floor.sock", resource_name="a.ai/foo")
        )
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
