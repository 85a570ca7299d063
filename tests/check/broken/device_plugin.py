"""Usage: python -m tests.check.broken.device_plugin FAULT [KUBELET_ROOT CDI_DIRECTORY]"""

import asyncio
import os
import sys
import threading
import time

from nodeplug._lib.wire import methods, sockets
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._lib.wire.server import stream, unary
from tests.check.broken import RESOURCE
from tests.check.broken.common import (
    BROKEN,
    CDI,
    FAULT,
    HOST_NODES,
    POLL_SECONDS,
    ROOT,
    UNPLUGGED,
    list_pods,
    listen,
    run,
    socket_name,
    sweep,
    write_spec,
)

DIRECTORY = ROOT / "device-plugins"
KUBELET = DIRECTORY / "kubelet.sock"
SOCKET = DIRECTORY / socket_name()
MISSED = FAULT == "knows-devices-from-start" and UNPLUGGED.exists()
RESTARTED = (ROOT / "has-run").exists()
(ROOT / "has-run").touch()
OPTIONS = pb.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)
IDS = {
    "no-devices": [],
    "duplicate-ids": ["foo-0", "foo-1", "foo-1", "foo-1"],
    "long-ids": [f"{'x' * 70}{i}" for i in range(4)],
    "random-ids": [os.urandom(4).hex() for _ in range(4)],
    "huge-list": [f"{i:04}{'x' * 5000}" for i in range(1000)],
}.get(FAULT, [f"foo-{i}" for i in range(4)])
if FAULT == "numbers-by-position":
    IDS = [str(i) for i in range(4)]
SENT_OPTIONS = {"other-options": pb.DevicePluginOptions(), "registers-no-options": None}


def host_nodes():
    nodes = HOST_NODES
    if (FAULT == "shuffles-at-start" and RESTARTED) or (
        FAULT == "numbers-by-position" and UNPLUGGED.exists()
    ):
        nodes = nodes[1:] + nodes[:1]
    return dict(zip(IDS, nodes, strict=False))


def spin():
    while True:
        pass


class Plugin:
    def __init__(self):
        self.streams = 0
        self.failures = 0
        self.dial_failed = False
        self.allocated = set()
        self.started = set()
        self.servers = []
        self.identity = None
        self.opened = 0
        self.busy = False
        self.earlier = []
        self.unplugged = False
        self.broken = False
        self.extra = None

    def routes(self):
        routes = [
            stream(methods.LIST_AND_WATCH, self.list_and_watch),
            unary(methods.ALLOCATE, self.allocate),
            unary(methods.GET_PREFERRED_ALLOCATION, self.prefer),
        ]
        if FAULT != "no-options":
            routes.append(unary(methods.GET_OPTIONS, self.options))
        if FAULT != "no-pre-start":
            routes.append(unary(methods.PRE_START_CONTAINER, self.pre_start))
        return routes

    async def options(self, request):
        return OPTIONS

    def devices(self):
        deaf = FAULT == "health-ends-with-first-stream" and self.opened > 1
        # What these faults have once seen stays so.
        if not (self.unplugged and FAULT == "never-replugs"):
            self.unplugged = UNPLUGGED.exists() and FAULT != "ignores-hardware"
        if not (self.broken and FAULT == "never-heals"):
            self.broken = BROKEN.exists() and FAULT != "ignores-hardware" and not deaf
        names = IDS
        if self.unplugged or MISSED:
            names = IDS[:-1] if FAULT == "numbers-by-position" else IDS[1:]
        good = "healthy" if FAULT == "lower-case-health" else "Healthy"
        numa = pb.TopologyInfo(nodes=[pb.NUMANode(ID=-1 if FAULT == "numa-minus-one" else 0)])
        sick = IDS[:1] if self.broken else []
        return [
            pb.Device(ID=name, health="Unhealthy" if name in sick else good, topology=numa)
            for name in names
        ]

    async def list_and_watch(self, request):
        self.streams += 1
        self.opened += 1
        if FAULT == "spins-after-restart" and self.opened > 1:
            threading.Thread(target=spin, daemon=True).start()
        try:
            sent = self.devices()
            for _ in range(20 if FAULT == "repeats-list" else 1):
                yield pb.ListAndWatchResponse(devices=sent)
            while FAULT == "blocks-while-listing":
                time.sleep(1)
            while FAULT != "ends-stream":
                await asyncio.sleep(POLL_SECONDS * 2)
                if (now := self.devices()) == sent and FAULT != "repeats-list-slowly":
                    continue
                if FAULT == "keeps-old-handler" and self.opened > 1:
                    await self.lose_update(now)
                yield pb.ListAndWatchResponse(devices=(sent := now))
        finally:
            self.streams -= FAULT not in ("ends-stream", "watches-only-files")

    async def lose_update(self, devices):
        """The first stream's handler takes it and fails, and the next finds a closed channel."""
        while self.devices() == devices:
            await asyncio.sleep(POLL_SECONDS)
        print("panic: send on closed channel")
        os._exit(2)

    async def allocate(self, request):
        wishes = [list(container.devices_ids) for container in request.container_requests]
        if FAULT == "lists-pods-when-needed":
            await list_pods()
        if FAULT == "crashes-on-no-id" and not all(wishes):
            print("panic: index out of range [0] with length 0")
            os._exit(2)
        if FAULT == "shares-one-node" and any(len(wish) > 1 for wish in wishes):
            raise RpcError(Code.INVALID_ARGUMENT, "one share for each container")
        if FAULT == "registers-more-later" and not self.extra:
            self.extra = asyncio.create_task(self.register(f"{RESOURCE}-late"))
            await self.extra
        for name in (name for wish in wishes for name in wish):
            if name not in IDS and FAULT == "crashes-on-unknown-id":
                print(f"panic: no device {name}")
                os._exit(2)
            if (name not in IDS and FAULT != "accepts-any-id") or FAULT == "refuses-allocate":
                raise RpcError(Code.NOT_FOUND, f"no device {name}")
            if name in self.allocated and FAULT == "tracks-use":
                raise RpcError(Code.FAILED_PRECONDITION, f"{name} is in use")
            self.allocated.add(name)
        if FAULT == "answers-per-device":
            wishes = [[name] for wish in wishes for name in wish]
        if FAULT == "repeats-its-answer":
            wishes = [wish for wish in wishes for _ in wish]
        if FAULT != "accumulates-across-calls":
            self.earlier = []
        return pb.AllocateResponse(container_responses=map(self.container, wishes))

    def container(self, names):
        if FAULT == "shares-one-node":
            return pb.ContainerAllocateResponse(envs={"SHARED": "1"})
        names = {"gives-first-only": names[:1], "gives-the-same": IDS[:1]}.get(FAULT, names)
        if FAULT.startswith("accumulates"):
            names = self.earlier = list(dict.fromkeys([*self.earlier, *names]))
        known = {} if FAULT == "missing-host-path" else host_nodes()
        response = pb.ContainerAllocateResponse()
        for name in names:
            response.devices.add(
                host_path=known.get(name, "/dev/nodeplug-missing"),
                container_path="/dev/foo" if FAULT == "one-container-path" else f"/dev/{name}",
                permissions="" if FAULT == "no-permissions" else "rw",
            )
            if name in known:
                response.cdi_devices.add(name=f"{RESOURCE}={name}")
                spec = "foo" if FAULT == "one-spec-file" else name
                write_spec(spec, RESOURCE, {name: {"env": ["FOO_READY=1"]}})
        response.envs["FOO"] = ",".join(names[-1:] if FAULT == "overwrites-variable" else names)
        if FAULT == "one-letter-kind":
            write_spec("short", "x/foo", {"a": {"env": ["A=1"]}})
            response.cdi_devices.add(name="x/foo=a")
        if FAULT == "no-cdi-spec":
            response.cdi_devices.add(name="example.com/foo=gone")
        if FAULT == "no-spec-for-annotation":
            response.annotations["cdi.k8s.io/foo"] = "example.com/foo=gone"
        return response

    async def prefer(self, request):
        if FAULT == "preference-fails":
            raise RpcError(Code.INTERNAL, "no topology")
        response = pb.PreferredAllocationResponse()
        for wish in request.container_requests:
            order = [*wish.must_include_deviceIDs, *wish.available_deviceIDs]
            order = IDS if FAULT == "prefers-the-first" else list(dict.fromkeys(order))
            response.container_responses.add(deviceIDs=order[: wish.allocation_size])
        return response

    async def pre_start(self, request):
        if self.started & set(request.devices_ids) and FAULT == "pre-starts-once":
            raise RpcError(Code.ALREADY_EXISTS, "already set up")
        if FAULT == "refuses-when-busy":
            if self.busy:
                raise RpcError(Code.ABORTED, "device or resource busy")
            self.busy = True
            await asyncio.sleep(0.2)
            self.busy = False
        self.started |= set(request.devices_ids)
        return pb.PreStartContainerResponse()

    async def listen(self):
        self.servers.append(await listen(SOCKET, self.routes()))
        self.identity = sockets.identity(SOCKET)

    async def register(self, name=RESOURCE):
        request = pb.RegisterRequest(
            version="v1beta1",
            endpoint=str(SOCKET) if FAULT == "absolute-endpoint" else SOCKET.name,
            resource_name="foo" if FAULT == "no-domain" else name,
            options=SENT_OPTIONS.get(FAULT, OPTIONS),
        )
        async with RpcClient(KUBELET) as client:
            await client.call(methods.REGISTER, request)
        if FAULT == "registers-first":
            await self.listen()
        for _ in range(500):
            if self.streams:
                break
            await asyncio.sleep(POLL_SECONDS / 2)

    async def work(self):
        sweep(DIRECTORY)
        for path in CDI.glob("*.json") if FAULT == "sweeps-every-spec" else ():
            path.unlink()
        if FAULT == "lists-pods-when-needed":
            await list_pods()
        if FAULT == "spins":
            threading.Thread(target=spin, daemon=True).start()
        if FAULT == "needs-the-kubelet-at-start" and not KUBELET.exists():
            await self.listen()
            return
        if FAULT == "never-registers":
            print("waiting for the firmware")
            return
        if FAULT != "registers-first":
            await self.listen()
        while True:
            await self.keep_listening()
            if FAULT == "registers-more-soon" and self.streams and not self.extra:
                await asyncio.sleep(0.3)
                self.extra = asyncio.create_task(self.register(f"{RESOURCE}-late"))
            if not self.streams:
                await self.try_to_register()
            await asyncio.sleep(POLL_SECONDS)

    async def keep_listening(self):
        if self.identity and not SOCKET.exists():
            if FAULT == "notices-late" and not self.dial_failed:
                return
            if FAULT == "exits-with-kubelet":
                sys.exit("the kubelet has restarted")
            if FAULT != "watches-only-stream" or not self.streams:
                await self.listen()
                if FAULT == "watches-only-files":
                    self.streams = 0

    async def try_to_register(self):
        kubelet_was_up = sockets.probe(KUBELET) is sockets.State.LISTENING
        try:
            await self.register()
            self.failures = 0
        except RpcError as error:
            print("cannot register:", error)
            if FAULT == "registers-first":
                sys.exit(1)
            self.failures += 1
            self.dial_failed = "failed to dial" in error.message
            cut_off = kubelet_was_up and "failed to connect" not in error.message
            if (FAULT == "gives-up" and self.failures > 2) or (
                FAULT == "gives-up-if-cut" and cut_off
            ):
                await asyncio.Event().wait()
        if FAULT == "registers-once":
            await asyncio.Event().wait()


run(Plugin().work, [SOCKET])
