"""gRPC's standard health service, which a kubelet's probe calls over TCP."""

from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

_SERVING = 1


async def health_failure(address: str, service: str, seconds: float) -> str:
    """Why it is not serving, or nothing. The two messages have one field each, as wrappers do."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(address, options) as channel:
        check: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            answer = await check(StringValue(value=service).SerializeToString(), timeout=seconds)
            serving = Int32Value.FromString(answer).value == _SERVING
        except grpc.aio.AioRpcError as error:
            return f"the health service at {address} gave {error.code().name}"
        except DecodeError:
            serving = False
    return "" if serving else f"the health service at {address} is not SERVING"
