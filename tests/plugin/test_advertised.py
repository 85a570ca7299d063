"""The rule for what is listed, as a table."""

from dataclasses import replace

import pytest

from nodeplug import CounterSet, Device, DeviceNode
from nodeplug.errors import Reason
from nodeplug.plugin.advertised import (
    AllocatedDevice,
    Features,
    Holders,
    HookState,
    advertised,
    consumption,
    unshared_paths,
)
from nodeplug.plugin.snapshot import keep_back, take_snapshot

X = "a.test/x"
NONE, ALL = Features(taints=False, counters=False), Features(taints=True, counters=True)
WHY = Reason("held", "as the test says")


def device(id_, *paths, resource="x", **fields):
    return Device(id_, resource=resource, nodes=[*map(DeviceNode, paths)], **fields)


def using(amount):
    counters = {"memory": {"value": amount}}
    return {"consumesCounters": [{"counterSet": "card", "counters": counters}]}


def held(id_, api="device-plugin", resource=X, **fields):
    sets = {k: frozenset(fields.pop(k)) for k in ("strays", "exclusive") if k in fields}
    return AllocatedDevice(holder="pod 1", api=api, resource=resource, id=id_, **sets, **fields)


def old(id_, *strays, **fields):
    return held(id_, resource="a.test/old", served=False, strays=strays, **fields)


CARD = [
    CounterSet("card", {"memory": "80Gi"}),
    device("whole", dra=using("80Gi")),
    device("half-0", dra=using("40Gi")),
    device("half-1", dra=using("40Gi")),
]
HALF = consumption(CARD[2])
TAINTED = [device("a", dra={"taints": [{"key": "k", "effect": "NoSchedule"}]}), device("b")]
A_B = [device("a", "/dev/a"), device("b", "/dev/b")]
ONE_NAME = [device(i, exclusive=["stick"]) for i in "ab"] + [device("c")]
PARTS = [device("card"), device("a", part_of="card"), device("b", part_of="card")]


def case(found, holders, kept_back, why="", **more):
    return found, holders, kept_back, why, more


TABLE = {
    "nothing is held": case(A_B, [], ""),
    "held under its own name": case(A_B, [held("a")], ""),
    "its ID, under another resource": case(A_B, [old("a")], "a", "as a of a.test/old"),
    "its ID, under the other API": case(A_B, [held("a", "dra", served=False)], "a", "through DRA"),
    "its ID, of another driver": case(A_B, [old("a", ours=False)], ""),
    "its ID, of another resource that is served": case(A_B, [held("a", resource="a.test/y")], ""),
    "its node, under another ID": case(A_B, [old("z", "/dev/b")], "b", "still holds /dev/b"),
    "its node's directory": case(A_B, [old("z", "/dev")], "a b"),
    "a node in its directory": case([device("a", "/dev/snd")], [old("z", "/dev/snd/timer")], "a"),
    "a node of several": case([device(i, "/dev/null") for i in "ab"], [old("z", "/dev/null")], ""),
    "a node of several, with one exclusive name": case(
        [device(i, "/dev/a", exclusive=["a"]) for i in "ab"], [old("z", "/dev/a")], "a b"
    ),
    "a node that is said to be shared": case(
        [replace(device("a"), nodes=[DeviceNode("/dev/ctl", shared=True)])],
        [old("z", "/dev/ctl")],
        "",
    ),
    "a node that a served holder has moved to": case(A_B, [held("a", strays=["/dev/b"])], "b"),
    "an exclusive name": case(ONE_NAME, [held("a", exclusive=["stick"])], "b", "holds stick"),
    "an exclusive name, while its pod is admitted": case(
        ONE_NAME, [held("a", exclusive=["stick"], admitting=True)], ""
    ),
    "an exclusive name of the past": case(ONE_NAME, [old("z", exclusive=["stick"])], "a b"),
    "counters": case(CARD, [held("half-0", consumes=HALF)], "whole", "counter set card is used up"),
    "counters, in a cluster without them": case(
        CARD, [held("half-0", "dra", consumes=HALF)], "whole", api="dra"
    ),
    "counters that the scheduler counts": case(
        CARD, [held("half-0", "dra", consumes=HALF)], "", api="dra", features=ALL
    ),
    "counters of a holder that it cannot see": case(
        [*CARD[:2], replace(CARD[2], healthy=False), CARD[3]],
        [held("half-0", "dra", consumes=HALF)],
        "whole",
        api="dra",
        features=ALL,
    ),
    "counters of a shared device count once": case(
        CARD, [held("half-0", "dra", consumes=HALF)] * 2, "whole", api="dra"
    ),
    "counters that cannot be read": case([device("a", dra={"consumesCounters": 3})], [], "a"),
    "a taint": case(TAINTED, [], "a", "the taint k", features=ALL),
    "a taint, in a cluster without them": case(TAINTED, [], "a", "this cluster", api="dra"),
    "a taint that the scheduler heeds": case(TAINTED, [], "", api="dra", features=ALL),
    "a taint of a held device": case(TAINTED, [held("a")], ""),
    "its last holder still runs": case(A_B, [held("a", ended=True)], "a", "still runs"),
    "it has a new holder": case(A_B, [held("a", ended=True), held("a")], ""),
    "a part is held": case(PARTS, [held("a", part_of="card")], "card", hooks=HookState(True)),
    "the whole is held": case(PARTS, [held("card")], "a b", hooks=HookState(True)),
    "the whole is held, and nothing is wiped": case(PARTS, [held("card")], ""),
    "it is unusable": case(A_B, [], "a", WHY.cause, unusable={"a": WHY}),
    "it is unusable, but held": case(A_B, [held("a")], "", unusable={"a": WHY}),
    "the state cannot be written": case(A_B, [held("a")], "b", WHY.cause, unwritable={X: WHY}),
    "the holders are unknown": case(A_B, [held("a")], "b", WHY.cause, unknown=WHY),
    "its hooks cannot run": case(A_B, [held("a")], "b", hooks=HookState(blocked=lambda _: WHY)),
}


@pytest.mark.parametrize("name", TABLE)
def test_the_rule(name):
    found, holders, kept_back, why, more = TABLE[name]
    snapshot = take_snapshot(found, "a.test", more.get("api", "device-plugin"))
    snapshot = keep_back(snapshot, lambda _: more.get("unusable", {}))
    paths = unshared_paths(snapshot, lambda d: [n.host_path for n in d.nodes if not n.shared])
    result = advertised(
        snapshot,
        Holders(tuple(holders), more.get("unknown"), paths),
        more.get("hooks", HookState()),
        more.get("features", NONE),
        more.get("unwritable", {}),
    )
    withheld = result.resources[X].withheld
    assert sorted(withheld) == kept_back.split()
    assert all(reason.cause and why in reason.cause for reason in withheld.values())


@pytest.mark.parametrize(
    ("holders", "awaited"), [([held("a")], set()), ([old("z", "/dev/b")], {"pod 1"})]
)
def test_only_a_holder_that_keeps_something_back_is_awaited(holders, awaited):
    snapshot = take_snapshot(A_B, "a.test", "device-plugin")
    state = Holders(tuple(holders), paths={(X, "b"): ("/dev/b",)})
    assert advertised(snapshot, state, HookState(), NONE, {}).awaited == awaited
