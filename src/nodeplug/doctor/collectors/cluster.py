"""What the API server knows about one node or about all, and what it fetches from their kubelets.

Large lists are read only if a pod needs them, and each object is reduced to a fact as it arrives.
The kubelets' metrics and goroutines, and plugins' logs, are sampled.
"""

import asyncio
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import quote

from nodeplug._lib.kube.client import ApiClient
from nodeplug._lib.kube.conversion import GROUP, VERSIONS
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object, at
from nodeplug._lib.kube.selectors import CelMissing
from nodeplug.doctor.collectors import objects
from nodeplug.doctor.collectors.sources import ApiReader, Unavailable, refusal
from nodeplug.doctor.evaluator import Evaluator
from nodeplug.doctor.facts import (
    BlockedCall,
    ClaimFact,
    Crash,
    DeviceClass,
    EventFact,
    Facts,
    KubeletAnswers,
    MetricsFact,
    NodeFact,
    PodFact,
    Slice,
)
from nodeplug.doctor.matching import Matcher, supplies
from nodeplug.doctor.redaction import redact
from nodeplug.errors import ConfigError

_MOST_KUBELETS = 20  # each answers with up to a few megabytes
_STATUS_SECONDS = 3
_FEW_PODS = 8  # for more, one list of all events is cheaper than one each
_MOST_EVENTS = 50  # of one pod
_CONFIRM_SECONDS = 2
_MOST_LOGS = 10
_LOG_LINES, _LOG_BYTES = 40, 64 << 10


class ClusterCollector:
    """Fills in the API server's part of `facts`."""

    def __init__(self, api: ApiReader, facts: Facts, patience: float) -> None:
        self._api = api
        self._facts = facts
        self._patience = patience
        self._evaluator = Evaluator()
        self._matcher = Matcher(self._evaluator)
        self._dra = ""  # the API version, if there is one

    async def greet(self, seconds: float | None) -> bool:
        """Whether the server answers."""
        served = await self._api.sources.read("api-server", self._versions(), seconds)
        self._facts.dra_versions = served
        self._dra = next((f"{GROUP}/{each}" for each in VERSIONS if each in (served or ())), "")
        if served and not self._dra:
            self._api.sources.skip(
                "dra", f"The cluster serves {GROUP} only as {', '.join(served)}, which is not read."
            )
        return served is not None

    async def read_pod(self, given: str) -> PodFact | None:
        """The pod that the user asks about. Raises ConfigError if there is none."""
        facts = self._facts
        namespace, _, name = given.rpartition("/")
        facts.namespace = namespace or facts.namespace or self._api.client.namespace
        facts.pod = f"{facts.namespace}/{name}"
        facts.pods = await self._api.read("pod", "get pods", self._named_pod(name))
        if facts.pods == []:
            raise ConfigError(
                f"the cluster has no pod {facts.pod}",
                "check the name, the namespace and the context; `nodeplug status` lists pods",
            )
        return facts.pods[0] if facts.pods else None

    async def read_node(self, boot_id: str) -> None:
        """With a `boot_id`, the node's name is a guess, and the node of that boot will do."""
        facts, read = self._facts, self._api.read
        facts.node = await read("node", "get nodes", self._node(boot_id))
        if facts.node is not None or facts.pod:
            await asyncio.gather(self._read_nodes_pods(), self._read_nodes_kubelet())

    async def drop_ended_pods(self) -> None:
        """The kubelet releases a pod's devices a moment before it reports that the pod is over."""
        facts = self._facts
        await asyncio.sleep(_STATUS_SECONDS)
        again = self._pods(f"spec.nodeName={facts.node_name}")
        if (pods := await self._api.read("pods-again", "list pods", again)) is not None:
            live = {pod.uid for pod in pods if pod.running_since and not pod.finished}
            facts.pods = [p for p in facts.pods or () if p.uid in live or not p.running_since]

    async def has_node(self, name: str) -> bool:
        return bool(await self._api.read("node", "get nodes", self._node_if_any(name)))

    async def read_inventory(self) -> None:
        facts, read = self._facts, self._api.read
        facts.all_nodes = True
        facts.nodes, pods, facts.classes = await asyncio.gather(
            read("nodes", "list nodes", self._nodes()),
            read("pods", "list pods", self._pods(None, only_relevant=True)),
            read("classes", "list deviceclasses", self._classes()),
        )
        self._set_pods(pods)
        facts.slices, facts.claims = await asyncio.gather(
            read("slices", "list resourceslices", self._slices(None)),
            read("claims", "list resourceclaims", self._claims(keep_allocated=True)),
        )

    async def read_all_nodes(self) -> None:
        facts = self._facts
        await self.read_inventory()
        if facts.nodes is not None:
            self._note_supply(facts.nodes, facts.pods)
        await asyncio.gather(self._read_troubles(facts.slices is not None), self._read_kubelets())

    def _set_pods(self, pods: list[PodFact] | None) -> None:
        """The pod that the user named is kept, even if no list could be had."""
        if pods is not None:
            listed = {pod.name for pod in pods}
            self._facts.pods = pods + [p for p in self._facts.pods or () if p.name not in listed]

    async def _read_nodes_pods(self) -> None:
        facts, read = self._facts, self._api.read
        on_node = f"spec.nodeName={facts.node_name}"
        own, unplaced, facts.classes = await asyncio.gather(
            read("pods", "list pods", self._pods(on_node)),
            read("unscheduled-pods", "list pods", self._unscheduled_pods()),
            read("classes", "list deviceclasses", self._classes()),
        )
        self._set_pods(None if own is None else own + (unplaced or []))
        if not self._needs_matching():
            facts.slices = await read("slices", "list resourceslices", self._own_slices(on_node))
            has_all_slices = False
        else:
            found = await read("slices", "list resourceslices", self._slices(None))
            facts.slices = found and [each for each in found if each.node in ("", facts.node_name)]
            has_all_slices = found is not None
        if facts.pods is not None:
            facts.claims = await read("claims", "list resourceclaims", self._claims())
            await asyncio.gather(self._read_troubles(has_all_slices), self._read_other_nodes())

    async def _read_other_nodes(self) -> None:
        if not any(pod.resources for pod in self._unscheduled()):
            return
        nodes, pods = await asyncio.gather(
            self._api.read("other-nodes", "list nodes", self._nodes()),
            self._api.read("other-pods", "list pods", self._pods(None, only_relevant=True)),
        )
        if nodes is not None:
            self._note_supply(nodes, pods)

    def _note_supply(self, nodes: dict[str, NodeFact], pods: list[PodFact] | None) -> None:
        offered = {name for node in nodes.values() for name, n in node.capacity.items() if n}
        wanted = {name for pod in self._unscheduled() for name in pod.resources}
        partial = self._api.partial or "pods" in self._facts.unreadable
        self._facts.offered = sorted(offered)
        self._facts.supply = supplies(wanted, nodes, None if partial else pods)

    async def _read_troubles(self, has_all_slices: bool) -> None:
        facts, read = self._facts, self._api.read
        if facts.pods is None:
            return
        matching = has_all_slices and facts.claims is not None and facts.classes is not None
        facts.events, _, _ = await asyncio.gather(
            read("events", "list events", self._events(facts.pods)),
            read_plugin_logs(self._api, facts.pods, 2 * self._patience),
            self._api.sources.read("selectors", self._match(self._unscheduled() * matching)),
        )

    async def _match(self, pods: list[PodFact]) -> None:
        pods = [pod for pod in pods if pod.name == self._facts.pod] or pods
        try:
            await asyncio.to_thread(self._matcher.examine, pods, self._patience)
        except CelMissing as error:
            raise Unavailable(f"Claims were not held against the devices: {error}.") from None
        finally:
            self._evaluator.close()

    def _unscheduled(self) -> list[PodFact]:
        return [pod for pod in self._facts.pods or () if not (pod.scheduled or pod.finished)]

    def _needs_matching(self) -> bool:
        return any(
            pod.claims or any(map(self._matcher.class_of, pod.resources))
            for pod in self._unscheduled()
        )

    async def _read_nodes_kubelet(self) -> None:
        facts = self._facts
        answers = await ask_kubelet(self._api, facts.node_name, 2 * self._patience)
        facts.metrics, facts.blocked_calls = answers.metrics, answers.blocked_calls

    async def _read_kubelets(self) -> None:
        """Of the nodes with devices, first those on which a pod is starting."""
        facts = self._facts
        ready = {name: node for name, node in (facts.nodes or {}).items() if node.ready}
        names = [pod.node for pod in facts.pods or () if pod.wants_devices and _is_waiting(pod)]
        names += [each.node for each in facts.slices or ()]
        names += [name for name, node in ready.items() if any(node.capacity.values())]
        names = [] if facts.pod else [name for name in dict.fromkeys(names) if name in ready]
        asked = names[:_MOST_KUBELETS]
        answers = (ask_kubelet(self._api, name, 3 * self._patience) for name in asked)
        facts.kubelets = dict(zip(asked, await asyncio.gather(*answers), strict=True))
        if len(names) > len(asked):
            self._api.sources.skip(
                "other-kubelets",
                f"Only {len(asked)} of {len(names)} kubelets with devices were asked for their "
                "gates and calls. Pass --node-name for another.",
            )
        self._api.sources.skip(
            "node-files",
            "Sockets, settings and CDI specs can only be read on each node, for example through "
            "`kubectl debug node`.",
        )

    async def _versions(self) -> list[str]:
        try:
            group = await self._api.client.json(f"/apis/{GROUP}")
        except ApiError as error:
            if error.status == 404:
                return []
            raise Unavailable(f"{error}.") from None
        return [str(entry["version"]) for entry in group["versions"]]

    async def _node_if_any(self, name: str) -> NodeFact | None:
        try:
            return objects.node(await self._api.client.collection("v1", "nodes").get(name))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def _node(self, boot_id: str) -> NodeFact:
        if node := await self._node_if_any(self._facts.node_name):
            return node
        nodes = await self._nodes() if boot_id else {}
        if len(same := [name for name, node in nodes.items() if node.boot_id == boot_id]) == 1:
            self._facts.node_name = same[0]  # a cloud provider names nodes in its own way
            return nodes[same[0]]
        raise Unavailable(
            f"The cluster has no node {self._facts.node_name}, so its pods, slices and kubelet "
            "were not asked for. Pass --node-name, --pod or --all-nodes."
        )

    async def _nodes(self) -> dict[str, NodeFact]:
        def named(obj: Object) -> tuple[str, NodeFact]:
            return str(obj["metadata"]["name"]), objects.node(obj)

        return {name: node async for name, node in self._api.each("v1", "nodes", named)}

    async def _named_pod(self, name: str) -> list[PodFact]:
        pods = self._api.client.collection("v1", "pods", self._facts.namespace)
        try:
            return [objects.pod(await pods.get(name), self._facts.time)]
        except ApiError as error:
            if error.status != 404:
                raise
            return []

    async def _pods(self, fields: str | None, *, only_relevant: bool = False) -> list[PodFact]:
        def reduce(obj: Object) -> PodFact:
            return objects.pod(obj, self._facts.time)

        pods = self._api.each("v1", "pods", reduce, fields, at_least=self._facts.namespace)
        return [pod async for pod in pods if not only_relevant or _is_relevant(pod)]

    async def _unscheduled_pods(self) -> list[PodFact]:
        return [] if self._facts.pod else await self._pods("spec.nodeName=", only_relevant=True)

    async def _events(self, pods: Iterable[PodFact]) -> list[EventFact]:
        """The newest of each pod that waits, oldest first."""
        waiting = {p.uid: p.name.partition("/")[0] for p in pods if _is_waiting(p) or p.crashes}
        queries = {f"involvedObject.uid={uid}": {uid} for uid in waiting}
        if len(waiting) > _FEW_PODS:
            queries = {"involvedObject.kind=Pod": set(waiting)}

        def reduce(obj: Object) -> tuple[str, float, EventFact]:
            return at(obj, "metadata", "namespace"), *objects.event(obj)

        newest: dict[str, list[tuple[float, int, EventFact]]] = defaultdict(list)
        order, own = itertools.count(), self._facts.namespace
        for fields, uids in queries.items():
            found = self._api.each("v1", "events", reduce, fields, at_least=own)
            async for namespace, time, event in found:
                # Anyone can write an event in their own namespace, and give it any pod's UID.
                if event.pod_uid in uids and namespace == waiting[event.pod_uid]:
                    kept = newest[event.pod_uid]
                    heapq.heappush(kept, (time, next(order), event))
                    if len(kept) > _MOST_EVENTS:
                        heapq.heappop(kept)
        return [event for _, _, event in sorted(itertools.chain(*newest.values()))]

    async def _classes(self) -> list[DeviceClass] | None:
        def reduce(obj: Object) -> DeviceClass:
            fact = objects.device_class(obj)
            self._matcher.add_class(obj)
            return fact

        if not self._dra:
            return None
        return [each async for each in self._api.each(self._dra, "deviceclasses", reduce)]

    async def _claims(self, *, keep_allocated: bool = False) -> list[ClaimFact] | None:
        if not self._dra:
            return None
        wanted = {name for pod in self._facts.pods or () for name in pod.claims}
        awaited = {name for pod in self._unscheduled() for name in pod.claims}
        matching = self._needs_matching()
        if not (wanted or keep_allocated or matching):
            return []

        def reduce(obj: Object) -> ClaimFact:
            fact = objects.claim(obj)
            if matching:
                self._matcher.add_claim(fact.name, obj, awaited=fact.name in awaited)
            return fact

        found = self._api.each(self._dra, "resourceclaims", reduce, at_least=self._facts.namespace)
        return [c async for c in found if c.name in wanted or (keep_allocated and c.devices)]

    async def _slices(self, fields: str | None) -> list[Slice] | None:
        if not self._dra:
            return None
        matching = self._needs_matching()

        def reduce(obj: Object) -> Slice:
            fact = objects.resource_slice(obj)
            if matching:
                self._matcher.add_slice(obj)
            return fact

        return [each async for each in self._api.each(self._dra, "resourceslices", reduce, fields)]

    async def _own_slices(self, on_node: str) -> list[Slice] | None:
        if (found := await self._slices(on_node)) is None:
            return None
        try:
            found += await self._slices("spec.nodeName=") or []
        except ApiError as error:  # a kubelet's own account may list only its node's
            self._api.sources.skip("shared-slices", refusal(error, "list resourceslices"))
        return found


def _is_waiting(pod: PodFact) -> bool:
    return pod.phase == "Pending" or pod.ending


def _is_relevant(pod: PodFact) -> bool:
    """One without devices matters only if it may wait behind a pod that has some."""
    return pod.wants_devices or pod.plugin or (pod.scheduled and pod.phase == "Pending")


async def ask_kubelet(api: ApiReader, node: str, seconds: float) -> KubeletAnswers:
    path, access = (
        f"/api/v1/nodes/{quote(node, safe='', errors='replace')}/proxy",
        "get nodes/proxy",
    )
    blocked = _blocked_calls(api.client, path)
    return KubeletAnswers(
        *await asyncio.gather(
            api.read("kubelet-metrics", access, _metrics(api.client, path), seconds),
            api.read("kubelet-goroutines", access, blocked, seconds + _CONFIRM_SECONDS),
        )
    )


async def _metrics(client: ApiClient, proxy: str) -> MetricsFact:
    return objects.metrics(await client.text(f"{proxy}/metrics"))


async def _blocked_calls(client: ApiClient, proxy: str) -> list[BlockedCall]:
    """One dump may catch a healthy call in flight, so a second has to confirm it."""

    async def dump() -> dict[str, BlockedCall]:
        return objects.blocked_calls(await client.text(f"{proxy}/debug/pprof/goroutine", debug=2))

    if not (first := await dump()):
        return []
    await asyncio.sleep(_CONFIRM_SECONDS)
    return [call for number, call in (await dump()).items() if number in first]


async def read_plugin_logs(api: ApiReader, pods: list[PodFact], seconds: float) -> None:
    """One pod speaks for those of its DaemonSet that end alike. Tenants' logs are never read."""
    samples: dict[tuple[object, ...], tuple[PodFact, Crash]] = {}
    for pod in pods:
        for crash in pod.crashes[:1] if pod.plugin else ():
            samples.setdefault((pod.owner or pod.name, crash.exit_code), (pod, crash))
    reads = (
        api.read("plugin-log", "get pods/log", _read_log(api.client, pod, crash), seconds)
        for pod, crash in list(samples.values())[:_MOST_LOGS]
    )
    await asyncio.gather(*reads)


async def _read_log(client: ApiClient, pod: PodFact, crash: Crash) -> None:
    namespace, _, name = pod.name.partition("/")
    text = await client.text(
        f"/api/v1/namespaces/{namespace}/pods/{name}/log",
        container=crash.container,
        previous=str(crash.running).lower(),
        tailLines=_LOG_LINES,
        limitBytes=_LOG_BYTES,
    )
    crash.log = [line for line in redact(text).splitlines() if line.strip()]  # a key spans lines
