import asyncio
import contextlib

import prometheus_client
import pytest

import nodeplug
from nodeplug._lib.wire.methods import GET_INFO
from nodeplug.errors import Reason
from nodeplug.plugin.observe import http
from nodeplug.plugin.sockets import ServedSockets
from tests.plugin.rig import NAME, Listed
from tools.waiting import eventually


@pytest.fixture
async def served(rig, monkeypatch):
    return await serve_with_listener(rig, monkeypatch)


async def serve_with_listener(rig, monkeypatch):
    """A plugin, and its listener's address."""
    bound = http._bind("127.0.0.1:0")
    monkeypatch.setattr(http, "_bind", lambda address: bound)
    return await rig.serve(Listed(), listen=":0"), bound.getsockname()


async def send(address, request):
    reader, writer = await asyncio.open_connection(*address)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write(request)
        return (await reader.read()).decode()
    return ""


async def get(address, path):
    head, _, body = (await send(address, f"GET {path} HTTP/1.1\r\n\r\n".encode())).partition(
        "\r\n\r\n"
    )
    return int(head.split()[1]), body


async def test_ready_needs_the_kubelet_and_health_does_not(rig, served):
    plugin, address = served
    assert await get(address, "/ready?verbose") == await get(address, "/health") == (200, "")
    await rig.stop()
    await eventually(lambda: "waiting for the kubelet" in plugin.status.reason)
    status, reason = await get(address, "/ready")
    assert (status, reason.startswith("waiting for the kubelet")) == (503, True)
    assert await get(address, "/health") == (200, "")


async def test_ready_looks_at_what_sends_no_event(served):
    plugin, address = served

    async def look():
        plugin.status.set("disk", Reason("unwritable", "the disk is full"))

    with plugin.status.refreshed_by(lambda: asyncio.create_task(look())):
        assert await get(address, "/ready") == (503, "the disk is full\n")


async def test_idle_connections_leave_descriptors_for_pods(served, monkeypatch):
    monkeypatch.setattr(http.resource, "getrlimit", lambda kind: (64, 64))
    idle = [await asyncio.open_connection(*served[1]) for _ in range(9)]
    assert await asyncio.wait_for(idle[0][0].read(), http._CONNECTION_SECONDS - 1) == b""
    for _, writer in idle:
        writer.close()


async def test_health_makes_a_real_call(rig, monkeypatch):
    listen = ServedSockets.listen

    def probing_what_is_not_served(sockets, path, routes, probe):
        return listen(sockets, path, routes, GET_INFO)

    monkeypatch.setattr(ServedSockets, "listen", probing_what_is_not_served)
    _, address = await serve_with_listener(rig, monkeypatch)
    status, reason = await get(address, "/health")
    assert (status, "Unimplemented" in reason) == (503, True)


async def test_metrics(rig, served):
    await rig.run_pod({NAME: 2})
    lines = (await get(served[1], "/metrics"))[1].splitlines()
    assert 'nodeplug_devices{resource="example.ai/foo"} 2.0' in lines
    assert 'nodeplug_allocations_total{resource="example.ai/foo"} 1.0' in lines
    assert 'nodeplug_hook_calls_total{hook="discover",outcome="ok"} 1.0' in lines
    assert "nodeplug_ready 1.0" in lines


async def test_the_listener_is_get_only_and_bounded(served):
    _, address = served
    assert (await send(address, b"POST /health HTTP/1.1\r\n\r\n")).startswith("HTTP/1.1 405")
    assert (await get(address, "/etc/passwd"))[0] == 404
    assert await send(address, b"GET /" + b"x" * 20_000) == ""
    idle = [await asyncio.open_connection(*address) for _ in range(http._MAX_CONNECTIONS)]
    assert await get(address, "/health") == (200, "")
    assert await idle[0][0].read() == b""
    for _, writer in idle:
        writer.close()


def test_bad_addresses():
    with http._bind("127.0.0.1:0") as taken:
        for address in ("8080", ":http", ":99999", f"127.0.0.1:{taken.getsockname()[1]}"):
            with pytest.raises(nodeplug.ConfigError, match="--listen"):
                http._bind(address)


@pytest.fixture
def gauge():
    gauge = prometheus_client.Gauge("authors_heat", "An author's own metric.")
    yield gauge
    prometheus_client.REGISTRY.unregister(gauge)


async def test_an_authors_hung_metric_stalls_neither_pods_nor_our_metrics(rig, served, gauge):
    gate = rig.gate()
    gauge.set_function(lambda: gate.block() or 7)
    scrape = asyncio.create_task(get(served[1], "/metrics"))
    await gate.reached.wait()
    rig.clock.advance(http._COLLECT_SECONDS)
    status, text = await scrape
    assert (status, "nodeplug_ready" in text, "authors_heat" in text) == (200, True, False)
    assert (await rig.run_pod({NAME: 1})).phase == "Running"


async def test_an_authors_failing_metric_is_logged_once(served, gauge, caplog):
    gauge.set_function(lambda: 1 / 0)
    for _ in range(2):
        assert "nodeplug_ready 1.0" in (await get(served[1], "/metrics"))[1]
    assert caplog.text.count("ZeroDivisionError") == 1
    gauge.set_function(lambda: 7)
    assert "authors_heat 7.0" in (await get(served[1], "/metrics"))[1]
