"""Choosing devices for claims as the scheduler would, or saying why not. No I/O.

It is a depth-first search over requests, their alternatives and the matching devices, in order.
Each choice is booked against what is left of the device, its capacity and its pool's counters, and
given back on the way out. A request that cannot be met even alone is explained before the search.
"""

import math
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from nodeplug._lib.kube.objects import (
    AllocationResult,
    Object,
    SliceSpec,
    at,
    barring,
    is_tolerated,
    list_at,
)
from nodeplug._lib.kube.quantity import format_quantity, parse_quantity
from nodeplug._lib.kube.releases import DEFAULT_MINOR, REPEATS_SHARED_DEVICES
from nodeplug._lib.kube.selectors import SelectorError
from nodeplug._text import count
from nodeplug.kubelet.claims import (
    Claim,
    PublishedDevice,
    pools_of,
    published_devices,
    usable_specs,
)
from nodeplug.kubelet.scheduler.requests import (
    ClaimSpec,
    Criterion,
    DeviceRequest,
    Unallocatable,
    concerns,
)

_Key = tuple[str, ...]
_MAX_STEPS = 20_000  # a search that backtracks for longer has no answer worth the wait
_MOST_RESULTS = 32  # of one claim


def share_of(offered: Mapping[str, Any], wanted: str | int | None) -> Fraction | None:
    """The amount that a request takes, rounded up as the device's policy says."""
    policy = offered.get("requestPolicy") or {}
    if wanted is None:
        return parse_quantity(policy.get("default", offered["value"]))
    amount = parse_quantity(wanted)
    if values := policy.get("validValues"):
        return min((v for v in map(parse_quantity, values) if v >= amount), default=None)
    limits = {key: parse_quantity(value) for key, value in (policy.get("validRange") or {}).items()}
    least = limits.get("min", Fraction(0))
    amount = max(amount, least)
    if step := limits.get("step"):
        amount = least + math.ceil((amount - least) / step) * step
    return amount if amount <= limits.get("max", amount) else None


class AllocatedState:
    def __init__(self, specs: Sequence[SliceSpec], devices: Iterable[PublishedDevice]) -> None:
        self._draws: dict[_Key, dict[_Key, Fraction]] = defaultdict(dict)  # on the counters
        self._holders: dict[_Key, int] = defaultdict(int)
        self._left: dict[_Key, Fraction] = defaultdict(Fraction)
        for spec in specs:
            pool = (spec["driver"], spec["pool"]["name"])
            for group in spec.get("sharedCounters") or ():
                self._left.update(_amounts((*pool, "#counter", group["name"]), group["counters"]))
        for device in devices:
            key, body = (device.driver, device.pool, device.name), device.body
            for use in body.get("consumesCounters") or ():
                prefix = (device.driver, device.pool, "#counter", use["counterSet"])
                self._draws[key] |= _amounts(prefix, use["counters"])
            if body.get("allowMultipleAllocations"):
                self._left.update(_amounts((*key, "capacity"), body.get("capacity") or {}))

    def is_taken(self, result: AllocationResult) -> bool:
        shares = "shareID" in result or result.get("adminAccess")
        return bool(self._holders[device_of(result)]) and not shares

    def fits(self, result: AllocationResult) -> bool:
        """Like the scheduler, this asks for room even for admin access."""
        costs = self._costs(result)
        return not self.is_taken(result) and all(self._left[k] >= v for k, v in costs.items())

    def book(self, result: AllocationResult, sign: int) -> None:
        """Take (+1) or give back (-1)."""
        self._holders[device_of(result)] += min(sign, 0)
        for key, amount in self._costs(result).items():
            self._left[key] -= sign * amount
        self._holders[device_of(result)] += max(sign, 0)

    def _costs(self, result: AllocationResult) -> dict[_Key, Fraction]:
        device = device_of(result)
        costs: dict[_Key, Fraction] = {
            (*device, "capacity", name): parse_quantity(amount)
            for name, amount in (result.get("consumedCapacity") or {}).items()
        }
        drawn = "shareID" in result and self._holders[device]  # once for all of a device's shares
        return costs if drawn else costs | self._draws[device]


def device_of(result: AllocationResult) -> tuple[str, str, str]:
    return result["driver"], result["pool"], result["device"]


def _amounts(prefix: _Key, values: Mapping[str, Object]) -> dict[_Key, Fraction]:
    return {(*prefix, name): parse_quantity(entry["value"]) for name, entry in values.items()}


class Pick(NamedTuple):
    device: PublishedDevice
    result: AllocationResult


@dataclass(frozen=True)
class _Options:
    """For one request, in order. The scheduler gives up at a device that a selector fails on."""

    picks: list[Pick]
    failures: dict[int, SelectorError]


def allocate(
    specs: Sequence[ClaimSpec],
    slices: Sequence[Object],
    claims: Iterable[Claim],
    taint_rules: Sequence[Object] = (),
    minor: int = DEFAULT_MINOR,
) -> list[list[Pick]]:
    """For each spec, what it gets beside `claims`. Unless all are met, raises Unallocatable."""
    return _Search(specs, slices, claims, taint_rules, minor).run()


class _Search:
    def __init__(
        self,
        specs: Sequence[ClaimSpec],
        slices: Sequence[Object],
        claims: Iterable[Claim],
        taint_rules: Sequence[Object],
        minor: int,
    ) -> None:
        self._devices = published_devices(slices, minor)
        self._incomplete = [pool.name for pool in pools_of(slices) if not pool.complete]
        self._rules = taint_rules
        self._minor = minor
        self._allocated = AllocatedState(usable_specs(slices, minor), self._devices)
        for result in (result for claim in claims for result in claim.results):
            if not result.get("adminAccess"):  # which holds nothing, once it is allocated
                self._allocated.book(result, +1)
        self._requests = [(spec, alternatives) for spec in specs for alternatives in spec.requests]
        self._options = {
            request: self._match(request)
            for _, alternatives in self._requests
            for request in alternatives
        }
        self._chosen: dict[ClaimSpec, list[Pick]] = {spec: [] for spec in specs}
        self._steps = 0

    def run(self) -> list[list[Pick]]:
        for spec, alternatives in self._requests:
            if self._incomplete and any(request.count is None for request in alternatives):
                raise Unallocatable(
                    f"{_title(spec)}it asks for all devices, and the pool {self._incomplete[0]} "
                    "is incomplete",
                    "have its driver publish as many slices as resourceSliceCount says",
                )
            for request in (request for request in alternatives if request.count is None):
                for error in self._options[request].failures.values():
                    raise _failure(spec, request, error)
            shortages = [self._shortage(request) for request in alternatives]
            if all(shortages):
                raise Unallocatable(
                    f"{_title(spec)}{'; '.join(shortages)}", "ask for what the node has"
                )
        if not self._meet(0):
            raise Unallocatable(self._conflict(), "ask for less, or loosen the constraints")
        return list(self._chosen.values())

    def _match(self, request: DeviceRequest) -> _Options:
        options = _Options([], {})
        for device in self._devices:
            try:
                if not all(criterion.holds(device) for criterion in _criteria(request)):
                    continue
            except SelectorError as error:
                options.failures[len(options.picks)] = error
            options.picks.append(Pick(device, _result(request, device)))
        return options

    def _meet(self, position: int) -> bool:
        """The requests from this one on."""
        if position == len(self._requests):
            return True
        spec, alternatives = self._requests[position]
        for request in alternatives:
            needed = request.count or len(self._options[request].picks)
            room = _MOST_RESULTS - len(self._chosen[spec])
            if 0 < needed <= room and self._take(position, request, needed, 0):
                return True
        return False

    def _take(self, position: int, request: DeviceRequest, needed: int, first: int) -> bool:
        """`needed` more devices from `first` on, and then the later requests."""
        if not needed:
            return self._meet(position + 1)
        spec, options = self._requests[position][0], self._options[request]
        chosen = self._chosen[spec]
        repeats = self._repeats(request)
        too_late = 0 if repeats or options.failures else needed - 1  # too few follow these
        for index in range(first, len(options.picks) - too_late):
            self._count_step()
            pick = options.picks[index]
            if index in options.failures and not self._allocated.is_taken(pick.result):
                raise _failure(spec, request, options.failures[index])
            if not self._is_free(request, pick, chosen):
                continue
            if broken := _broken_constraint(spec, [*chosen, pick]):
                if request.count:
                    continue
                raise Unallocatable(  # the scheduler does not go on to other choices here
                    f"{_title(spec)}request {request.name} takes all devices, and "
                    f"{pick.device.name} breaks the constraint {broken}",
                    "narrow its selectors",
                )
            if "shareID" in pick.result:
                pick = Pick(pick.device, pick.result | {"shareID": str(uuid.uuid4())})
            chosen.append(pick)
            self._allocated.book(pick.result, +1)
            if self._take(position, request, needed - 1, index if repeats else index + 1):
                return True
            self._allocated.book(chosen.pop().result, -1)
        return False

    def _repeats(self, request: DeviceRequest) -> bool:
        shared = any("shareID" in pick.result for pick in self._options[request].picks)
        allowed = self._minor in REPEATS_SHARED_DEVICES and not request.distinct
        return shared and allowed and request.count is not None

    def _is_free(self, request: DeviceRequest, pick: Pick, chosen: Sequence[Pick]) -> bool:
        watches_whole = request.admin_access and "shareID" not in pick.result
        if watches_whole and any(device_of(o.result) == device_of(pick.result) for o in chosen):
            return False
        return self._tolerates(request, pick.device) and self._allocated.fits(pick.result)

    def _tolerates(self, request: DeviceRequest, device: PublishedDevice) -> bool:
        return not barring(_taints(device, self._rules), request.tolerations)

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise Unallocatable(
                f"the search for devices was given up after {_MAX_STEPS:,} steps",
                "ask for fewer devices, or narrow the selectors",
            )

    def _shortage(self, request: DeviceRequest) -> str:
        """Why this request cannot be met even on its own, if it cannot."""
        options = self._options[request]
        if options.failures or (self._repeats(request) and request.count != 1):
            return ""  # only the search can tell
        needed = request.count or len(options.picks) or 1
        results = {id(pick.device): pick.result for pick in options.picks}
        steps = [
            *(_criteria(request) if len(options.picks) < needed else ()),
            Criterion("are untainted or tolerated", lambda d: self._tolerates(request, d)),
            Criterion("are not in use", lambda d: not self._allocated.is_taken(results[id(d)])),
            Criterion(
                "have enough capacity and counters left",
                lambda d: self._allocated.fits(results[id(d)]),
            ),
        ]
        short = len(options.picks) < needed
        left = self._devices if short else [pick.device for pick in options.picks]
        amount = count(needed, "device") if request.count else "all matching devices, at least one"
        if needed > _MOST_RESULTS:
            return (
                f"request {request.name} needs {needed} devices, and a claim holds {_MOST_RESULTS}"
            )
        if len(left) < needed:
            return f"request {request.name} needs {amount}, but the node has {len(left) or 'none'}"
        for step in steps:
            before, left = len(left), [device for device in left if step.holds(device)]
            if len(left) < needed:
                have = f"{len(left)} of {before} {step.text}"
                return f"request {request.name} needs {amount}, but {have}"
        return ""

    def _conflict(self) -> str:
        for spec, alternatives in self._requests:
            for request in alternatives:
                for error in self._options[request].failures.values():
                    return _failure(spec, request, error).cause
        constraints = [_spelt(each) for spec in self._chosen for each in spec.constraints]
        within = f", within {' and '.join(constraints)}" if constraints else ""
        titles = "".join(map(_title, self._chosen))
        return f"{titles}there are devices for each request, but not for all at once{within}"


def would_evict(pick: Pick, rules: Iterable[Object]) -> bool:
    """Sooner or later. Unlike the scheduler, eviction heeds only tolerations that name it."""
    lasting = [
        each
        for each in pick.result.get("tolerations", ())
        if each.get("effect") == "NoExecute" and "tolerationSeconds" not in each
    ]
    return any(
        taint["effect"] == "NoExecute" and not is_tolerated(taint, lasting)
        for taint in _taints(pick.device, rules)
    )


def _taints(device: PublishedDevice, rules: Iterable[Object]) -> Iterator[Object]:
    """`rules` are the specs of DeviceTaintRules. One without a selector is for no device."""
    yield from list_at(device.body, "taints")
    named = {"driver": device.driver, "pool": device.pool, "device": device.name}
    for rule in rules:
        selector = rule.get("deviceSelector")
        if selector is not None and selector.items() <= named.items():
            yield rule["taint"]


def _criteria(request: DeviceRequest) -> list[Criterion]:
    def has_capacity(device: PublishedDevice) -> bool:
        offered = device.body.get("capacity") or {}
        if not offered.keys() >= request.capacity.keys():
            return False
        if device.body.get("allowMultipleAllocations"):
            amounts = {
                name: share_of(offered[name], request.capacity.get(name)) for name in offered
            }
        else:
            amounts = {name: parse_quantity(amount) for name, amount in request.capacity.items()}
        return all(
            amount is not None and amount <= parse_quantity(offered[name]["value"])
            for name, amount in amounts.items()
        )

    wanted = ", ".join(f"{amount} of {name}" for name, amount in request.capacity.items())
    return [*request.criteria, Criterion(f"can give {wanted or 'a share'}", has_capacity)]


def _result(request: DeviceRequest, device: PublishedDevice) -> AllocationResult:
    result = AllocationResult(
        request=request.name, driver=device.driver, pool=device.pool, device=device.name
    )
    if request.admin_access:
        result["adminAccess"] = True
    if request.tolerations:
        result["tolerations"] = list(request.tolerations)
    if device.body.get("allowMultipleAllocations"):
        result["shareID"] = ""  # each share that is chosen gets its own
        for name, offered in (device.body.get("capacity") or {}).items():
            if (share := share_of(offered, request.capacity.get(name))) is not None:
                spelt = format_quantity(share, like=offered["value"])
                result.setdefault("consumedCapacity", {})[name] = spelt
    return result


def _broken_constraint(spec: ClaimSpec, picks: Sequence[Pick]) -> str:
    """The one that the last pick breaks, if any."""
    for constraint in spec.constraints:
        if not concerns(constraint, picks[-1].result["request"]):
            continue
        name = constraint.get("matchAttribute") or constraint["distinctAttribute"]
        *others, last = [
            _values(pick.device, name)
            for pick in picks
            if concerns(constraint, pick.result["request"])
        ]
        if "matchAttribute" in constraint:
            kept = bool(last.intersection(*others))
        else:
            kept = bool(last) and all(map(last.isdisjoint, others))
        if not kept:
            return _spelt(constraint)
    return ""


def _values(device: PublishedDevice, qualified: str) -> set[tuple[str, object]]:
    """With their types. An attribute may be a list, and the driver's own need no domain."""
    short = qualified.removeprefix(f"{device.driver}/")
    attribute = at(device.body, "attributes", qualified) or at(device.body, "attributes", short)
    return {
        (kind.removesuffix("s"), value)
        for kind, values in (attribute or {}).items()
        for value in (values if isinstance(values, list) else [values])
    }


def _spelt(constraint: Object) -> str:
    return next(f"{key}: {value}" for key, value in constraint.items() if key != "requests")


def _title(spec: ClaimSpec) -> str:
    return f"claim {spec.name}: " if spec.name else ""


def _failure(spec: ClaimSpec, request: DeviceRequest, error: SelectorError) -> Unallocatable:
    return Unallocatable(f"{_title(spec)}request {request.name}: {error.cause}", error.fix)
