"""The command line, sockets and stopping, and the faults that both APIs share."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

from nodeplug._lib.wire import pod_resources, sockets
from nodeplug._lib.wire.errors import RpcError
from nodeplug._lib.wire.server import Server

FAULT = sys.argv[1]
ROOT, CDI = map(Path, sys.argv[2:] or ["/var/lib/kubelet", "/var/run/cdi"])
PREFIX = "broken-"
POLL_SECONDS = 0.02
HOST_NODES = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random"]
UNPLUGGED, BROKEN = ROOT / "unplugged", ROOT / "broken"

_PREFACE_BYTES = 24
_HEADERS, _PING = 1, 6


def socket_name():
    fixed = FAULT in ("fixed-socket-name", "trips-over-stale-socket")
    return f"{PREFIX}{'plugin' if fixed else os.urandom(4).hex()}.sock"


def sweep(directory):
    """Remove the dead sockets of earlier instances."""
    for path in directory.glob("*.sock"):
        if FAULT == "sweeps-every-socket" and path.name != "kubelet.sock":
            path.unlink()
        elif path.name.startswith(PREFIX) and sockets.probe(path) is sockets.State.DEAD:
            if FAULT == "trips-over-stale-socket":
                sys.exit(f"listen unix {path}: bind: address already in use")
            if FAULT != "hoards-sockets":
                path.unlink(missing_ok=True)


def write_spec(name, kind, devices, version="0.5.0"):
    """`devices` are container edits by name."""
    listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
    CDI.mkdir(exist_ok=True)
    written = CDI / f"{name}.tmp"
    written.write_text(json.dumps({"cdiVersion": version, "kind": kind, "devices": listed}))
    written.rename(CDI / f"{name}.json")


async def list_pods():
    with contextlib.suppress(OSError, RpcError):
        await pod_resources.list_pods(ROOT / "pod-resources/kubelet.sock", 30)


async def _watch_pods():
    """Both plugins write a CDI spec when a pod gets a device."""
    while FAULT in ("polls-pods-while-held", "lists-pods-late") and not any(CDI.glob("*.json")):
        await asyncio.sleep(POLL_SECONDS)
    if FAULT == "lists-pods-late":
        await asyncio.sleep(0.5)
        await list_pods()
    while FAULT.startswith("polls-pods"):
        await list_pods()
        await asyncio.sleep(POLL_SECONDS * 5)


async def listen(path, routes):
    if FAULT not in ("strict-authority", "hates-pings"):
        return await Server.start(path, routes)
    # grpc has neither fault, so a relay in front of it hangs up as a stricter server would.
    hidden = ROOT / f".{os.urandom(4).hex()}"
    server = await Server.start(hidden, routes)
    server.relay = await asyncio.start_unix_server(lambda *ends: _relay(hidden, *ends), path)
    return server


async def _relay(hidden, reader, writer):
    inner_reader, inner_writer = await asyncio.open_unix_connection(hidden)

    async def answers():
        with contextlib.closing(writer):
            while data := await inner_reader.read(65536):
                writer.write(data)

    task = asyncio.create_task(answers())
    with contextlib.suppress(EOFError, OSError), contextlib.closing(inner_writer):
        inner_writer.write(await reader.readexactly(_PREFACE_BYTES))
        idle = True
        while True:
            header = await reader.readexactly(9)
            payload = await reader.readexactly(int.from_bytes(header[:3]))
            idle &= header[3] != _HEADERS
            if FAULT == "hates-pings" and idle and header[3] == _PING and not header[4]:
                break
            path_as_authority = b".sock" in payload and header[3] == _HEADERS
            if FAULT == "strict-authority" and path_as_authority:
                break
            inner_writer.write(header + payload)
    task.cancel()
    writer.close()


def run(work, paths, on_stop=None):
    """Run `work` until SIGTERM, and then remove the sockets at `paths`."""

    async def main():
        stop = asyncio.Event()
        handler = (lambda: None) if FAULT == "ignores-sigterm" else stop.set
        if FAULT != "no-signal-handler":
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, handler)
        async with asyncio.TaskGroup() as group:
            group.create_task(work())
            group.create_task(_watch_pods())
            await stop.wait()
            if on_stop:
                await on_stop()
            if FAULT != "leaves-sockets":
                for path in paths:
                    path.unlink(missing_ok=True)
            os._exit(0)

    if FAULT == "exits":
        sys.exit("cannot open /dev/foo: no such device")
    asyncio.run(main())
