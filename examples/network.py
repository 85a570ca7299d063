"""Gives a pod one of the node's network links, with the address that its claim asks for.

    nodeplug serve examples/network.py --api dra --option links=eth1,eth2 \\
        --option subnet=10.9.0.0/24

It needs pyroute2, root, and NRI in the container runtime. It touches only the links that it is
given, and the node loses the use of each while a pod has it.
"""

import contextlib
import ctypes
import errno
import ipaddress
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pyroute2 import IPRoute, NetlinkError, netns

import nodeplug

NODE_NAMESPACE = "/proc/self/ns/net"  # the main thread's, wherever a hook's thread may be
MS_BIND = 0x1000


@dataclass
class Addressing:
    """The opaque parameters of a claim, such as {"address": "10.9.0.1/24"}."""

    address: str

    def __post_init__(self) -> None:
        self.address = str(ipaddress.ip_interface(self.address))  # a ValueError refuses the claim


class Links(nodeplug.NetworkDriver):
    name = "net.example.com"
    Config = Addressing
    interval = 10  # links make no file events

    def __init__(self, links: str, subnet: str | None = None) -> None:
        """Without a subnet, no claim gets an address."""
        self.subnet = ipaddress.ip_network(subnet) if subnet else None
        self.links = {name.strip() for name in links.split(",") if name.strip()}

    def discover(self) -> Iterator[nodeplug.Device | nodeplug.Resource]:
        """It cannot see a link that is in a pod, which nodeplug keeps on offer by itself."""
        yield nodeplug.Resource("link")
        for name in self.links:
            try:
                with IPRoute() as node:  # by name: a listing fails if any link changes meanwhile
                    [link] = node.link("get", ifname=name)
            except NetlinkError as error:
                if error.code == errno.ENODEV:
                    continue
                raise
            attributes = {"interface": name, "mac": link.get("address", ""), **self.topology(name)}
            yield nodeplug.Device(name, resource="link", attributes=attributes)

    def topology(self, name: str) -> dict[str, str | int]:
        """With `pcieRoot`, one claim can ask for a link and an accelerator that are close."""
        card = (self.host_root / "sys/class/net" / name / "device").resolve()
        for each in (card, card.parent):  # a virtio link is one step further from its function
            if (self.host_root / "sys/bus/pci/devices" / each.name).exists():
                return nodeplug.pci_attributes(each.name, self.host_root)
        return {}

    def prepare(self, allocation: nodeplug.Allocation) -> nodeplug.Edits:
        """Whatever is slow or may be refused belongs here, not in `attach`."""
        if allocation.config and len(allocation.devices) > 1:
            raise nodeplug.PrepareError("one address, several links", "make a request for each")
        if allocation.config:
            self.check_address(allocation.config.address)
        status = {
            device.id: {
                "networkData": {
                    "interfaceName": device.id,
                    "hardwareAddress": device.attributes["mac"],
                    "ips": [allocation.config.address] if allocation.config else [],
                }
            }
            for device in allocation.devices
        }
        return nodeplug.Edits(status=status)

    def check_address(self, wanted: str) -> None:
        """A tenant chose it, and could otherwise pose as any host of the network."""
        address, subnet = ipaddress.ip_interface(wanted).ip, self.subnet
        if not subnet:
            raise nodeplug.PrepareError(
                "no addresses are on offer", "ask the operator for a subnet"
            )
        if address not in subnet or address in (subnet[0], subnet[-1]):
            raise nodeplug.PrepareError(f"{address} is not on offer", f"choose a host in {subnet}")

    def attach(self, allocation: nodeplug.Allocation, sandbox: nodeplug.Sandbox) -> None:
        keep_alive(sandbox.network_namespace, handle(allocation, sandbox))
        for device in allocation.devices:
            # It keeps its name, so that it is recognized however it comes back.
            if not move(device.id, NODE_NAMESPACE, sandbox.network_namespace):
                raise nodeplug.PrepareError(
                    f"the link {device.id} is not on the node",
                    "a link is in one pod at a time: delete the other pod that uses this claim",
                )
            with inside(sandbox.network_namespace) as pod:
                [index] = pod.link_lookup(ifname=device.id)
                if allocation.config:
                    address = ipaddress.ip_interface(allocation.config.address)
                    length = address.network.prefixlen
                    pod.addr("add", index=index, address=str(address.ip), prefixlen=length)
                pod.link("set", index=index, state="up")

    def detach(self, allocation: nodeplug.Allocation, sandbox: nodeplug.Sandbox) -> None:
        """Any part of `attach` may be missing, and so may the namespace."""
        kept = handle(allocation, sandbox)
        namespace = kept if os.path.ismount(kept) else sandbox.network_namespace
        if os.path.exists(namespace):
            with IPRoute() as node:
                away = [d.id for d in allocation.devices if not node.link_lookup(ifname=d.id)]
            for name in away:
                move(name, namespace, NODE_NAMESPACE)
        if os.path.exists(kept):
            netns.remove(kept)


@contextlib.contextmanager
def inside(namespace: str) -> Iterator[IPRoute]:
    """Only this thread enters the namespace."""
    with open(namespace) as there, open(NODE_NAMESPACE) as home:
        netns.setns(there.fileno())
        try:
            with IPRoute() as links:
                yield links
        finally:
            netns.setns(home.fileno())


def move(name: str, source: str, destination: str) -> bool:
    """Whether there was such a link. The kernel takes it down, and drops its addresses."""
    with inside(source) as links, open(destination) as target:
        for index in links.link_lookup(ifname=name):
            links.link("set", index=index, net_ns_fd=target.fileno())
            return True
    return False


def handle(allocation: nodeplug.Allocation, sandbox: nodeplug.Sandbox) -> str:
    return f"{sandbox.network_namespace}.{allocation.id}"


def keep_alive(namespace: str, path: str) -> None:
    """Mount the namespace at a second path, so that it waits for `detach`.

    The pod may end while the driver is away. The kernel would then return a physical link to the
    node, but destroy a virtual one.
    """
    Path(path).touch()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(os.fsencode(namespace), os.fsencode(path), None, ctypes.c_ulong(MS_BIND), None):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
