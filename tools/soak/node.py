"""The cluster's node, with the plugins and what they keep on it."""

import base64
import contextlib
import json
import re
import socket
import struct
import subprocess
import time
from pathlib import Path

import grpc

from nodeplug._lib.wire.methods import GET_ALLOCATABLE_RESOURCES
from tools.cluster.cleanup import DEVICE_CHECKPOINT
from tools.cluster.sandbox import shell
from tools.soak.plugins import HookedDriver, LinkDriver, StickAgent
from tools.soak.verdicts import Excuse


class Node:
    def __init__(self, cluster, slots):
        self.cluster = cluster
        self.excuses = []
        self._states = cluster.kubelet_root / "plugins"
        self.disks = [self._states / HookedDriver.name, cluster.plugin_directory / "nodeplug"]
        for directory in self.disks:  # small ones, which a fault can fill
            shell(f"mkdir -p {directory}; mount -t tmpfs -o size=1m,mode=700 tmpfs {directory}")
        self.driver = HookedDriver(cluster, slots)
        self.agent = StickAgent(cluster)
        self.network = LinkDriver(cluster)
        self.plugins = [self.driver, self.agent, self.network]
        for plugin in self.plugins:
            cluster.device_class(plugin.name, plugin.name)

    def close(self):
        self.driver.proxy.close()
        shell("umount --lazy /dev")
        for name in self.links() & {f"peer-{link}" for link in self.network.links}:
            shell(f"ip link delete {name}")

    def excuse(self, harm, lanes):
        """From now until the fault is over, and the scheduler can know that."""
        self.excuses.append(Excuse(harm, lanes, time.monotonic()))

    def end_excuses(self):
        if lasting := [excuse for excuse in self.excuses if excuse.is_open]:
            told = {name: n for name, n in self.cluster.extended_resources().items() if n}
            if told == {name: len(ids) for name, ids in self.listed().items()}:
                for excuse in lasting:
                    excuse.end = time.monotonic()

    def listed(self):
        """The IDs of the kubelet's healthy devices, by resource."""
        try:
            reply = self.cluster.ask_pod_resources(GET_ALLOCATABLE_RESOURCES)
        except grpc.RpcError as error:
            return {"no answer": {error.details()}}
        listed = {}
        for entry in reply.devices:
            listed.setdefault(entry.resource_name, set()).update(entry.device_ids)
        return listed

    def sockets(self):
        """The process that listens on each, or None."""
        directories = self.cluster.plugin_directory, self.cluster.kubelet_root / "plugins_registry"
        paths = sorted(path for directory in directories for path in directory.glob("[!.]*"))
        return {p: listener(p) for p in paths if p.is_socket() and p.name != "kubelet.sock"}

    def prepared_claims(self):
        """The UIDs of those that have a CDI spec on record."""
        found = set()
        for path in self._states.glob("*/claims/*.json"):
            with contextlib.suppress(FileNotFoundError):
                record = json.loads(path.read_text())
                if record["state"] == "prepared" and record.get("spec"):
                    found.add(path.stem)
        return found

    def held(self, ids):
        """Those of the driver's devices that the checkpoint or a record names for a pod."""
        if not ids:
            return set()
        checkpoint = json.loads((self.cluster.plugin_directory / DEVICE_CHECKPOINT).read_text())
        texts = [json.dumps(checkpoint["Data"]["PodDeviceEntries"])]
        for path in self.disks[0].glob("claims/*.json"):
            with contextlib.suppress(FileNotFoundError):
                texts.append(path.read_text())
        return {id_ for id_ in ids if any(f'"{id_}"' in text for text in texts)}

    def specs(self):
        """Their text, by the claim's UID."""
        found = {}
        for path in self.cluster.cdi_directory.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                found[path.stem.rpartition("_")[2]] = path.read_text()
        return found

    def promised_sticks(self):
        """The nodes that holders of sticks would get if their containers started now."""
        checkpoint = json.loads((self.cluster.plugin_directory / DEVICE_CHECKPOINT).read_text())
        entries = checkpoint["Data"]["PodDeviceEntries"] or ()
        replies = b"".join(base64.b64decode(entry["AllocResp"]) for entry in entries)
        links = re.findall(rb"/var/lib/[\w/-]+/links/[\w-]+/dev/ttyUSB\d", replies)
        in_specs = re.findall(r'"(/dev/ttyUSB\d)"', "".join(self.specs().values()))
        targets = {str(Path(link.decode()).resolve()) for link in links}
        return {path for path in targets.union(in_specs) if "unplugged" not in path}

    def links(self):
        return {each["ifname"] for each in json.loads(subprocess.check_output(["ip", "-j", "l"]))}

    def tenants_files(self):
        """What only a pod justifies, and the temporary files that nothing does."""
        return [
            *self._states.glob("*/claims/*"),
            *self._states.glob("*/attachments/*"),
            *self._states.glob("*/.*"),
            *self.disks[1].glob("*/.*"),
            *self.cluster.cdi_directory.glob("*"),
            *self.driver.root.glob("prepared/*"),
            *Path("/run/netns").glob("*.*"),
        ]

    def stuck_marks(self):
        return [*self.disks[0].glob("stuck/*.json"), *self.disks[1].glob("*/stuck/*.json")]


def listener(path):
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(str(path)):
            return None
        return struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
