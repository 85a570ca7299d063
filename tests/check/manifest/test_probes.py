import asyncio

import grpc

from nodeplug.check.manifest import probes, schema
from nodeplug.check.manifest.workload import Probe


async def failure(kind, **handler):
    probe = Probe("liveness", kind, schema.ProbeHandler(**handler), schema.ProbeSpec())
    return await probes.failure(probe, 30, None)


async def test_http_and_tcp_probes():
    async def answer(reader, writer):
        if request := await reader.read(4096):
            writer.write(b"HTTP/1.0 %d X\r\n\r\n" % (204 if b"GET /live " in request else 503))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        assert await failure("tcpSocket", port=port) == ""
        assert await failure("httpGet", port=port, path="live") == ""
        assert await failure("httpGet", port=port) == f"GET / on port {port} gave 503"
    assert "refused" in await failure("tcpSocket", port=port)


async def test_a_grpc_probe_asks_for_its_service():
    async def check(request, context):
        return b"\x08\x01" if request == b"\x0a\x04live" else b"\x08\x02"

    methods = {"Check": grpc.unary_unary_rpc_method_handler(check)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        assert await failure("grpc", port=port, service="live") == ""
        assert "not SERVING" in await failure("grpc", port=port)
    finally:
        await server.stop(None)
