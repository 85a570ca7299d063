"""Hold what unscheduled pods ask for against what the cluster has.

It runs while facts are collected, so that saved facts need no attributes, and their reader no CEL.
It explains a refusal and is no allocator: each request is looked at alone.
"""

import functools
import heapq
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from nodeplug._lib.kube.objects import (
    CLASS_PREFIX,
    Object,
    allocation_results,
    at,
    barring,
    current_pools,
    list_at,
    membership,
    slice_spec,
)
from nodeplug._lib.kube.quantity import capped_quantity
from nodeplug._lib.kube.selectors import CelSelector, SelectorError, compile_with
from nodeplug.doctor.evaluator import Evaluator, TooCostly, is_plain
from nodeplug.doctor.facts import Clause, NodeFact, PodFact, RequestFit, Supply
from nodeplug.doctor.redaction import bounded
from nodeplug.doctor.report import some

_MOST_NAMES = 20
_MOST_CLAUSES = 8
_MOST_CHOICES = 64  # requests and their alternatives, of one pod
_LARGEST_REQUESTS = 64 << 10  # of one claim, as JSON
_MOST_OVERRUNS = 2  # of one namespace


def device_key(entry: Mapping[str, Any]) -> str:
    return f"{entry['driver']}/{entry['pool']}/{entry['device']}"


def expressions(owner: Object | None) -> list[str]:
    return [text for each in list_at(owner, "selectors") if (text := at(each, "cel", "expression"))]


def supplies(
    names: Iterable[str], nodes: dict[str, NodeFact], pods: list[PodFact] | None
) -> dict[str, Supply]:
    """Of the resources that some node lists. Without `pods`, what is free stays unknown."""
    holders = defaultdict(list)
    for pod in pods or ():
        for name in pod.resources if pod.scheduled and not pod.finished else ():
            holders[name].append(pod)
    found = {}
    for name in {name for node in nodes.values() for name in node.capacity} & set(names):
        healthy = {
            n: node.allocatable.get(name, 0) for n, node in nodes.items() if name in node.capacity
        }
        free = Counter(healthy)
        for pod in holders[name]:
            free[pod.node] -= pod.resources[name]
        found[name] = Supply(
            capacity=sum(nodes[node].capacity[name] for node in healthy),
            healthy=sum(healthy.values()),
            most_healthy=max(healthy.values()),
            most_free=None if pods is None else max(0, *free.values()),
            holders=[pod.name for pod in holders[name][:_MOST_NAMES]],
            holder_count=len(holders[name]),
        )
    return found


@dataclass(frozen=True, slots=True)
class _Offer:
    key: str
    driver: str
    node: str  # empty if several nodes may reach it
    body: Object


@dataclass(frozen=True)
class _Wishes:
    """What matters here of a claim that is not allocated."""

    choices: list[tuple[str, Object]]  # each request's name, with itself or an alternative
    constrained: bool = False
    too_large: bool = False
    cost: tuple[int, int] = (0, 0)  # a guess, by which to sort


def _wishes(spec: Object | None) -> _Wishes:
    choices = [
        (request["name"], choice)
        for request in list_at(spec, "requests")
        for choice in request.get("firstAvailable") or [request["exactly"]]
    ]
    if len(json.dumps(choices)) > _LARGEST_REQUESTS:
        return _Wishes([], too_large=True)
    texts = [text for _, choice in choices for text in expressions(choice)]
    cost = sum(not is_plain(text) for text in texts), sum(map(len, texts))
    return _Wishes(choices, bool(at(spec, "constraints")), cost=cost)


@dataclass(frozen=True)
class _Selection:
    kept: list[_Offer]
    error: str = ""
    clauses: tuple[Clause, ...] = ()
    _groups: dict[frozenset[str] | None, list[list[_Offer]]] = field(default_factory=dict)

    def alike(self, reads: frozenset[str] | None) -> list[list[_Offer]]:
        """Grouped so that a selector which reads only this needs to see one of each group."""
        if reads not in self._groups:
            groups = defaultdict(list)
            for offer in self.kept:
                seen = [e for e in _entries(offer) if reads is None or _short(e[1]) in reads]
                groups[offer.driver, offer.body.get("allowMultipleAllocations"), *seen].append(
                    offer
                )
            self._groups[reads] = list(groups.values())
        return self._groups[reads]

    @functools.cached_property
    def values(self) -> dict[str, str]:
        """Of each attribute and capacity, the first few."""
        found = defaultdict(list)
        for offer in self.kept:
            for _, name, _, value in _entries(offer):
                found[name].append(value)
        return {name: some(own, 8) for name, own in found.items()}


def _entries(offer: _Offer) -> Iterator[tuple[str, str, str, str]]:
    """The field, full name, type and value of each attribute and capacity."""
    for section in ("attributes", "capacity"):
        for key, entry in (offer.body.get(section) or {}).items():
            kind = "value" if section == "capacity" else next(iter(entry), "")
            name = key if "/" in key else f"{offer.driver}/{key}"
            yield section, name, kind, json.dumps(entry.get(kind))


def _short(name: str) -> str:
    return name.rpartition("/")[2]


class Matcher:
    """Add all classes, slices and claims, and then `examine` pods."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._classes: dict[str, list[str]] = {}
        self._extended: dict[str, str] = {}
        self._slices: list[Object] = []
        self._unallocated: dict[str, _Wishes] = {}
        self._holders: dict[str, list[str]] = defaultdict(list)
        self._consumed: dict[tuple[str, str], Fraction] = defaultdict(Fraction)
        # The pods of a workload ask alike, so a cluster has few different questions.
        self._select = functools.lru_cache(maxsize=128)(self._narrowed)
        self._answers: dict[str, RequestFit] = {}

    def add_class(self, obj: Object) -> None:
        name = obj["metadata"]["name"]
        self._classes[name] = expressions(obj.get("spec"))
        self._extended[CLASS_PREFIX + name] = name
        if resource := at(obj, "spec", "extendedResourceName"):
            self._extended[resource] = name

    def class_of(self, resource: str) -> str:
        return self._extended.get(resource, "")

    def add_slice(self, obj: Object) -> None:
        """Raises on an odd one, which would otherwise fail every pod's match."""
        membership(obj)
        for body in list_at(obj, "spec", "devices"):
            list(_entries(_Offer("", "", "", body)))
            for capacity in (body.get("capacity") or {}).values():
                capped_quantity(capacity["value"])
        self._slices.append({"spec": obj["spec"]})

    def add_claim(self, name: str, obj: Object, *, awaited: bool) -> None:
        if awaited and not at(obj, "status", "allocation"):
            self._unallocated[name] = _wishes(at(obj, "spec", "devices"))
        namespace = name.partition("/")[0]
        pods = [f"{namespace}/{each['name']}" for each in list_at(obj, "status", "reservedFor")]
        for result in allocation_results(obj):
            if not result.get("adminAccess"):
                self._holders[device_key(result)] += pods or [f"the claim {name}"]
                for capacity, amount in (result.get("consumedCapacity") or {}).items():
                    self._consumed[device_key(result), capacity] += capped_quantity(amount)

    def examine(self, pods: list[PodFact], seconds: float) -> None:
        """Give each pod its `fits`, within `seconds` for each. Raises CelMissing.

        The namespace that has cost least goes next, with its cheapest pod. So if time runs out, it
        does for those who took it.
        """
        queues = defaultdict(list)
        for pod in sorted(pods, key=self._cost, reverse=True):
            queues[pod.name.partition("/")[0]].append(pod)
        turns = [(0.0, namespace, 0) for namespace in sorted(queues)]
        try:
            while turns and not self._evaluator.closed:
                spent, namespace, overruns = heapq.heappop(turns)
                began = time.monotonic()
                self._evaluator.allow(seconds)
                overruns += not self._examine_pod(queues[namespace].pop(), overruns)
                if queues[namespace]:
                    heapq.heappush(turns, (spent + time.monotonic() - began, namespace, overruns))
        finally:
            self._evaluator.end_child()

    def _cost(self, pod: PodFact) -> tuple[int, int]:
        costs = (self._unallocated[name].cost for name in pod.claims if name in self._unallocated)
        return max(costs, default=(0, 0))

    def _examine_pod(self, pod: PodFact, overruns: int) -> bool:
        """Whether it kept within its time and memory. It ends at the first claim that cannot."""
        asked = [
            (name, self._unallocated[name]) for name in pod.claims if name in self._unallocated
        ]
        for resource, amount in pod.resources.items():
            if name := self.class_of(resource):
                asked.append(
                    ("", _Wishes([(resource, {"deviceClassName": name, "count": amount})]))
                )
        for claim, wishes in asked:
            why, overran = "", False
            if overruns >= _MOST_OVERRUNS:
                why = "other pods of its namespace were too costly, so name this one with --pod"
            elif wishes.too_large:
                why = f"its requests have over {_LARGEST_REQUESTS >> 10} KiB"
            elif len(pod.fits) + len(wishes.choices) > _MOST_CHOICES:
                why = f"the pod has over {_MOST_CHOICES} requests"
            else:
                try:
                    pod.fits = pod.fits + list(self._fits(claim, wishes))
                except TooCostly as error:
                    why, overran = str(error), True
                except (
                    ArithmeticError,
                    AttributeError,
                    LookupError,
                    TypeError,
                    ValueError,
                ) as error:
                    why = f"it makes no sense ({type(error).__name__})"
            if why:
                request = "" if claim else wishes.choices[0][0]
                pod.fits = [*pod.fits, RequestFit(claim, request, "", unknown=why)]
                return not overran
        return True

    def _fits(self, claim: str, wishes: _Wishes) -> Iterator[RequestFit]:
        for request, choice in wishes.choices:
            fit = self._fit(choice)
            unchecked = fit.unchecked + ["constraints"] * wishes.constrained
            yield bounded(replace(fit, claim=claim, request=request, unchecked=unchecked))

    @functools.cached_property
    def _offers(self) -> list[_Offer]:
        return [
            _Offer(
                f"{pool.driver}/{pool.name}/{body['name']}",
                pool.driver,
                slice_spec(each).get("nodeName") or body.get("nodeName", ""),
                body,
            )
            for pool in current_pools(self._slices, membership)
            for each in pool.slices
            for body in list_at(each, "spec", "devices")
        ]

    def _fit(self, request: Object) -> RequestFit:
        if (question := json.dumps(request, sort_keys=True)) not in self._answers:
            self._answers[question] = self._examine(request)
        return self._answers[question]

    def _examine(self, request: Object) -> RequestFit:
        name = request["deviceClassName"]
        fit = RequestFit("", "", name, request.get("count") or 1, published=len(self._offers))
        if name not in self._classes:
            return replace(fit, unknown=f"there is no DeviceClass {name}")
        try:
            of_class = self._select(tuple(self._classes[name]))
            chosen = self._select((*self._classes[name], *expressions(request)))
        except SelectorError as error:  # the API server took it, so the lack is ours
            return replace(fit, unknown=error.cause)
        fit.in_class, fit.selected = len(of_class.kept), len(chosen.kept)
        fit.error, fit.clauses = chosen.error, list(chosen.clauses)
        obstacles = {}
        for offer in chosen.kept:
            self._evaluator.check_time()
            obstacles[offer.key] = _obstacle(offer.body, request)
        usable = [offer for offer in chosen.kept if not obstacles[offer.key]]
        held = {offer.key for offer in usable if self._is_held(offer, request)}
        free = [offer for offer in usable if offer.key not in held]
        if request.get("allocationMode") == "All":
            spoilt = {offer.node for offer in usable if offer.key in held}
            free = [offer for offer in free if offer.node not in spoilt]
        fit.most_usable, fit.most_free = _most_on_a_node(usable), _most_on_a_node(free)
        fit.obstacles = [f"{key} {why}" for key, why in obstacles.items() if why][:_MOST_NAMES]
        fit.holders = [f"{key} by {some(self._holders[key])}" for key in sorted(held)[:_MOST_NAMES]]
        if any(offer.body.get("consumesCounters") for offer in free):
            fit.unchecked = ["shared counters"]
        return fit

    def _narrowed(self, texts: tuple[str, ...]) -> _Selection:
        """What is left after each of these selectors in turn."""
        if not texts:
            return _Selection(self._offers)
        before = self._select(texts[:-1])
        return _narrow(before, compile_with(self._evaluator, texts[-1])) if before.kept else before

    def _is_held(self, offer: _Offer, request: Object) -> bool:
        if request.get("adminAccess") or offer.key not in self._holders:
            return False
        if not offer.body.get("allowMultipleAllocations"):
            return True
        asked = at(request, "capacity", "requests") or {}
        for name, capacity in (offer.body.get("capacity") or {}).items():
            share = asked.get(name) or at(capacity, "requestPolicy", "default") or capacity["value"]
            left = capped_quantity(capacity["value"]) - self._consumed[offer.key, name]
            if capped_quantity(share) > left:
                return True
        return False


def _narrow(before: _Selection, selector: CelSelector) -> _Selection:
    groups, error = _apply(selector, before)
    kept = [offer for group in groups for offer in group]
    if kept and not error:
        return _Selection(kept, before.error, before.clauses)
    clauses = []
    for clause in selector.clauses:
        meeting, fault = _apply(clause, before)
        values = list(_values(clause, before, list_names=bool(fault)))
        clauses.append(Clause(clause.text, sum(map(len, meeting)), fault, values))
    clauses.sort(key=lambda clause: bool(clause.met and not clause.error))  # the guilty ones stay
    return _Selection(kept, error, tuple(clauses[:_MOST_CLAUSES]))


def _apply(selector: CelSelector, among: _Selection) -> tuple[list[list[_Offer]], str]:
    """The groups that match, and the first error."""
    kept, first_error = [], ""
    for group in among.alike(selector.reads):
        try:
            if selector.matches(group[0].driver, group[0].body):
                kept.append(group)
        except SelectorError as error:
            first_error = first_error or f"{error.reason}, on {group[0].key}"
    return kept, first_error


def _values(clause: CelSelector, among: _Selection, *, list_names: bool) -> Iterator[str]:
    """The values of what the clause names, or else the names that there are."""
    words = clause.words
    named = [name for name in among.values if _short(name) in words]
    yield from (f"{name} is {among.values[name]}" for name in named)
    if not named and "driver" in words and not words & {"attributes", "capacity"}:
        drivers = (group[0].driver for group in among.alike(frozenset()))
        yield f"the drivers are {some(drivers, 8)}"
    elif list_names or not named:
        yield f"the devices have {some(sorted(among.values), _MOST_NAMES)}"


def _obstacle(device: Object, request: Object) -> str:
    for taint in barring(list_at(device, "taints"), list_at(request, "tolerations")):
        return f"has the taint {taint['key']}:{taint['effect']}"
    for name, amount in (at(request, "capacity", "requests") or {}).items():
        offered = at(device, "capacity", name, "value") or "0"
        if capped_quantity(amount) > capped_quantity(offered):
            return f"has {offered} of {name}, and the request is for {amount}"
    return ""


def _most_on_a_node(offers: list[_Offer]) -> int:
    by_node = Counter(offer.node for offer in offers)
    return by_node.pop("", 0) + max(by_node.values(), default=0)
