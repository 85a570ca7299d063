"""Whatever a manifest or a checkpoint holds, the result is a meaning or one known error."""

import contextlib
import json
import random

import msgspec
import yaml

from nodeplug._lib.kube import checkpoints
from nodeplug._lib.kube.manifests import parse_manifest
from nodeplug.errors import ConfigError
from nodeplug.kubelet.apiserver.schema import Features
from nodeplug.kubelet.claims import published_devices
from nodeplug.kubelet.scheduler.allocator import allocate
from nodeplug.kubelet.scheduler.manifest import interpret
from nodeplug.kubelet.scheduler.requests import Unallocatable, device_classes, spec_of_claim
from tests.fuzzing import ANY_TYPE, mutate_bytes, mutate_values, run_for_the_given_seconds
from tests.kubelet.scheduler.manifests import claim, opaque, pod, pod_spec, request, template, thing
from tests.kubelet.scheduler.pairs import CLASS, a_pair

FEATURES = Features.of(36, True, {})
MEMBER = pod_spec(template="t", schedulingGroup={"podGroupName": "g"})
GROUP = {"schedulingPolicy": {"gang": {"minCount": 1}}, "resourceClaims": MEMBER["resourceClaims"]}
RULE = {"deviceSelector": {"device": "d0"}, "taint": {"key": "k", "effect": "NoSchedule"}}
OBJECTS = [
    thing("Namespace", "n", None, "v1", labels={"a": "b"}),
    CLASS,
    claim(request(), config=[opaque("fast", "gpu")]),
    template(request()),
    pod(claim="c", limits={"a.io/b": 1, "cpu": "1"}, initContainers=[{"name": "first"}]),
    thing("Job", "j", {"parallelism": 2, "template": {"spec": MEMBER}}, "batch/v1"),
    thing("PodGroup", "g", GROUP, "scheduling.k8s.io/v1alpha2"),
    thing("DeviceTaintRule", "r", RULE, "resource.k8s.io/v1beta2"),
]
HELD = checkpoints.HeldClaim(
    name="c",
    namespace="n",
    pods={"p": {}},
    drivers={"d": checkpoints.DriverDevices([checkpoints.PreparedDevice("p", "d", ["r"])])},
)
ASSIGNED = checkpoints.Assignment(pod_uid="p", resource_name="a.io/b", by_numa_node={-1: ["x"]})
DEVICES = checkpoints.DeviceCheckpoint(checkpoints.DeviceData([ASSIGNED], {"a.io/b": ["x"]}))


def fuzz_manifest(seed):
    rng, pair = random.Random(seed), a_pair(seed)
    objects = [*OBJECTS, thing("ResourceClaim", "drawn", pair.spec)]
    index = rng.randrange(len(objects))
    objects[index] = mutate_values(rng, objects[index], ANY_TYPE)
    text = yaml.safe_dump_all(objects)
    try:
        given = parse_manifest(mutate_bytes(rng, text).decode("latin-1") if seed % 4 == 0 else text)
        manifest = interpret(given, FEATURES)
    except ConfigError:
        return False
    classes = device_classes(manifest.classes.values(), published_devices([pair.slice]))
    for body in manifest.claims.values():
        with contextlib.suppress(Unallocatable):
            wish = spec_of_claim("c", body["spec"], classes)
            allocate([wish], [pair.slice], [], list(manifest.taint_rules.values()))
    return True


def fuzz_checkpoint(seed):
    rng = random.Random(seed)
    value, decode = rng.choice([(DEVICES, checkpoints.decode_devices), ([HELD], None)])
    odd = mutate_values(rng, json.loads(msgspec.json.encode(value)), ANY_TYPE)
    try:
        data = json.dumps(odd).encode() if decode else checkpoints.encode_claims(odd)
        (decode or checkpoints.decode_claims)(mutate_bytes(rng, data) if seed % 2 else data)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return False
    return True


def test_any_manifest():
    assert 5 < sum(map(fuzz_manifest, range(150))) < 145


def test_any_checkpoint():
    assert 5 < sum(map(fuzz_checkpoint, range(300))) < 295


if __name__ == "__main__":
    run_for_the_given_seconds(fuzz_manifest, fuzz_checkpoint)
