"""The load that many nodes' DRA drivers put on one real API server."""

import asyncio
import contextlib
import contextvars
import logging
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import httpcore2

import nodeplug
from benchmarks.contenders import TIMEOUT
from benchmarks.tables import duration, table
from nodeplug.kubelet.apiserver import RealApiServer

_NODES = 200
_LARGE_CLUSTER = 5000
_IDLE_SECONDS = 15
_OUTAGE_SECONDS = 5

_node = contextvars.ContextVar("node", default=None)


class Foo(nodeplug.Driver):
    name = "example.ai"

    def discover(self):
        return [nodeplug.Device(f"foo-{index}", resource="foo") for index in range(8)]


class Traffic:
    """Counts at the clients, as a server that is down counts nothing."""

    def __init__(self):
        self._requests = []
        self._watching = set()
        self._all_watching = asyncio.Event()
        self._began = time.monotonic()

    def counting(self):
        send = httpcore2.AsyncConnectionPool.handle_async_request

        async def send_and_count(pool, request):
            if not (node := _node.get()):
                return await send(pool, request)
            try:
                response = await send(pool, request)
            except Exception:
                self._requests.append((time.monotonic(), "unanswered"))
                raise
            kind = "read" if request.method == b"GET" else "write"
            if b"watch=true" in request.url.target and response.status == 200:
                kind = "watch"
                self._watching.add(node)
                if len(self._watching) == _NODES:
                    self._all_watching.set()
            self._requests.append((time.monotonic(), kind))
            return response

        return mock.patch.object(
            httpcore2.AsyncConnectionPool, "handle_async_request", send_and_count
        )

    async def all_watching(self):
        await self._all_watching.wait()

    def end_phase(self, name):
        """Its row of the table."""
        kinds = Counter(kind for _, kind in self._requests)
        answered = [int(at - self._began) for at, kind in self._requests if kind != "unanswered"]
        row = (
            name,
            duration(time.monotonic() - self._began),
            *(f"{kinds[kind]:,}" for kind in ("read", "watch", "write", "unanswered")),
            max(Counter(answered).values(), default=0),
            f"{len(answered) * _LARGE_CLUSTER // _NODES:,}",
        )
        self.__init__()
        return row


async def _serve(name, directory):
    _node.set(name)
    root = directory / name
    for needed in ("plugins", "plugins_registry"):
        (root / needed).mkdir(parents=True)
    await nodeplug.serve(
        Foo(),
        api="dra",
        node_name=name,
        kubelet_root=root,
        cdi_directory=root / "cdi",
        kubeconfig=directory / "kubeconfig",
        runtime_socket=root / "none",
        assume_cdi=True,
    )


async def _phases(api, traffic):
    await traffic.all_watching()
    await api.wait_for("ResourceSlice", lambda slices: len(slices) == _NODES)
    yield traffic.end_phase("All start at once, to all published")
    await asyncio.sleep(_IDLE_SECONDS)
    yield traffic.end_phase("Idle")
    await api.stop()
    await asyncio.sleep(_OUTAGE_SECONDS)
    yield traffic.end_phase("API server down")
    await api.start()
    await traffic.all_watching()
    await asyncio.sleep(1)  # for any write that the new lists bring about
    yield traffic.end_phase("API server starts, to all watching")


async def fleet(peers):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with contextlib.AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="np")))
        api = await stack.enter_async_context(RealApiServer(directory / "api"))
        api.write_kubeconfig(directory / "kubeconfig")
        names = [f"node-{index}" for index in range(_NODES)]
        for name in names:
            await api.create("Node", {"metadata": {"name": name}})
        logging.disable()  # no kubelet comes, and each driver would say so
        stack.callback(logging.disable, logging.NOTSET)
        traffic = Traffic()
        stack.enter_context(traffic.counting())
        async with asyncio.timeout(2 * TIMEOUT), asyncio.TaskGroup() as tasks:
            drivers = [tasks.create_task(_serve(name, directory)) for name in names]
            rows = [row async for row in _phases(api, traffic)]
            for driver in drivers:
                driver.cancel()
    header = ["Phase", "Took", "Reads", "Watches", "Writes", "Failed connections"]
    header += ["Busiest second", f"Requests at {_LARGE_CLUSTER:,} nodes"]
    return table(f"{_NODES} nodes and one API server", header, rows)
