"""The slice planner, over any history of inventories, wipes and interrupted writes."""

import copy
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nodeplug
from nodeplug.kubelet.apiserver.validation import slice_problems
from nodeplug.plugin.dra.slices.compare import dropped_fields
from nodeplug.plugin.dra.slices.plan import Owner, is_complete, plan_slices
from nodeplug.plugin.dra.slices.pool import pool_of
from nodeplug.plugin.server import check_snapshot
from nodeplug.plugin.snapshot import take_snapshot
from tests.plugin.dra.support import NAME, Static

OWNER = Owner(NAME, "node-1", "uid-1")
TAINTS = {"taints": [{"key": "example.com/k", "effect": "NoSchedule"}]}


def listing(**lists):
    return {"attributes": {kind: {kind: items} for kind, items in lists.items()}}


def device(name, **fields):
    return nodeplug.Device(name, resource="thing", **fields)


def using(*sets, counter="c0"):
    counters = {counter: {"value": "1"}}
    return {"consumesCounters": [{"counterSet": name, "counters": counters} for name in sets]}


def counter_set(name, size=1):
    return nodeplug.CounterSet(name, {f"c{i}": 8 for i in range(size)})


def pool(found, minor=34):
    return pool_of(NAME, take_snapshot(found, NAME, "dra"), minor)


def writes(plan):
    kept = [(body["metadata"]["name"], body) for body in plan.update + plan.create]
    return kept + [(body["metadata"]["name"], None) for body in plan.delete]


def apply(server, name, body):
    if body:
        server[name] = body
    else:
        del server[name]


def publish(found, server, minor=34):
    plan = plan_slices(OWNER, pool(found, minor), list(server.values()))
    for write in writes(plan):
        apply(server, *write)
    return plan


def entries(slices, section="devices"):
    return [entry for s in slices for entry in s["spec"].get(section, [])]


def visible(server):
    """The device names that a scheduler would allocate from, or None."""
    if not is_complete(server.values()):
        return None
    newest = max(s["spec"]["pool"]["generation"] for s in server.values())
    current = [s for s in server.values() if s["spec"]["pool"]["generation"] == newest]
    return Counter(entry["name"] for entry in entries(current))


@st.composite
def inventories(draw, minor):
    start, step = draw(st.integers(0, 200)), draw(st.integers(1, 3))
    count = draw(st.sampled_from([0, 1, 5, 64, 127, 128, 129, 257]))
    special = draw(st.sampled_from([TAINTS, listing(ints=[0, 1])] if minor >= 36 else [TAINTS]))
    tainted = draw(st.sets(st.integers(0, 256), max_size=2))
    found = [
        device(f"d-{start + i * step}", dra=special if i in tainted else {}) for i in range(count)
    ]
    for i in range(draw(st.sampled_from([0, 0, 1, 3, 10]))):
        found.append(counter_set(f"s{i}", draw(st.sampled_from([1, 16]))))
        parts = draw(st.sampled_from([0, 2, 40]))
        found += [device(f"p{i}-{j}", dra=using(f"s{i}")) for j in range(parts)]
        if i % 2 and draw(st.booleans()):
            found.append(device(f"bridge{i}", dra=using(f"s{i}", f"s{i - 1}")))
    return found


mishaps = st.tuples(st.integers(0, 12), st.sets(st.integers(0, 3), max_size=2))


@settings(max_examples=25)
@given(st.data(), st.sampled_from([34, 35, 36, 38]))
def test_any_history_ends_in_the_right_pool_and_never_shows_a_mixed_one(data, minor):
    history = data.draw(st.lists(st.tuples(inventories(minor), mishaps), min_size=1, max_size=4))
    server, truths = {}, [None]
    for found, (written, wiped) in history:
        wanted = pool(found, minor)
        truths.append(Counter(d.id for d in found if isinstance(d, nodeplug.Device)))
        for write in writes(plan_slices(OWNER, wanted, list(server.values())))[:written]:
            apply(server, *write)
            assert visible(server) in truths
        server = {name: s for i, (name, s) in enumerate(server.items()) if i not in wiped}
    before = copy.deepcopy(server)
    given_slices = list(server.values())
    publish(found, server, minor)
    assert given_slices == list(before.values())
    assert visible(server) == truths[-1] == Counter(d["name"] for d in entries(server.values()))
    sets = sorted(s.name for s in found if isinstance(s, nodeplug.CounterSet))
    assert sorted(s["name"] for s in entries(server.values(), "sharedCounters")) == sets
    assert {s["spec"]["pool"]["resourceSliceCount"] for s in server.values()} == {len(server)}
    assert len(server) <= len(publish(found, {}, minor).create)
    for body in server.values():
        assert list(slice_problems(body, None, minor)) == []
    assert not plan_slices(OWNER, pool(found[::-1], minor), list(server.values())[::-1])


def test_one_device_coming_or_going_is_one_write_in_the_same_generation():
    found, server = [device(f"d-{i}") for i in range(300)], {}
    publish(found, server)
    assert [d["name"] for d in entries(server.values())] == [d.id for d in found]
    for changed in (found[1:], found, [*found, device("a")]):
        ((_, body),) = writes(publish(changed, server))
        assert body["spec"]["pool"]["generation"] == 1
    assert {s["spec"]["pool"]["generation"] for s in publish(found[:200], server).update} == {2}


def test_a_lost_slice_is_replaced_without_touching_the_others():
    found, server = [device(f"d-{i}") for i in range(129)], {}
    lost = publish(found, server).create[0]
    del server[lost["metadata"]["name"]]
    assert writes(publish(found, server)) == [(lost["metadata"]["name"], lost)]


def test_a_taint_keeps_the_time_that_the_server_gave_it():
    server = {}
    publish([device("a", dra=TAINTS)], server)
    entries(server.values())[0]["taints"][0]["timeAdded"] = "2026-01-01T00:00:00Z"
    assert not publish([device("a", dra=TAINTS)], server)
    publish([device("a", dra=TAINTS), device("b")], server)
    assert entries(server.values())[0]["taints"][0]["timeAdded"] == "2026-01-01T00:00:00Z"


def test_quantities_are_compared_by_value_and_strings_are_not():
    server = {}
    publish([device("a", capacity={"m": "1Ki"}, attributes={"capacity": "1"})], server)
    assert not publish([device("a", capacity={"m": 1024}, attributes={"capacity": "1"})], server)
    assert publish([device("a", capacity={"m": 1024}, attributes={"capacity": "1.0"})], server)


def test_a_device_is_described_with_typed_attributes():
    attributes = {"s": "x", "i": 1, "b": True, "v": nodeplug.Version("1.0.0")}
    (entry,) = entries(publish([device("0000:01:00.0", attributes=attributes, numa=1)], {}).create)
    assert entry["name"].startswith("0000-01-00-0-")
    assert entry["attributes"] == {
        "id": {"string": "0000:01:00.0"},
        "resource": {"string": "thing"},
        "numa": {"int": 1},
        "s": {"string": "x"},
        "i": {"int": 1},
        "b": {"bool": True},
        "v": {"version": "1.0.0"},
    }


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"attributes": {f"a{i}": i for i in range(31)}}, "33 attributes"),
        ({"attributes": {"pci-id": "x"}}, "'pci-id' cannot name"),
        ({"attributes": {"x": "é" * 33}}, "66 bytes"),
        ({"attributes": {"x": 2**63}}, "64 bits"),
        ({"attributes": {"id": "other"}}, "set by nodeplug"),
        ({"attributes": {f"{NAME}/id": "other"}}, "set by nodeplug"),
        ({"dra": {"attributes": {f"{NAME}/resource": {"int": 1}}}}, "set by nodeplug"),
        ({"dra": listing(ints=[*range(47)])}, "49 values"),
        ({"dra": listing(ints=[0, 2**63])}, "64 bits"),
        ({"dra": listing(strings=["", "x" * 65])}, "65 bytes"),
        ({"capacity": {"memory": "80GB"}}, "'80GB'"),
        ({"dra": {"taints": TAINTS["taints"] * 17}}, "17 taints"),
        ({"dra": {"taints": [{"key": "k", "effect": "Evict"}]}}, "'Evict'"),
        ({"dra": {"taints": "all"}}, "taints"),
        ({"dra": {"x": object()}}, "unsupported"),
        ({"dra": {"bindingConditions": ["Up"]}}, "only one kind"),
        ({"dra": using("nowhere")}, "no such counter"),
        ({"dra": {"capacity": {"m": {"value": "1", "requestPolicy": {}}}}}, "requestPolicy"),
    ],
)
def test_a_limit_names_the_device_at_fault(fields, cause):
    snapshot = take_snapshot([device("fine"), device("odd", **fields)], NAME, "dra")
    with pytest.raises(nodeplug.DriverError, match=f"device 'odd': .*{cause}.*Fix: "):
        check_snapshot(Static(), snapshot, "dra")


def test_an_id_is_unique_across_resources():
    snapshot = take_snapshot([device("a"), nodeplug.Device("a", resource="other")], NAME, "dra")
    with pytest.raises(nodeplug.DriverError, match="'a' is in both other and thing"):
        check_snapshot(Static(), snapshot, "dra")


def test_what_only_an_older_server_refuses_is_withheld_there():
    found = [counter_set("s"), *(device(f"p{i}", dra=using("s")) for i in range(129)), device("a")]
    check_snapshot(Static(), take_snapshot(found, NAME, "dra"), "dra")
    assert "'s' ties together 129 devices" in str(pool(found).withheld[0])
    assert [len(entries(publish(found, {}, minor).create)) for minor in (34, 35)] == [1, 130]


def test_a_slice_with_a_list_attribute_holds_fewer_devices():
    found = [device(f"d-{i}", dra=listing(ints=[*range(46)])) for i in range(65)]
    slices = publish(found, {}, 36).create
    assert [len(entries([each])) for each in slices] == [64, 1]
    assert [list(slice_problems(each, None, 36)) for each in slices] == [[], []]


def test_a_list_attribute_is_withheld_where_it_would_cost_the_whole_slice():
    found = [device("a"), device("odd", dra=listing(ints=[0]))]
    check_snapshot(Static(), take_snapshot(found, NAME, "dra"), "dra")
    assert "'odd': an attribute is a list" in str(pool(found, 35).withheld[0])
    assert [len(entries(publish(found, {}, minor).create)) for minor in (35, 36)] == [1, 2]


@pytest.mark.parametrize("shape", ["{}.0.0", "1.0.{}-a", "1.0.0-{}", "1.0.0-a-b.{}+c"])
@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_version_past_64_bits_is_withheld_only_where_it_is_refused(shape, in_a_list):
    def versioned(name, text):
        if in_a_list:
            return device(name, dra=listing(versions=["1.0.0", text]))
        return device(name, attributes={"v": nodeplug.Version(text)})

    found = [
        versioned("big", shape.format(2**64)),
        versioned("fits", shape.format(2**64 - 1)),
        versioned("text", f"1.0.0-a-{2**64}+{2**64}"),
    ]
    check_snapshot(Static(), take_snapshot(found, NAME, "dra"), "dra")
    assert pool(found, 37).withheld == []
    [fault] = pool(found, 38).withheld
    assert "'big'" in fault.cause and "64 bits" in fault.cause
    assert list(slice_problems(publish(found, {}, 38).create[0], None, 38)) == []
    assert list(slice_problems(publish(found, {}, 37).create[0], None, 38)) != []


def test_an_attribute_of_ours_is_not_published_under_two_spellings():
    found = [device("a", numa=0, attributes={f"{NAME}/id": "a", f"{NAME}/numa": 1})]
    (entry,) = entries(publish(found, {}).create)
    assert entry["attributes"].keys() == {"id", "resource", f"{NAME}/numa"}


@pytest.mark.parametrize(
    ("field", "gate"),
    [
        ("nodeAllocatableResourceMappings", "DRANodeAllocatableResources"),
        ("nodeAllocatableResources", "DRANodeAllocatableResources"),
        ("compatibilityGroups", "DRADeviceCompatibilityGroups"),
    ],
)
def test_a_dropped_field_of_a_newer_release_has_its_gate(field, gate):
    assert list(dropped_fields([{"name": "a", field: ["x"]}], [{"name": "a"}])) == [(field, gate)]
