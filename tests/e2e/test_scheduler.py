"""The embedded allocator against the real scheduler, on seeded pairs of a pool and a claim.

Each pair has a Node object of its own, with no kubelet behind it, so that all are tried at once.
"""

import copy
from collections import Counter
from dataclasses import replace

import pytest

from nodeplug.kubelet import Claim
from nodeplug.kubelet.scheduler.allocator import allocate
from nodeplug.kubelet.scheduler.requests import Unallocatable, device_classes, spec_of_claim
from tests.kubelet.scheduler.manifests import claim, pod, request, thing, wanting
from tests.kubelet.scheduler.pairs import CLASS, OWN, Pair, a_pair

PAIRS = 300


def embedded(pair):
    wish = spec_of_claim(pair.name, pair.spec, device_classes([CLASS], []))
    try:
        [picks] = allocate([wish], [pair.slice], [Claim(pair.holding)])
    except Unallocatable:
        return None
    return [pick.result for pick in picks]


def real(cluster, pairs):
    def create(body):
        return cluster.request("POST", cluster.path(body["kind"]), body).json()

    def create_pod(pair):
        anywhere = {"tolerations": [{"operator": "Exists"}], "nodeSelector": {"pair": pair.name}}
        create(pod(pair.name, claim=pair.name, **anywhere))

    def verdicts():
        return {
            each["metadata"]["name"]: condition["status"] == "True"
            for each in cluster.list("Pod")
            for condition in each["status"].get("conditions", ())
            if condition["type"] == "PodScheduled"
        }

    # Once the scheduler has placed the last pair, its caches hold all the earlier ones.
    plain = {"name": "d0", "attributes": {"number": {"int": 0}}}
    last = Pair(f"after-{pairs[-1].name}", [plain], 1, [], claim(request())["spec"])
    for pair in (*pairs, last):
        node = thing("Node", pair.name, {}, "v1", labels={"pair": pair.name})
        create({**node, "status": {"capacity": {"pods": "1"}}})
        create(pair.slice)
        if pair.held:
            other = create(claim(request(count=len(pair.held)), name=f"{pair.name}-other"))
            cluster.patch("ResourceClaim", other["metadata"]["name"], pair.holding, "status")
        create(thing("ResourceClaim", pair.name, pair.spec))
    create_pod(last)
    cluster.wait_for(lambda: verdicts().get(last.name), "the scheduler's caches")
    for pair in pairs:
        create_pod(pair)
    names = {pair.name for pair in pairs}
    cluster.wait_for(lambda: verdicts().keys() >= names, "a verdict on each pod", 300)
    claims = {each["metadata"]["name"]: Claim(each) for each in cluster.list("ResourceClaim")}
    return [claims[pair.name].results or None for pair in pairs]


def pinned(pair, results):
    """The same pair, with a claim that only these results can meet."""
    spec = copy.deepcopy(pair.spec)
    for each in spec["devices"]["requests"]:
        asks = {f"{each['name']}/{sub['name']}": sub for sub in each.get("firstAvailable", ())}
        for name, ask in (asks or {each["name"]: each["exactly"]}).items():
            numbers = [int(r["device"][1:]) for r in results if r["request"] == name]
            ask["selectors"][:0] = wanting(f"{OWN}.number in {numbers or [-1]}")["selectors"]
    return replace(pair, name=f"{pair.name}-pinned", spec=spec)


def essence(results):
    return results and Counter(
        (each["request"], each["device"], str(each.get("consumedCapacity"))) for each in results
    )


@pytest.fixture
def scratch_nodes(cluster):
    cluster.apply(CLASS)
    yield
    cluster.request("DELETE", cluster.path("Pod"), gracePeriodSeconds=0)
    cluster.request("DELETE", cluster.path("Node"), labelSelector="pair")
    for each in cluster.list("ResourceClaim"):  # the controller would take its time
        cluster.patch("ResourceClaim", each["metadata"]["name"], {"metadata": {"finalizers": None}})
    for kind in ("ResourceClaim", "ResourceSlice"):
        cluster.request("DELETE", cluster.path(kind))


def test_both_agree_on_what_can_be_met_and_our_allocations_are_valid(cluster, scratch_nodes):
    pairs = [a_pair(seed) for seed in range(PAIRS)]
    rows = list(zip(pairs, map(embedded, pairs), real(cluster, pairs), strict=True))
    met = sum(bool(theirs) for _, _, theirs in rows)
    assert PAIRS / 4 < met < PAIRS * 3 / 4
    disputed = [
        f"{p.name}: {essence(a)}, not {essence(b)}" for p, a, b in rows if bool(a) != bool(b)
    ]
    assert not disputed, "\n".join(disputed)
    # Where the choices differ, the scheduler must grant ours when it has no other.
    others = [
        (pinned(p, ours), ours) for p, ours, theirs in rows if essence(ours) != essence(theirs)
    ]
    print(f"{met} of {PAIRS} can be met; {len(others)} of those with other devices")
    granted = real(cluster, [pair for pair, _ in others]) if others else []
    assert list(map(essence, granted)) == [essence(ours) for _, ours in others]
