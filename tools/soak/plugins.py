"""The three plugins under test, and their hardware. Each feeds pods of its own *lanes*."""

import asyncio
import itertools
import json
import os
import stat
import threading
import time
from pathlib import Path

from tools import hook_journal
from tools.cluster import Served
from tools.cluster.components import SERVER
from tools.cluster.sandbox import shell
from tools.proxy import Proxy
from tools.soak.verdicts import SLOW, STUCK, Life
from tools.usb import NumberedUsb

APIS = ("device-plugin", "dra")
# Each piece of hardware has a device number of its own, and its minor in hex as its name.
MAJOR = 240  # kept for local use. No container opens these nodes.


def number_of(name):
    return os.makedev(MAJOR, int(name.rpartition("-")[2], 16))


class Instance(Served):
    """One process of a plugin."""

    def complaint(self, probe):
        """Why /health or /ready fails, or None."""
        status, text = self.probe(probe)
        return None if status == 200 else f"{self.process.log_path.name} {probe}: {text.strip()}"

    def open_files(self):
        descriptors = Path(f"/proc/{self.process.pid}/fd").iterdir()
        return sorted(os.path.basename(os.path.realpath(each)) for each in descriptors)

    def usage(self):
        directory = Path(f"/proc/{self.process.pid}")
        lines = (directory / "status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        return {
            "threads": int(status["Threads"]),
            "descriptors": len(list((directory / "fd").iterdir())),
            "MiB": round(int(status["VmRSS"].split()[0]) / 1024, 1),
        }


class HookedDriver:
    """driver.py. It reaches the API server through `proxy`."""

    name = "soak.example"
    lanes = APIS
    hardware = (
        *(f"device-plugin-1{n}" for n in range(3)),
        *(f"dra-2{n}" for n in range(5)),  # stranded pods may have two
    )

    def __init__(self, cluster, slots):
        self._cluster, self.root = cluster, cluster.scratch
        self.slots = slots
        self.lives = {}
        self._entries = []
        self._mishaps = itertools.count()
        for directory in ("dev", "prepared", "mishaps", "broken"):
            (self.root / directory).mkdir()
        (self.root / "journal").touch()
        for name in self.hardware:
            self.plug(name)
        self.proxy, self._kubeconfig = ProxyThread(), self.root / "proxied.kubeconfig"
        self._kubeconfig.write_text(cluster.kubeconfig.read_text().replace(SERVER, self.proxy.url))
        self.instance = self.start()

    def start(self):
        environment = {
            "SOAK_ROOT": self.root,
            "SOAK_SLOTS": self.slots,
            "SOAK_SLOW": SLOW,
            "SOAK_STUCK": STUCK,
            "PYTHONPATH": hook_journal.PYTHONPATH,
        }
        target = Path(__file__).with_name("driver.py")
        started = Instance(self._cluster, target, "--kubeconfig", self._kubeconfig, env=environment)
        self.lives[started.process.pid] = Life(self.slots)
        return started

    def note_the_end_of(self, instance):
        self.lives[instance.process.pid].ended = time.monotonic()

    def plug(self, name):
        os.mknod(self.root / "dev" / name, stat.S_IFCHR | 0o666, number_of(name))

    def unplug(self, name):
        (self.root / "dev" / name).unlink()

    def plugged(self):
        return {path.name for path in (self.root / "dev").iterdir()}

    def befall(self, mishap):
        """The next hook does "refuse" or "crash", or takes so many milliseconds."""
        (self.root / "mishaps" / f"{next(self._mishaps):06}.{mishap}").touch()

    def mishaps_to_come(self):
        return os.listdir(self.root / "mishaps")

    def journal(self):
        self._entries += hook_journal.read(self.root, len(self._entries))
        return self._entries


class ProxyThread:
    def __init__(self):
        self._proxy, self._loop = Proxy(443), asyncio.new_event_loop()
        listening = asyncio.start_server(self._proxy.accept, "127.0.0.1", 0)
        self._server = self._loop.run_until_complete(listening)
        self.url = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def freeze(self):
        self._loop.call_soon_threadsafe(self._proxy.freeze)

    def close(self):
        async def close():
            self._server.close()
            self._proxy.hang_up()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

        asyncio.run_coroutine_threadsafe(close(), self._loop).result(60)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class StickAgent:
    """The agent, with one resource of USB sticks. Its host's /dev covers the cluster's."""

    name = "devic.es"
    lanes = ("agent",)
    ports = (("a1", "1-1"), ("a2", "1-2"))  # by serial number

    def __init__(self, cluster):
        self._cluster, self._host = cluster, cluster.scratch / "host"
        self._config = cluster.scratch / "config.json"
        for name in ("null", "zero", "full", "random", "urandom"):
            cluster.make_device(f"host/dev/{name}", like=f"/dev/{name}")
        cluster.make_device("host/dev/kmsg", like="/dev/null")  # a kubelet needs one
        shell(f"mount --bind {self._host}/dev /dev")
        self.usb = NumberedUsb(self._host, {serial: number_of(serial) for serial, _ in self.ports})
        for serial, port in self.ports:
            self.usb.plug(serial, port)
        self.settings = {}
        self.configure(name="stick", api="device-plugin", identity="port", mount="stick")
        self.instance = self.start()

    def start(self):
        links = ("--host-plugin-directory", self._cluster.plugin_directory)
        flags = ("--api", "device-plugin", "--host-root", self._host, *links)
        return Instance(self._cluster, f"--config={self._config}", *flags)

    def configure(self, **changes):
        settings = self.settings | changes
        group = {
            "match": {"bus": "usb", "vendor": "0403"},
            "identity": settings["identity"],
            "expose": [{"subsystem": "tty", "mountPath": f"/dev/soak/{settings['mount']}"}],
        }
        resource = {key: settings[key] for key in ("name", "api")}
        resource |= {"env": {"SOAK_MINOR": "{serial}"}, "groups": [group]}
        draft = self._config.with_name("draft")
        draft.write_text(json.dumps({"devices": [resource]}))
        draft.replace(self._config)
        self.settings = settings

    def plugged(self):
        """The IDs of the sticks, as the configuration has them now."""
        by_port = self.settings["identity"] == "port"
        return {
            port if by_port else serial for serial, port in self.ports if self.usb.node_of(serial)
        }


class LinkDriver:
    """examples/network.py, with virtual links, which the kernel destroys with a namespace."""

    name = "net.example.com"
    lanes = ("network",)
    links = ("net0", "net1")

    def __init__(self, cluster):
        self._cluster = cluster
        for link in self.links:
            shell(f"ip link add {link} type veth peer name peer-{link}")
        self.instance = self.start()

    def start(self):
        example = Path(__file__).parents[2] / "examples/network.py"
        return Instance(self._cluster, example, f"--option=links={','.join(self.links)}")
