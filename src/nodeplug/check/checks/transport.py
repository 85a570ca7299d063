"""gRPC and HTTP/2 details that differ between languages."""

import asyncio
import contextlib
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nodeplug._lib.host import layout
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages.health_pb2 import HEALTHY
from nodeplug._text import count
from nodeplug.check.context import CheckContext, Refused
from nodeplug.check.definition import check
from nodeplug.check.errors import Fail, Skip, Warn, some
from nodeplug.check.plugins import CheckedDriver, checked_drivers, checked_resources

_ANSWERS = ("device-plugin.answers-while-listing",)
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS, _PING, _GOAWAY, _ACK = 4, 6, 7, 1


@dataclass(frozen=True)
class _Socket:
    path: Path
    method: methods.Unary[Any, Any]  # a call without effects
    senders: dict[str, str]  # each kind of authority that kubelets send here, and which ones do


def _sockets(context: CheckContext) -> list[_Socket]:
    registry = context.files.root / layout.REGISTRY
    found = []
    for path in sorted(context.files.sockets()):
        if path.is_relative_to(registry):
            found.append(_Socket(path, methods.GET_INFO, {"an encoded path": "1.29 and newer"}))
        elif path.parent == context.files.plugin_directory:
            senders = {"a raw path": "1.25 and older", "localhost": "1.26 and newer"}
            found.append(_Socket(path, methods.GET_OPTIONS, senders))
    for name, info in context.record.infos.items():
        for service in [s for s in info.response.supported_versions if s in methods.UNPREPARE][:1]:
            senders = {"an encoded path": "1.29 to 1.33", "localhost": "1.34 and newer"}
            found.append(_Socket(context.endpoint(name), methods.UNPREPARE[service], senders))
    return found


async def _rejected_authorities(socket: _Socket, seconds: float) -> dict[str, RpcError]:
    authorities = {
        "localhost": "localhost",
        "a raw path": str(socket.path),
        "an encoded path": quote(str(socket.path), safe=""),
    }
    rejected = {}

    async def call(kind: str) -> None:
        try:
            async with RpcClient(socket.path, authority=authorities[kind]) as client:
                await client.call(socket.method, timeout=seconds)
        except RpcError as error:
            rejected[kind] = error

    await asyncio.gather(*map(call, authorities))
    # What fails alike for all three is not about the header.
    return {} if len(rejected) == len(authorities) else rejected


@check(
    "grpc.authority",
    "Every :authority header is accepted",
    severity="fail",
    expected="Each socket answers whether the header is 'localhost', its path, or its path "
    "percent-encoded.",
    why="Kubelets send all three, depending on their version and the socket. Strict HTTP/2 servers "
    "reset such calls with PROTOCOL_ERROR.",
    fix="Use an HTTP/2 library that does not validate :authority on Unix sockets, or turn that "
    "off.",
    at_start=True,
)
async def authority(context: CheckContext) -> str:
    if not (sockets := _sockets(context)):
        raise Skip("it has no socket under the kubelet's root")
    outcomes = await asyncio.gather(
        *(_rejected_authorities(s, context.limits.call) for s in sockets)
    )
    minor = ""
    for socket, rejected in zip(sockets, outcomes, strict=True):
        for kind, error in sorted(rejected.items()):
            seen = f"{socket.path.name} rejects {kind} as :authority"
            if kind in socket.senders:
                raise Fail(f"{seen}, which Kubernetes {socket.senders[kind]} sends: {error}")
            minor = f"{seen}, which other builds of the kubelet may send: {error}"
    if minor:
        raise Warn(minor)
    return f"{count(len(sockets), 'socket')} treated all three alike"


@check(
    "grpc.ping",
    "A ping on an idle connection is answered",
    severity="warn",
    expected="One HTTP/2 PING is acknowledged, and the connection stays open.",
    why="The kubelet sends no keepalives, but gRPC clients also ping to measure a connection. A "
    "server that hangs up on them loses its registration.",
    fix="Leave PING frames to the HTTP/2 library, and relax its keepalive enforcement.",
    needs=_ANSWERS,
)
async def ping(context: CheckContext) -> str:
    await context.ready()
    for name in (*context.resources, *context.drivers):
        path = context.endpoint(name)
        try:
            async with asyncio.timeout(context.limits.call):
                await _ping(path)
        except TimeoutError:
            raise Fail(f"{path.name} did not acknowledge it in {context.limits.call:g} s") from None
        except (OSError, EOFError):
            raise Fail(f"{path.name} hung up") from None
    return "it was acknowledged"


async def _ping(path: Path) -> None:
    """gRPC libraries do not say whether a ping was answered, so this speaks HTTP/2 itself."""
    reader, writer = await asyncio.open_unix_connection(path)
    with contextlib.closing(writer):
        writer.write(_PREFACE + _frame(_SETTINGS) + _frame(_PING, payload=b"nodeplug"))
        while True:
            header = await reader.readexactly(9)
            await reader.readexactly(int.from_bytes(header[:3]))
            kind, acknowledges = header[3], header[4] & _ACK
            if kind == _GOAWAY:
                raise EOFError
            if kind == _SETTINGS and not acknowledges:
                writer.write(_frame(_SETTINGS, _ACK))
            if kind == _PING and acknowledges:
                return


def _frame(kind: int, flags: int = 0, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + bytes(4) + payload


@check(
    "grpc.advertised",
    "What is advertised is implemented",
    severity="fail",
    expected="No service in GetInfo, and no call that the device plugin's options ask for, is "
    "UNIMPLEMENTED.",
    why="The kubelet never falls back to another service: pods fail. It calls a missing health "
    "service again every five seconds.",
    fix="Derive what is advertised from what is registered with the gRPC server.",
    needs=_ANSWERS,
)
async def advertised(context: CheckContext) -> str:
    await context.ready()
    called: list[str] = []

    async def require(what: str, call: Awaitable[object]) -> None:
        called.append(what)
        try:
            await call
        except Refused as error:
            if error.code is Code.UNIMPLEMENTED:
                raise Fail(f"it advertises {what}, and {error}") from None

    for resource in checked_resources(context):
        devices = list(filter(context.is_chosen, context.record.healthy(resource.name)))
        if devices and resource.options.get_preferred_allocation_available:
            await require("GetPreferredAllocation", resource.prefer(devices, [], 1))
        if devices and resource.options.pre_start_required:
            await require("PreStartContainer", resource.pre_start(devices[0]))
    for driver in checked_drivers(context):
        for service in (s for s in driver.services if s in methods.PREPARE):
            prepare, unprepare = methods.PREPARE[service], methods.UNPREPARE[service]
            await require(service, driver.call(prepare, prepare.request()))
            await require(service, driver.call(unprepare, unprepare.request()))
        for service in (s for s in driver.services if s in methods.WATCH_HEALTH):
            called.append(service)
            try:
                await _first_health(driver, service, context.limits.idle)
            except RpcError as error:
                if error.code is Code.UNIMPLEMENTED:
                    raise Warn(f"it advertises {service}, and that fails: {error}") from None
    if not called:
        raise Skip("it advertises nothing optional")
    return f"it implements {some(called)}"


async def _first_health(driver: CheckedDriver, service: str, seconds: float) -> Any:
    """The first message of the health stream, or None. Raises RpcError."""
    async with RpcClient(driver.endpoint) as client:
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(seconds),
                contextlib.aclosing(client.stream(methods.WATCH_HEALTH[service])) as messages,
            ):
                return await anext(messages, None)
    return None


@check(
    "dra.health",
    "Health reports name published devices",
    severity="warn",
    expected="An advertised health stream reports at once, and its healthy devices are in the "
    "driver's slices.",
    why="The kubelet matches reports by pool and device name. Otherwise pods show Unknown for "
    "ever.",
    fix="Send the state of every device when the stream opens, under its name in the slice.",
)
async def health(context: CheckContext) -> str:
    await context.ready()
    reported: set[str] = set()
    for driver in checked_drivers(context):
        for service in (s for s in driver.services if s in methods.WATCH_HEALTH):
            try:
                message = await _first_health(driver, service, context.limits.call)
            except RpcError as error:
                if error.code is Code.UNIMPLEMENTED:
                    raise Skip(f"{service} is not implemented") from None
                raise Fail(f"{service} failed: {error}") from None
            if not message or not message.devices:
                raise Fail(f"{service} reported no device in {context.limits.call:g} s")
            healthy = [d.device for d in message.devices if d.health == HEALTHY]
            reported |= (names := {f"{d.pool_name}/{d.device_name}" for d in healthy})
            if unknown := names - set(context.record.published(driver.name)):
                raise Fail(f"it reports {some(unknown)}, which no slice has")
    if not reported:
        raise Skip("it reports no device as healthy")
    return f"{count(len(reported), 'device')} reported healthy"
