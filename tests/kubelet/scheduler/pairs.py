"""Seeded pairs of a pool and a claim, with all that the allocator models.

Each has one of three themes, because the scheduler of 1.34 has bugs where they meet, which are not
modelled. It does not give back the counters of a device that a taint or a constraint rules out, or
of a shared one. It applies `distinctAttribute` only between requests, and mixes up the devices of
two alternatives if the second asks for all. And it holds a request's nth share against the capacity
of the slice's nth device, so slices begin with roomy devices that the class leaves out.
"""

import random
from dataclasses import dataclass

from tests.kubelet.scheduler.manifests import DRIVER, OWN, claim, thing, wanting

SELECTORS = [
    f"{OWN}.speed >= 2",
    f"{OWN}.speed != 1",
    f"has({OWN}.root) && {OWN}.root == 'a'",
    f"{OWN}.root == 'b'",  # fails on a device that has none
    f"{OWN}.firmware.isGreaterThan(semver('1.9.0'))",
    f"device.capacity['{DRIVER}'].memory.compareTo(quantity('8Gi')) >= 0",
    f"cel.bind(own, {OWN}, own.speed < 3 || own.firmware.major() == 2)",
]
TOLERATIONS = [
    {"operator": "Exists"},
    {"key": "a.io/hot", "operator": "Exists"},
    {"key": "a.io/hot", "operator": "Equal", "value": "very", "effect": "NoSchedule"},
]
POLICIES = [
    {},
    {"requestPolicy": {"default": "2Gi", "validValues": ["2Gi", "4Gi"]}},
    {"requestPolicy": {"default": "1Gi", "validRange": {"min": "1Gi", "step": "1Gi"}}},
]
CLASS = thing("DeviceClass", DRIVER, {"selectors": wanting(f"{OWN}.number >= 0")["selectors"]})
THEMES = ("constraints", "counters", "shares")
ROOMY = [
    {
        "name": f"roomy-{index}",
        "attributes": {"number": {"int": -1}},
        "capacity": {"memory": {"value": "1Ti"}},
    }
    for index in range(8)
]


@dataclass(frozen=True)
class Pair:
    name: str  # of its node, pool, claim and pod
    devices: list
    counter: int
    held: list  # the devices that another claim has
    spec: dict

    @property
    def slice(self):
        pool = {"name": self.name, "generation": 1, "resourceSliceCount": 1}
        counters = [{"name": "card", "counters": {"cores": {"value": str(self.counter)}}}]
        spec = {
            "driver": DRIVER,
            "nodeName": self.name,
            "pool": pool,
            "devices": ROOMY + self.devices,
        }
        return thing("ResourceSlice", self.name, {**spec, "sharedCounters": counters})

    @property
    def holding(self):
        here = {"request": "gpu", "driver": DRIVER, "pool": self.name}
        results = [{**here, "device": name} for name in self.held]
        return {"status": {"allocation": {"devices": {"results": results}}}}


def a_device(chance, theme, number):
    attributes = {
        "number": {"int": number},
        "speed": {"int": chance.randint(1, 3)},
        "firmware": {"version": chance.choice(["1.2.0", "1.10.0", "2.0.0-rc.1"])},
    }
    if chance.random() < 0.9:
        attributes[chance.choice(["root", f"{DRIVER}/root"])] = {"string": chance.choice("ab")}
    memory = {"value": chance.choice(["4Gi", "8Gi", "16Gi"])}
    device = {"name": f"d{number}", "attributes": attributes, "capacity": {"memory": memory}}
    if theme != "counters" and chance.random() < 0.2:
        value = chance.choice(["", "very"])
        device["taints"] = [{"key": "a.io/hot", "value": value, "effect": "NoSchedule"}]
    if theme == "counters" and chance.random() < 0.8:
        cores = {"cores": {"value": str(chance.randint(1, 3))}}
        device["consumesCounters"] = [{"counterSet": "card", "counters": cores}]
    if theme == "shares" and chance.random() < 0.6:
        device["allowMultipleAllocations"] = True
        memory |= chance.choice(POLICIES)
    return device


def an_ask(chance, may_take_all):
    ask = wanting(*chance.sample(SELECTORS, chance.choice([0, 0, 1, 1, 2])))
    if may_take_all and chance.random() < 0.25:
        ask["allocationMode"] = "All"
    else:
        ask["count"] = chance.choice([1, 1, 1, 2, 2, 3])
    if chance.random() < 0.3:
        ask["tolerations"] = [chance.choice(TOLERATIONS)]
    if chance.random() < 0.3:
        ask["capacity"] = {"requests": {"memory": chance.choice(["1500Mi", "3Gi", "6Gi"])}}
    return ask


def a_request(chance, name, may_take_all):
    if chance.random() < 0.75:
        return {"name": name, "exactly": an_ask(chance, may_take_all)}
    asks = [{"name": sub, **an_ask(chance, may_take_all and sub == "x")} for sub in "xy"]
    return {"name": name, "firstAvailable": asks}


def a_pair(seed):
    chance, theme = random.Random(seed), THEMES[seed % len(THEMES)]
    devices = [a_device(chance, theme, number) for number in range(chance.randint(2, 8))]
    whole = [each["name"] for each in devices if not each.get("allowMultipleAllocations")]
    names = list("abc"[: chance.choice([1, 1, 2, 2, 3])])
    requests = [a_request(chance, name, theme != "shares" or name == "a") for name in names]
    constraints = []
    if theme != "counters" and chance.random() < 0.5:
        concerned = chance.sample(names, chance.randint(0, len(names)))
        constraints.append({"matchAttribute": f"{DRIVER}/root", "requests": concerned})
    singles = [each["name"] for each in requests if each.get("exactly", {}).get("count") == 1]
    if theme == "constraints" and len(singles) > 1:
        constraints.append({"distinctAttribute": f"{DRIVER}/speed", "requests": singles})
    spec = claim(*requests, constraints=constraints)["spec"]
    held = [name for name in whole if chance.random() < 0.15]
    return Pair(f"pair-{seed}", devices, chance.randint(4, 8), held, spec)
