"""Usage: python -m tests.check.broken.dra_driver FAULT [KUBELET_ROOT CDI_DIRECTORY]"""

import asyncio

from nodeplug._lib.kube.client import ApiClient, resource_version
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.messages import health_pb2, registration_pb2
from nodeplug._lib.wire.server import stream, unary
from tests.check.broken import DRIVER
from tests.check.broken.common import FAULT, POLL_SECONDS, ROOT, listen, run, socket_name, sweep
from tests.check.broken.dra_claims import STATE, Claims
from tests.check.broken.dra_slices import NAMES, NODE, Slices

REGISTRATION_SOCKET = ROOT / "plugins_registry" / socket_name()
SERVICE_SOCKET = STATE / socket_name()
HEALTH = "v1alpha1.DRAResourceHealth"


class Driver:
    async def work(self):
        STATE.mkdir(parents=True, exist_ok=True)
        sweep(STATE)
        sweep(REGISTRATION_SOCKET.parent)
        async with ApiClient.load() as client, asyncio.TaskGroup() as group:
            version = await resource_version(client)
            if FAULT == "needs-settings":
                await client.collection("v1", "configmaps", "default").get("settings")
            self.claims, self.slices = Claims(client, version), Slices(client, version)
            group.create_task(self.slices.keep())
            group.create_task(self.slices.follow_hardware())
            await self.keep_listening()

    async def keep_listening(self):
        served = ["v1beta1.DRAPlugin"] if FAULT == "serves-only-beta" else methods.PREPARE
        routes = {
            SERVICE_SOCKET: [
                *(unary(methods.PREPARE[name], self.claims.prepare) for name in served),
                *(unary(methods.UNPREPARE[name], self.claims.unprepare) for name in served),
                *([] if FAULT == "no-health" else [stream(methods.WATCH_HEALTH[HEALTH], health)]),
            ],
            REGISTRATION_SOCKET: [
                unary(methods.GET_INFO, get_info),
                unary(methods.NOTIFY_REGISTRATION_STATUS, notified),
            ],
        }
        servers = [await listen(path, routes[path]) for path in routes]
        while FAULT != "fixed-socket-name":
            servers += [await listen(path, routes[path]) for path in routes if not path.exists()]
            await asyncio.sleep(POLL_SECONDS)
        await asyncio.Event().wait()

    async def stop(self):
        await self.slices.withdraw()


async def get_info(request):
    return registration_pb2.PluginInfo(
        type="DRAPlugin",
        name=DRIVER,
        endpoint="/plugin/dra.sock" if FAULT == "container-endpoint" else str(SERVICE_SOCKET),
        supported_versions=["1.0.0"] if FAULT == "alpha-version" else [*methods.PREPARE, HEALTH],
    )


async def notified(status):
    if status.plugin_registered:
        print("registered", flush=True)
    elif FAULT != "hides-refusal":
        print("the kubelet refused:", status.error)
    return registration_pb2.RegistrationStatusResponse()


async def health(request):
    response = health_pb2.NodeWatchResourcesResponse()
    pool = DRIVER if FAULT == "health-of-wrong-pool" else NODE
    for name in NAMES:
        device = health_pb2.DeviceIdentifier(pool_name=pool, device_name=name)
        response.devices.add(device=device, health=health_pb2.HEALTHY)
    yield response
    await asyncio.Event().wait()


driver = Driver()
run(driver.work, [REGISTRATION_SOCKET, SERVICE_SOCKET], driver.stop)
