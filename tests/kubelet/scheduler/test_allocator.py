import pytest

from nodeplug.kubelet import Claim, Request
from nodeplug.kubelet.scheduler import allocator
from nodeplug.kubelet.scheduler.requests import Unallocatable, spec_of_requests


def a_slice(*devices, name="s", generation=1, count=1, **spec):
    pool = {"name": "pool", "generation": generation, "resourceSliceCount": count}
    devices = [{"name": device} if isinstance(device, str) else device for device in devices]
    spec = {"driver": "d", "pool": pool, "devices": devices, **spec}
    return {"metadata": {"name": name}, "spec": spec}


def holding(results):
    return Claim({"status": {"allocation": {"devices": {"results": results}}}})


def allocate(requests, slices, claims, minor=34):
    try:
        [picks] = allocator.allocate([spec_of_requests(requests)], slices, claims, minor=minor)
    except Unallocatable:
        return None
    return [pick.result for pick in picks]


def names(requests, slices, claims=(), minor=34):
    results = allocate(requests, slices, claims, minor)
    return results and [result["device"] for result in results]


def test_by_count_name_and_predicate():
    slices = [a_slice(*({"name": f"d{i}", "attributes": {"i": {"int": i}}} for i in range(4)))]
    assert names([Request("d", count=2)], slices) == ["d0", "d1"]
    assert names([Request("d", devices=["d3", "d1"])], slices) == ["d1", "d3"]
    assert names([Request("d", where=lambda d: d.attributes["i"] > 1)], slices) == ["d2"]
    assert names([Request("d", count=5)], slices) is None
    assert names([Request("other")], slices) is None


def test_an_earlier_request_gives_way_to_a_pickier_one():
    requests = [Request("d", name="any"), Request("d", name="picky", devices=["a"])]
    assert names(requests, [a_slice("a", "b")]) == ["b", "a"]


def test_a_held_device_is_free_only_for_admin_access_which_holds_nothing():
    slices = [a_slice("a")]
    held = holding(allocate([Request("d")], slices, []))
    assert names([Request("d")], slices, [held]) is None
    watching = holding(allocate([Request("d", admin_access=True)], slices, [held]))
    assert (watching.devices, names([Request("d")], slices, [watching])) == (["a"], ["a"])


def test_only_the_newest_generation_counts_and_from_1_35_only_if_it_is_whole():
    old = a_slice("old", name="0")
    first, second = (a_slice(name, name=name, generation=2, count=2) for name in "ab")
    assert names([Request("d")], [old, first], minor=35) is None
    assert names([Request("d")], [old, first], minor=34) == ["a"]
    assert names([Request("d", count=2)], [old, first, second]) == ["a", "b"]


def test_tainted_devices_are_passed_over():
    tainted = {"name": "a", "taints": [{"key": "k", "effect": "NoSchedule"}]}
    assert names([Request("d")], [a_slice(tainted, "b")]) == ["b"]


def partitions(total, **sizes):
    def uses(size):
        return [{"counterSet": "gpu", "counters": {"memory": {"value": size}}}]

    devices = [{"name": name, "consumesCounters": uses(size)} for name, size in sizes.items()]
    shared = [{"name": "gpu", "counters": {"memory": {"value": total}}}]
    return [a_slice(*devices, count=2), a_slice(name="counters", count=2, sharedCounters=shared)]


def test_partitions_share_counters():
    slices = partitions("2Gi", whole="2Gi", left="1Gi", right="1024Mi")
    assert names([Request("d", count=2)], slices) == ["left", "right"]
    half = holding(allocate([Request("d", devices=["left"])], slices, []))
    assert names([Request("d", devices=["whole"])], slices, [half]) is None


def test_a_hopeless_search_ends():
    slices = partitions("20", **{f"p{i}": "1" for i in range(60)})
    assert names([Request("d", count=21)], slices) is None


@pytest.mark.parametrize(
    ("policy", "wanted", "taken"),
    [
        ({}, None, "10"),
        ({"default": "2"}, None, "2"),
        ({}, 3, "3"),
        ({"validValues": ["2", "4", "8"]}, 3, "4"),
        ({"validValues": ["2"]}, 3, None),
        ({"validRange": {"min": "2", "step": "3"}}, 3, "5"),
        ({"validRange": {"min": "2", "max": "4"}}, 5, None),
        ({}, 11, None),
    ],
)
def test_a_share_is_rounded_by_the_devices_policy(policy, wanted, taken):
    capacity = {"slots": {"value": "10", "requestPolicy": policy}}
    slices = [a_slice({"name": "a", "allowMultipleAllocations": True, "capacity": capacity})]
    results = allocate([Request("d", capacity={"slots": wanted} if wanted else {})], slices, [])
    assert (results and results[0]["consumedCapacity"]["slots"]) == taken


def test_shares_add_up_to_the_capacity():
    device = {"name": "a", "allowMultipleAllocations": True, "capacity": {"slots": {"value": "5"}}}
    request, claims = [Request("d", capacity={"slots": 2})], []
    while results := allocate(request, [a_slice(device)], claims):
        claims.append(holding(results))
    assert len({claim.results[0]["shareID"] for claim in claims}) == len(claims) == 2
