"""The control plane's part in a claim's life: allocating it and reserving it for pods.

What is allocated is read from the API server's claims each time, so there is no cache to go stale.
One lock keeps two allocations from choosing the same device.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from nodeplug._lib.kube.objects import Object, at, list_at, metadata, slice_spec
from nodeplug.errors import ConfigError
from nodeplug.kubelet.apiserver import ApiError, ApiServer
from nodeplug.kubelet.claims import (
    Claim,
    PublishedDevice,
    Request,
    allocation_status,
    claim_spec,
    published_devices,
)
from nodeplug.kubelet.scheduler.allocator import Pick, allocate, device_of, would_evict
from nodeplug.kubelet.scheduler.requests import (
    ClaimSpec,
    ClassTerms,
    Criterion,
    device_classes,
    spec_of_claim,
    spec_of_requests,
)

_KIND = "ResourceClaim"


class Scheduler:
    def __init__(self, api: ApiServer, node_name: str, minor: int) -> None:
        self._api = api
        self._node_name = node_name
        self._minor = minor
        self.is_usable: Callable[[PublishedDevice], bool] = lambda device: True  # by any class
        self._allocating = asyncio.Lock()
        self._taint_rules: dict[str, Object] = {}
        # The claims that were allocated for a pod, by UID, and whether they were made for it.
        self._generated: dict[str, bool] = {}

    async def slices(self, driver: str | None = None) -> list[Object]:
        """Those whose devices this node can use."""
        return [
            each
            for each in await self._api.list("ResourceSlice")
            if slice_spec(each).get("nodeName") in (None, "", self._node_name)
            and driver in (None, slice_spec(each)["driver"])
        ]

    async def classes(self) -> dict[str, ClassTerms]:
        devices = published_devices(await self.slices(), self._minor)
        classes = device_classes(await self._api.list("DeviceClass"), devices)
        usable = Criterion("were chosen for this run", self.is_usable)
        return {name: replace(c, criteria=[usable, *c.criteria]) for name, c in classes.items()}

    async def add_taint_rules(self, rules: Mapping[str, Object]) -> None:
        published = published_devices(await self.slices(), self._minor)
        devices = {(each.driver, each.pool, each.name): each for each in published}
        held = [
            Pick(devices[device_of(result)], result)
            for claim in await self._api.list(_KIND)
            for result in (Claim(claim).results if at(claim, "status", "reservedFor") else ())
            if device_of(result) in devices
        ]
        _refuse_eviction(held, rules.values())
        self._taint_rules |= rules

    async def create_allocated(self, requests: Sequence[Request], name: str) -> Claim:
        """Creates the claim only if its devices are there, and otherwise raises Unallocatable."""
        async with self._allocating:
            spec = spec_of_requests(requests)
            [picks] = await self._pick([spec])
            body = {"metadata": {"name": name}, "spec": claim_spec(requests)}
            created = await self._api.create(_KIND, body)
            try:
                return await self._record(created, spec, picks)
            except ApiError:
                await self._api.delete(_KIND, name)
                raise

    async def allocate_for_pod(self, claims: Sequence[Object]) -> list[Claim]:
        """All, or Unallocatable and none. One with a spec is made, and any other is looked up."""
        async with self._allocating:
            keys = [(each["metadata"]["name"], each["metadata"]["namespace"]) for each in claims]
            bodies = {}
            for key, each in zip(keys, claims, strict=True):
                if not (body := each if "spec" in each else await self._api.get(_KIND, *key)):
                    raise ConfigError(f"claim {key[0]} has been deleted", "apply it again")
                bodies[key] = body
            classes = await self.classes()
            specs = {
                key: spec_of_claim(key[0], body["spec"], classes)
                for key, body in bodies.items()
                if not at(body, "status", "allocation")
            }
            picked = await self._pick(list(specs.values()))
            for picks in picked:
                _refuse_the_unmodelled(picks)
                _refuse_eviction(picks, self._taint_rules.values())
            for (key, spec), picks in zip(specs.items(), picked, strict=True):
                if generated := "uid" not in bodies[key]["metadata"]:
                    bodies[key] = await self._api.create(_KIND, bodies[key])
                self._generated[metadata(bodies[key])["uid"]] = generated
                bodies[key] = (await self._record(bodies[key], spec, picks)).body
            return [Claim(bodies[key]) for key in keys]

    async def reserve(self, claim: Claim, pod_name: str, pod_uid: str) -> None:
        user = {"resource": "pods", "name": pod_name, "uid": pod_uid}
        if not await self._change_users(claim, lambda users: [*_without(users, pod_uid), user]):
            raise ConfigError(f"claim {claim.name} has been deleted", "create another")

    async def release(self, claim: Claim, pod_uid: str) -> None:
        """One from `create_allocated` stays allocated, so that a test can give it to another pod.

        Any other is freed with its last pod, as a cluster's controller does it.
        """
        await self._change_users(claim, lambda users: _without(users, pod_uid))

    async def _pick(self, specs: Sequence[ClaimSpec]) -> list[list[Pick]]:
        others = map(Claim, await self._api.list(_KIND))
        rules = list(self._taint_rules.values())
        return allocate(specs, await self.slices(), others, rules, self._minor)

    async def _record(self, body: Object, spec: ClaimSpec, picks: Sequence[Pick]) -> Claim:
        results = [pick.result for pick in picks]
        allocation = allocation_status(results, spec.allocated_config(results), self._node_name)
        status = {"allocation": allocation}
        return Claim(await self._api.update_status(_KIND, {**body, "status": status}))

    async def _change_users(
        self, claim: Claim, change: Callable[[list[Object]], list[Object]]
    ) -> bool:
        while body := await self._api.get(_KIND, claim.name, claim.namespace):
            if metadata(body)["uid"] != claim.uid:
                break
            users = change(list_at(body, "status", "reservedFor"))
            status = {**(body.get("status") or {}), "reservedFor": users}
            freed = not users and claim.uid in self._generated
            try:
                await self._api.update_status(_KIND, {**body, "status": {} if freed else status})
            except ApiError as error:
                if error.status != 409:  # a conflict: the driver has written its own status
                    raise
                continue
            if freed and self._generated.pop(claim.uid, False):
                await self._api.delete(_KIND, claim.name, claim.namespace)
            return True
        return False


def _without(users: list[Object], pod_uid: str) -> list[Object]:
    return [user for user in users if user["uid"] != pod_uid]


def _refuse_the_unmodelled(picks: Iterable[Pick]) -> None:
    for device, _ in picks:
        parts = (device.body, *list_at(device.body, "consumesCounters"))
        for key in ("bindingConditions", "compatibilityGroups"):
            if any(part.get(key) for part in parts):
                raise ConfigError(
                    f"the device {device.name} has {key}, which are not modelled",
                    "try this manifest on a cluster",
                )


def _refuse_eviction(picks: Iterable[Pick], rules: Iterable[Object]) -> None:
    for pick in picks:
        if would_evict(pick, rules):
            raise ConfigError(
                f"a NoExecute taint on {pick.device.name} would evict a pod, which is not modelled",
                "delete the pod first, or tolerate its effect by name, without tolerationSeconds",
            )
