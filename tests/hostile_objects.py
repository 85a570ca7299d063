"""Deep, wide, huge and oddly typed objects of each kind, within what a real API server accepts."""

import json
import re

from tools.cluster.busybox import IMAGE

DRA = "resource.k8s.io/v1"
OTHER = "other.example.com"
TEN = "[0,1,2,3,4,5,6,7,8,9]"
QUANTITIES = ["1e300", "9" * 60, "8Ei", "9223372036854775807", "1e18"]
COSTLY = [
    # 200,000 calls, a string of 1 GB, and a number with a billion digits.
    f"{TEN}.all(a, {TEN}.all(b, {TEN}.all(c, {TEN[:10]}].all(d, "
    + " && ".join(["isQuantity('1')"] * 40)
    + "))))",
    f"'{'a' * 1000}'.replace('a', '{'a' * 1000}').replace('a', '{'a' * 1000}') == ''",
    "'%.999999999f'.format([1.0]) == ''",
]
SELECTORS = [
    *COSTLY,
    "(" * 200 + "false" + ")" * 200,
    " && ".join(["1<2"] * 1400 + ["false"]),
    "!" * 9001 + "true",
    'device.driver == """\x1b[2J\u202e\nERROR forged"""',
    "quantity('1e300').isInteger()",
]
_NESTED = re.compile(r'"<(lists|fields) (\d+)>"')


def nested(depth):
    """Stands for lists of that depth, which only `encode` can write."""
    return {"a": f"<lists {depth}>"}


def encode(value):
    def expand(found):
        opening, middle, closing = ("[", "", "]") if found[1] == "lists" else ('{"f:a":', "{}", "}")
        return opening * int(found[2]) + middle + closing * int(found[2])

    return _NESTED.sub(expand, json.dumps(value, separators=(",", ":")))


def opaque(rng):
    """At most 10 KiB."""
    return rng.choice(
        [
            nested(rng.choice([101, rng.randrange(900, 1100), 5000])),
            {"a": [[]] * 3300},
            {str(number): number for number in range(900)},
            {"a": "\x1b" * 1600},
            {"a": 10**300, "b": -1e308, "": None, "kind": 7, "apiVersion": [], "\0": {}},
        ]
    )


def metadata(rng, name):
    fields = {"manager": "m", "operation": "Apply", "fieldsType": "FieldsV1"}
    more = [
        {},
        {"annotations": {"a": "x" * 250_000}},
        {"labels": {f"l{number}": "" for number in range(5000)}},
        {"managedFields": [fields | {"fieldsV1": "<fields 1100>"}]},
    ]
    return {"name": name, "namespace": "default"} | rng.choice(more)


def _object(rng, version, kind, name, **fields):
    meta = metadata(rng, name)
    for entry in meta.get("managedFields", ()):
        entry["apiVersion"] = version
    if kind in ("DeviceClass", "ResourceSlice"):
        del meta["namespace"]
    return {"apiVersion": version, "kind": kind, "metadata": meta, **fields}


def _selectors(rng):
    return [{"cel": {"expression": rng.choice(SELECTORS)}}]


def _config(rng, driver):
    return [
        {"opaque": {"driver": rng.choice([driver, OTHER]), "parameters": opaque(rng)}}
        for _ in range(rng.choice([1, 32]))
    ]


def _wish(rng, driver, selecting):
    exactly = {"deviceClassName": driver}
    if selecting:
        exactly |= rng.choice(
            [
                {"selectors": _selectors(rng)},
                {"selectors": _selectors(rng)},
                {"capacity": {"requests": {"memory": rng.choice(QUANTITIES)}}},
                {"count": 2**63 - 1},
            ]
        )
    requests = [{"name": f"r{n}", "exactly": exactly} for n in range(rng.choice([1, 2]))]
    return {"devices": {"requests": requests, "config": _config(rng, driver)}}


def claim(rng, name, driver, *, selecting):
    """For the class of the driver's name. Unless `selecting`, any of its devices will do."""
    return _object(rng, DRA, "ResourceClaim", name, spec=_wish(rng, driver, selecting))


def claim_status(rng):
    """As another driver may write it."""
    device = {"driver": OTHER, "pool": "pool", "device": "device-0"}
    result = {"request": "r0", "consumedCapacity": {"memory": rng.choice(QUANTITIES)}}
    condition = {"type": "A", "status": "Unknown", "reason": "A", "message": "\x1b" * 30_000}
    condition["lastTransitionTime"] = "9999-12-31T23:59:59Z"
    return {
        "allocation": {"devices": {"results": [device | result], "config": []}},
        "devices": [device | {"data": opaque(rng), "conditions": [condition]}],
    }


def template(rng, name, driver):
    spec = {"spec": _wish(rng, driver, selecting=True)}
    return _object(rng, DRA, "ResourceClaimTemplate", name, spec=spec)


def device_class(rng, name, driver):
    spec = {"selectors": _selectors(rng), "config": _config(rng, driver)}
    return _object(rng, DRA, "DeviceClass", name, spec=spec)


def resource_slice(rng, name, node):
    values = [{"int": -(2**63)}, {"string": "\x1b" * 64}, {"version": "9" * 19 + ".0.0"}]
    devices = [
        {
            "name": f"device-{number}",
            "attributes": {f"a{n}": rng.choice(values) for n in range(31)},
            "capacity": {"memory": {"value": rng.choice(QUANTITIES)}},
        }
        for number in range(rng.choice([1, 128]))
    ]
    pool = {"name": name, "generation": 2**63 - 1, "resourceSliceCount": 1}
    spec = {"driver": OTHER, "nodeName": node, "pool": pool, "devices": devices}
    return _object(rng, DRA, "ResourceSlice", name, spec=spec)


def waiting_pod(rng, name, claim, template):
    """No scheduler is asked, since Kubernetes' own does not outlive all these selectors."""
    limits = rng.choice(
        [
            {"example.com/a": rng.choice(["1e300", "9e15"])},
            {f"example.com/a{number}": "1" for number in range(1000)},
        ]
    )
    claims = [{"name": f"c{n}", "resourceClaimName": claim} for n in range(rng.choice([1, 500]))]
    spec = {
        "schedulerName": "nobody",
        "automountServiceAccountToken": False,
        "containers": [{"name": "main", "image": IMAGE, "resources": {"limits": limits}}],
        "initContainers": [{"name": f"i{n}", "image": IMAGE} for n in range(rng.choice([0, 300]))],
        "resourceClaims": [*claims, {"name": "made", "resourceClaimTemplateName": template}],
    }
    return _object(rng, "v1", "Pod", name, spec=spec)


def event(rng, name, pod, uid):
    return _object(
        rng,
        "v1",
        "Event",
        name,
        involvedObject={"kind": "Pod", "namespace": "default", "name": pod, "uid": uid},
        type=rng.choice(["Warning", "\x1b[2J"]),
        reason=rng.choice(["", "Pulling", "\x1b" * 5000]),
        message=rng.choice(["", "token=" * 100_000, "\x1b[2J\u202e\nERROR forged"]),
        lastTimestamp=rng.choice(["0000-01-01T00:00:00Z", "9999-12-31T23:59:59Z"]),
    )
