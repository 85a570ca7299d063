"""Kubernetes objects, which are plain dictionaries, and typed readers of their v1 shape.

The TypedDicts name the fields that we read. The dictionaries hold all the others too.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, NotRequired, TypedDict, TypeVar, cast

Object = dict[str, Any]
CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"  # any class can be asked for as a resource
_Slice = TypeVar("_Slice")


class ObjectMeta(TypedDict):
    """As the API server returns it."""

    name: str
    uid: str
    resourceVersion: str
    namespace: NotRequired[str]
    deletionTimestamp: NotRequired[str]


class ResourcePool(TypedDict):
    name: str
    generation: NotRequired[int]
    resourceSliceCount: int


class SliceSpec(TypedDict):
    driver: str
    pool: ResourcePool
    nodeName: NotRequired[str]
    devices: NotRequired[list[Object]]
    sharedCounters: NotRequired[list[Object]]


class AllocationResult(TypedDict):
    request: str
    driver: str
    pool: str
    device: str
    adminAccess: NotRequired[bool]
    tolerations: NotRequired[list[Object]]
    shareID: NotRequired[str]
    consumedCapacity: NotRequired[dict[str, str]]


def at(value: Any, *keys: str) -> Any:
    """What lies at this path, or None if a step is missing, null or not an object."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def list_at(value: Any, *keys: str) -> list[Any]:
    """The list at this path. The API server leaves out an empty one."""
    return at(value, *keys) or []


def metadata(obj: Object) -> ObjectMeta:
    return cast(ObjectMeta, obj["metadata"])


def slice_spec(resource_slice: Object) -> SliceSpec:
    return cast(SliceSpec, resource_slice["spec"])


def allocation_results(claim: Object) -> list[AllocationResult]:
    return list_at(claim, "status", "allocation", "devices", "results")


class PoolMembership(NamedTuple):
    """What one slice says of its pool."""

    driver: str
    pool: str
    generation: int
    slice_count: int


def membership(resource_slice: Object) -> PoolMembership:
    spec = slice_spec(resource_slice)
    pool = spec["pool"]
    return PoolMembership(
        spec["driver"], pool["name"], pool.get("generation", 0), pool["resourceSliceCount"]
    )


@dataclass(frozen=True)
class CurrentPool(Generic[_Slice]):
    """A pool's newest generation. The scheduler ignores the older ones."""

    driver: str
    name: str
    generation: int
    slices: list[_Slice]
    declared: set[int]  # how many slices they say that there are

    @property
    def complete(self) -> bool:
        return self.declared == {len(self.slices)}


def current_pools(
    slices: Iterable[_Slice], read: Callable[[_Slice], PoolMembership]
) -> list[CurrentPool[_Slice]]:
    """The tools' view of some slices. For ResourceSlice objects, `read` is `membership`."""
    pools: dict[tuple[str, str], CurrentPool[_Slice]] = {}
    for each in slices:
        driver, name, generation, count = read(each)
        pool = pools.get((driver, name))
        if pool is None or pool.generation < generation:
            pool = pools[driver, name] = CurrentPool(driver, name, generation, [], set())
        if pool.generation == generation:
            pool.slices.append(each)
            pool.declared.add(count)
    return list(pools.values())


# Which of a device's taints keep a request from it


def is_tolerated(taint: Object, tolerations: Iterable[Object]) -> bool:
    return any(
        all(each.get(field) in (None, "", taint[field]) for field in ("key", "effect"))
        and (each.get("operator") == "Exists" or each.get("value", "") == taint.get("value", ""))
        for each in tolerations
    )


def barring(taints: Iterable[Object], tolerations: Sequence[Object] = ()) -> list[Object]:
    return [
        taint
        for taint in taints
        if taint["effect"] in ("NoSchedule", "NoExecute") and not is_tolerated(taint, tolerations)
    ]
