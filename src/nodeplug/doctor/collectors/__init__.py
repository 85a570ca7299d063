"""Gather facts, side by side and within a deadline. Nothing here writes.

The running kubelet is found first, since it says where the files are and what the node is called.
If this machine turns out not to be the node that was asked about, what was read here is dropped.
"""

import asyncio
import os
import time
from asyncio import to_thread
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from nodeplug._lib.host import layout
from nodeplug._lib.kube.client import ApiClient
from nodeplug.doctor.collectors import devices, kubelet, plugins, runtime
from nodeplug.doctor.collectors.cluster import ClusterCollector
from nodeplug.doctor.collectors.sources import AbandoningExecutor, ApiReader, Gathering, HostFiles
from nodeplug.doctor.facts import Facts, Runtime
from nodeplug.doctor.redaction import cleaned
from nodeplug.doctor.rules import rests_on_running_pods
from nodeplug.errors import ConfigError


@dataclass(frozen=True)
class CollectOptions:
    host_root: Path = Path("/")
    kubeconfig: Path | None = None
    node_name: str = ""
    kubelet_root: str = ""
    plugin_directory: str = ""
    patience: float = 3  # seconds for one answer; the kubelet itself gives GetInfo 1
    deadline: float = 30  # seconds for everything
    context: str = ""
    namespace: str = ""
    pod: str = ""  # NAME or NAMESPACE/NAME
    all_nodes: bool = False
    progress: Callable[[str], None] = lambda text: None


def collect(options: CollectOptions) -> Facts:
    """The facts of one pod, of all nodes, or else of one node."""
    if options.pod:
        return _run(options, _Collection.of_pod)
    return _run(options, _Collection.of_all_nodes if options.all_nodes else _Collection.of_node)


def collect_inventory(options: CollectOptions) -> Facts:
    """Only the cluster's nodes, pods, slices, classes and claims."""
    return _run(options, _Collection.of_inventory)


def _run(options: CollectOptions, read: Callable[["_Collection"], Awaitable[None]]) -> Facts:
    async def run() -> Facts:
        asyncio.get_running_loop().set_default_executor(AbandoningExecutor())
        collection = _Collection(options)
        try:
            await read(collection)
        finally:
            await collection.close()
        return collection.result()

    return cleaned(asyncio.run(run()))


class _Collection:
    def __init__(self, options: CollectOptions) -> None:
        self._options = options
        self._host = HostFiles(options.host_root.absolute())
        # Apart, since what was skipped on this machine does not matter if it is not the node.
        self._sources = Gathering(options.deadline, options.progress)
        self._api_sources = Gathering(options.deadline, options.progress)
        self._facts = Facts(
            time=time.time(),
            kubelet_root=options.kubelet_root or str(layout.KUBELET_ROOT),
            plugin_directory=options.plugin_directory or str(layout.PLUGIN_DIRECTORY),
            namespace=options.namespace,
        )
        self._connections: Counter[str] | None = None
        self._own_name = self._boot_id = ""
        self._client: ApiClient | None = None
        self._cluster: ClusterCollector | None = None
        self._elsewhere = False

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    def result(self) -> Facts:
        skipped = self._sources.skipped + self._api_sources.skipped
        self._facts.skipped = sorted(skipped, key=lambda skip: skip.id)
        return self._facts

    async def of_inventory(self) -> None:
        if cluster := await self._connect(required=True):
            await cluster.read_inventory()

    async def of_all_nodes(self) -> None:
        self._facts.all_nodes = True
        if cluster := await self._connect(required=True):
            await cluster.read_all_nodes()

    async def of_pod(self) -> None:
        self._facts.pod = self._options.pod
        cluster = await self._connect(required=True)
        if not (cluster and (pod := await cluster.read_pod(self._options.pod))):
            return
        if pod.node:
            await self.of_node(pod.node)
        else:
            await cluster.read_all_nodes()

    async def of_node(self, name: str = "") -> None:
        options, facts = self._options, self._facts
        await self._sources.read("kubelet", to_thread(self._find_kubelet), options.deadline / 3)
        facts.node_name = name or options.node_name or self._own_name
        await asyncio.gather(
            self._read_cluster(guessed=not (name or options.node_name)),
            self._read_sockets(),
            self._read_runtime_and_holdings(),
            self._read_version(),
        )
        if facts.kubelet and not facts.kubelet_version:
            self._sources.skip("kubelet-version", "It needs root, or the API server.")
        if self._elsewhere:
            self._forget_this_machine()
        elif self._cluster and rests_on_running_pods(facts):
            await self._cluster.drop_ended_pods()

    def _find_kubelet(self) -> None:
        """All else depends on where the kubelet keeps its files, and on what it calls the node."""
        host, options, facts = self._host, self._options, self._facts
        self._own_name = host.procfs.kernel_value("hostname").lower()
        self._boot_id = host.procfs.boot_id()
        facts.boot_time = host.procfs.boot_time()
        if options.kubelet_root and not options.plugin_directory:
            beside = f"{options.kubelet_root}/{layout.DEVICE_PLUGINS}"  # as the embedded one has it
            if host.stat(f"{beside}/{layout.KUBELET_SOCKET}"):
                facts.plugin_directory = beside
                if host.stat(cdi := f"{options.kubelet_root}/cdi"):
                    facts.runtime = Runtime("the embedded kubelet", "", True, [cdi])
        path = os.path.join(facts.plugin_directory, layout.KUBELET_SOCKET)
        facts.kubelet_socket, listener, _ = plugins.knock(host, path)
        process = kubelet.find(host, listener)
        self._connections = host.procfs.unix_connections(process.pid)
        facts.kubelet, faults = kubelet.describe(host, process)
        facts.kubelet_root = options.kubelet_root or facts.kubelet.root
        self._own_name = facts.kubelet.node_name or self._own_name
        for fault in faults:
            self._sources.skip("kubelet-config", fault)

    async def _read_version(self) -> None:
        if found := self._facts.kubelet:
            version = to_thread(kubelet.version, self._host, found.pid)
            found.version = await self._sources.read("kubelet-program", version) or ""

    async def _read_sockets(self) -> None:
        facts, read, patience = self._facts, self._sources.read, self._options.patience
        scan = plugins.SocketScan(self._host, self._connections, patience)
        root = facts.kubelet_root
        registry = f"{root}/{layout.REGISTRY}"
        facts.device_sockets, facts.registration_sockets = await asyncio.gather(
            read("device-plugins", scan.run("device-plugin", facts.plugin_directory, root)),
            read("plugins-registry", scan.run("registration", registry, root)),
        )
        for socket in facts.sockets:
            if socket.state == "denied":
                self._sources.skip("socket", f"Cannot connect to {socket.path}. It needs root.")

    async def _read_runtime_and_holdings(self) -> None:
        host, facts, read = self._host, self._facts, self._sources.read
        found = to_thread(
            devices.read_checkpoints, host, facts.kubelet_root, facts.plugin_directory
        )
        facts.checkpoints, facts.iommu_groups, _ = await asyncio.gather(
            read("checkpoints", found),
            read("iommu-groups", to_thread(devices.iommu_groups, host)),
            self._read_runtime(),
        )
        if facts.checkpoints:
            files = to_thread(devices.device_files, host, facts.checkpoints.holdings, facts.cdi)
            facts.device_files = await read("device-nodes", files)

    async def _read_runtime(self) -> None:
        host, facts, read = self._host, self._facts, self._sources.read
        endpoint = facts.kubelet.runtime_endpoint if facts.kubelet else ""
        if facts.runtime is None:
            settings = runtime.settings(host, endpoint, self._options.patience)
            facts.runtime = await read("runtime", settings)
        facts.cdi = await read("cdi-specs", to_thread(runtime.specs, host, facts.runtime))

    async def _read_cluster(self, guessed: bool) -> None:
        if not self._facts.node_name:
            self._api_sources.skip("api-server", "The node's name is unknown. Pass --node-name.")
        elif cluster := self._cluster or await self._connect(required=False):
            await cluster.read_node(self._boot_id if guessed and self._facts.kubelet else "")
            self._elsewhere = not guessed and await self._is_another_node(cluster)

    async def _connect(self, *, required: bool) -> ClusterCollector | None:
        """If `required`, or the user named a context, unusable credentials end the run."""
        options, sources = self._options, self._api_sources
        loading = to_thread(self._load_client)
        loaded = await sources.read("api-server", loading, options.deadline / 3)
        if isinstance(loaded, ConfigError):
            if required or options.context:
                raise loaded
            own = self._facts.kubelet.kubeconfig if self._facts.kubelet else ""
            hint = f" The kubelet's own, {own}, shows part of it." if own else ""
            sources.skip(
                "api-server",
                f"Nodes, pods, slices and the kubelet's metrics were not read: {loaded.cause}. "
                f"Pass a kubeconfig with --kubeconfig.{hint}",
            )
        elif loaded:
            self._client = loaded
            reader = ApiReader(loaded, sources, self._facts.unreadable)
            cluster = ClusterCollector(reader, self._facts, options.patience)
            # Beside a node's files the API server is one source of many, and may well be down.
            if await cluster.greet(None if required else options.patience):
                self._cluster = cluster
        return self._cluster

    def _load_client(self) -> ApiClient | ConfigError:
        options = self._options
        try:  # our own deadline comes first
            return ApiClient.load(
                options.kubeconfig,
                timeout=2 * options.deadline,
                home=True,
                context=options.context,
                raw_opaque=True,
            )
        except ConfigError as error:
            return error

    async def _is_another_node(self, cluster: ClusterCollector) -> bool:
        """In doubt it is: one machine's sockets beside another's slices make false findings."""
        facts = self._facts
        if self._options.kubelet_root or facts.node_name == self._own_name:
            return False
        if not facts.node:  # then only a pod's own facts can have been read
            return facts.pods is not None
        if not self._boot_id or facts.node.boot_id != self._boot_id:
            return True
        # Nodes in containers, such as kind's, share one boot.
        return bool(facts.kubelet) and await cluster.has_node(self._own_name)

    def _forget_this_machine(self) -> None:
        facts = self._facts
        facts.kubelet = facts.kubelet_socket = facts.boot_time = None
        facts.device_sockets = facts.registration_sockets = facts.checkpoints = None
        facts.device_files = facts.iommu_groups = facts.runtime = facts.cdi = None
        self._sources.skipped.clear()
        self._sources.skip(
            "node-files",
            f"This machine is not known to be {facts.node_name}. Sockets, settings and CDI specs "
            "can only be read on the node, for example through `kubectl debug node`.",
        )
