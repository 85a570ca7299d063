"""The DRA manager: preparing and unpreparing claims, with a count of the pods that use each.

A claim is on record before its driver is called, so even a failed prepare is owed an unprepare.
Only a claim's last pod causes one, and a periodic reconcile covers pods that went unseen.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from nodeplug._lib.host import layout
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.checkpoints import DriverDevices, HeldClaim, PreparedDevice
from nodeplug._lib.kube.objects import allocation_results, at, list_at, metadata
from nodeplug._lib.wire.errors import RpcError
from nodeplug._lib.wire.messages import dra_pb2 as pb
from nodeplug._lib.wire.methods import PREPARE, UNPREPARE, Unary
from nodeplug.kubelet.apiserver import ApiError, ApiServer
from nodeplug.kubelet.claims import Claim
from nodeplug.kubelet.errors import Failure
from nodeplug.kubelet.managers import checkpoints
from nodeplug.kubelet.managers.context import KubeletContext
from nodeplug.kubelet.managers.dra_plugins import DraPlugins, Endpoint
from nodeplug.kubelet.pods import Container, Pod

_RECONCILE_SECONDS = 60

# The wording before the v1 API, and since.
_WORDING = {
    "prepare": ("{error}", "prepare dynamic resources: {error}"),
    "unprepare": ("{error}", "unprepare dynamic resources: {error}"),
    "fetch": (
        "failed to fetch ResourceClaim {name} referenced by pod {pod.name}: {error}",
        "fetch ResourceClaim {name}: {error}",
    ),
    "reserved": (
        "pod {pod.name}({pod.uid}) is not allowed to use resource claim {name}({uid})",
        "pod {pod.name} ({pod.uid}) is not allowed to use ResourceClaim {name} ({uid})",
    ),
    "NodePrepareResources": (
        "failed to get gRPC client for driver {name}: "
        "plugin name {name} not found in the list of registered DRA plugins",
        "DRA driver {name} is not registered",
    ),
    "NodeUnprepareResources": (
        "get gRPC client for DRA driver {name}: "
        "plugin name {name} not found in the list of registered DRA plugins",
        "DRA driver {name} is not registered",
    ),
    "rpc": ("{call} failed: {error}", "{call}: {error}"),
    "claim": (
        "{call} failed for claim {claim.namespace}/{claim.name}: {error}",
        "{call} failed for ResourceClaim {claim.name}: {error}",
    ),
    "skipped": ("{call} left out {count} claims", "{call} skipped {count} ResourceClaims"),
}


class DraManager:
    def __init__(self, context: KubeletContext, api: ApiServer) -> None:
        self.plugins = DraPlugins(context)
        self._context = context
        self._api = api
        self._v1 = context.version.has(releases.SPEAKS_DRA_V1)
        self._checkpoint = context.root / layout.DRA_CHECKPOINT
        self._records = {_key(r): r for r in checkpoints.load_claims(self._checkpoint)}
        self._prepared: set[str] = set()  # not in the checkpoint, so a restart forgets it

    async def prepare(self, pod: Pod) -> None:
        """One call for each driver. The first error stops the rest, and nothing is undone."""
        try:
            fetched = [await self._fetch(pod, claim) for claim in pod.claims]
            records = [self._hold(pod, record) for record in fetched]
            waiting = [record for record in records if record.uid not in self._prepared]
            for driver, batch in _by_driver(waiting).items():
                request = pb.NodePrepareResourcesRequest(claims=_on_wire(batch))
                for record, result in await self._call(driver, PREPARE, request, batch):
                    record.drivers[driver].devices += map(self._recorded, result.devices)
        except Failure as failure:
            raise self._failure("prepare", error=failure) from None
        self._prepared.update(record.uid for record in waiting)
        self._save()

    async def unprepare(self, pod_uid: str) -> None:
        """Only a claim's last pod causes a call, also if preparing it failed."""
        last = []
        for record in self._records.values():
            if record.pods.keys() == {pod_uid}:
                last.append(record)
            else:
                record.pods.pop(pod_uid, None)
        try:
            for driver, batch in _by_driver(last).items():
                request = pb.NodeUnprepareResourcesRequest(claims=_on_wire(batch))
                await self._call(driver, UNPREPARE, request, batch)
        except Failure as failure:
            raise self._failure("unprepare", error=failure) from None
        for record in last:
            self._records.pop(_key(record), None)
            self._prepared.discard(record.uid)
        self._save()

    def devices(self, container: Container) -> dict[str, list[PreparedDevice]]:
        """By driver. A device without request names goes to every user of its claim."""
        found: dict[str, list[PreparedDevice]] = {}
        for claim, request in container.uses:
            if not (record := self.record(claim)):
                raise Failure(
                    f"internal error: unable to get claim info for ResourceClaim {claim.name}"
                )
            for driver, state in record.drivers.items():
                found.setdefault(driver, []).extend(
                    device
                    for device in state.devices
                    if not request or not device.request_names or request in device.request_names
                )
        return found

    def record(self, claim: Claim) -> HeldClaim | None:
        return self._records.get(_key(claim))

    async def reconcile(self) -> None:
        """Unprepare for pods that went without the kubelet seeing to it."""
        while True:
            await self._context.clock.sleep(_RECONCILE_SECONDS)
            users = {uid for record in self._records.values() for uid in record.pods}
            for uid in sorted(users.difference(self._context.active_pods())):
                try:
                    await self.unprepare(uid)
                except Failure as failure:
                    self._context.journal.emit("pod", message=uid, error=str(failure))

    async def _fetch(self, pod: Pod, claim: Claim) -> HeldClaim:
        name = claim.name
        try:
            body = await self._api.get("ResourceClaim", name, claim.namespace)
        except ApiError as error:
            raise self._failure("fetch", name=name, pod=pod, error=error.message) from None
        if body is None:
            missing = f'resourceclaims.resource.k8s.io "{name}" not found'
            raise self._failure("fetch", name=name, pod=pod, error=missing)
        uid = metadata(body)["uid"]
        if all(user["uid"] != pod.uid for user in list_at(body, "status", "reservedFor")):
            raise self._failure("reserved", name=name, pod=pod, uid=uid)
        if not at(body, "status", "allocation"):
            raise Failure(f"ResourceClaim {name}: not allocated")
        drivers = {result["driver"]: DriverDevices() for result in allocation_results(body)}
        if self._v1:  # it looks before it records anything, even for a prepared claim
            for driver in drivers:
                self._endpoint(driver, "NodePrepareResources")
        return HeldClaim(uid=uid, name=name, namespace=claim.namespace, drivers=drivers)

    def _hold(self, pod: Pod, fetched: HeldClaim) -> HeldClaim:
        record = self._records.setdefault(_key(fetched), fetched)
        if record.uid != fetched.uid and self._v1:
            raise Failure(
                f"old ResourceClaim with same name {record.name} and different UID {record.uid} "
                "still exists (previous pod force-deleted?!)"
            )
        record.pods[pod.uid] = {}
        self._save()
        return record

    async def _call(
        self,
        driver: str,
        methods: Mapping[str, Unary[Any, Any]],
        request: Any,
        batch: list[HeldClaim],
    ) -> list[tuple[HeldClaim, Any]]:
        """Each claim with its result, once all results have passed the kubelet's checks."""
        call = next(iter(methods.values())).name
        try:
            response = await self._endpoint(driver, call).call(methods, request)
        except RpcError as error:
            raise self._failure("rpc", call=call, error=error) from None
        asked = {record.uid: record for record in batch}
        for uid, result in sorted(response.claims.items()):
            if uid not in asked:
                raise Failure(f"{call} returned result for unknown claim UID {uid}")
            if result.error:
                raise self._failure("claim", call=call, claim=asked[uid], error=result.error)
        if missing := len(asked) - len(response.claims):
            raise self._failure("skipped", call=call, count=missing)
        return [(record, response.claims[record.uid]) for record in batch]

    def _recorded(self, device: pb.Device) -> PreparedDevice:
        shared = device.HasField("share_id") and self._context.version.has(releases.KEEPS_SHARE_IDS)
        return PreparedDevice(
            device.pool_name,
            device.device_name,
            list(device.request_names),
            list(device.cdi_device_ids),
            device.share_id if shared else None,
        )

    def _endpoint(self, driver: str, call: str) -> Endpoint:
        if endpoint := self.plugins.endpoint(driver):
            return endpoint
        raise self._failure(call, name=driver)

    def _failure(self, wording: str, **values: object) -> Failure:
        return Failure(_WORDING[wording][self._v1].format(**values))

    def _save(self) -> None:
        checkpoints.save_claims(self._checkpoint, list(self._records.values()))


def _key(claim: Claim | HeldClaim) -> tuple[str, str]:
    return claim.namespace, claim.name


def _by_driver(records: Iterable[HeldClaim]) -> dict[str, list[HeldClaim]]:
    batches: dict[str, list[HeldClaim]] = {}
    for record in records:
        for driver in record.drivers:
            batches.setdefault(driver, []).append(record)
    return batches


def _on_wire(records: Iterable[HeldClaim]) -> list[pb.Claim]:
    return [pb.Claim(namespace=r.namespace, uid=r.uid, name=r.name) for r in records]
