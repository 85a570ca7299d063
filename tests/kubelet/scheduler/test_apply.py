"""Manifests as people give them to kubectl, on the embedded node."""

import pytest

from nodeplug import ConfigError
from nodeplug.kubelet import WaitTimeout
from tests.kubelet.scheduler.manifests import (
    DRIVER,
    OWN,
    Gpus,
    claim,
    opaque,
    pod,
    pod_spec,
    request,
    template,
    thing,
    wanting,
)

MEMORY = f"device.capacity['{DRIVER}'].memory"
TAINTS = pytest.mark.kubelet(gates={"DRADeviceTaints": True})
TWO_CONFIGS = """\
apiVersion: v1
kind: Namespace
metadata: {name: demo}
---
apiVersion: v1
kind: Pod
metadata: {name: user, namespace: demo}
spec:
  resourceClaims: [{name: gpus, resourceClaimTemplateName: two}]
  initContainers:
    - {name: first, image: none, resources: {claims: [{name: gpus, request: right}]}}
  containers:
    - {name: main, image: none, resources: {limits: {cpu: 500m}, claims: [{name: gpus}]}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: two, namespace: demo}
spec:
  spec:
    devices:
      requests:
        - {name: left, exactly: {deviceClassName: gpu.example.com}}
        - {name: right, exactly: {deviceClassName: gpu.example.com}}
      config:
        - {requests: [left], opaque: {driver: gpu.example.com, parameters: {mode: fast}}}
        - {requests: [right], opaque: {driver: gpu.example.com, parameters: {mode: slow}}}
"""


@pytest.fixture
def gpus(kubelet):
    kubelet.serve(driver := Gpus(), api="dra")
    return driver


def got(pod):
    return "".join(name[-1] for name in pod.devices[DRIVER])


def why_not(kubelet, *objects):
    with pytest.raises(WaitTimeout) as refusal:
        kubelet.apply(*objects, timeout=0.2)
    return str(refusal.value)


@pytest.mark.parametrize("given", ["text", "path", "string"])
def test_each_request_has_its_configuration_and_a_templates_claim_goes_with_the_pod(
    kubelet, gpus, tmp_path, given
):
    (path := tmp_path / "m.yaml").write_text(TWO_CONFIGS)
    [user] = kubelet.apply({"text": TWO_CONFIGS, "path": path, "string": str(path)}[given])
    assert (user.namespace, user.env) == ("demo", {"MODE_0": "fast", "MODE_1": "slow"})
    assert user.containers["first"].env == {"MODE_1": "slow"}
    kubelet.delete_pod(user)
    assert (kubelet.api.list("ResourceClaim"), gpus.prepared) == ([], set())


def test_pods_share_a_claim_which_is_freed_with_the_last(kubelet, gpus):
    first, second = kubelet.apply(claim(request()), pod("a", claim="c"), pod("b", claim="c"))
    assert got(first) == got(second) == "0"
    kubelet.delete_pod(first)
    assert "allocation" in kubelet.api.get("ResourceClaim", "c")["status"]
    kubelet.delete_pod(second)
    assert kubelet.api.get("ResourceClaim", "c")["status"] == {}
    assert [got(each) for each in kubelet.apply(claim(request()), pod("a", claim="c"))] == ["0"]


def test_a_claim_that_no_container_names_is_prepared(kubelet, gpus):
    [user] = kubelet.apply(template(request()), pod(template="t", containers=[{"name": "main"}]))
    assert (user.env, gpus.prepared) == ({}, {"gpu-0"})


@pytest.mark.parametrize(
    ("kind", "version", "spec", "expected"),
    [
        ("Deployment", "apps/v1", {}, ["0"]),
        ("Deployment", "apps/v1", {"replicas": 3}, ["0", "1", "2"]),
        ("Deployment", "apps/v1", {"replicas": 0}, []),
        ("Job", "batch/v1", {"completions": 5}, ["0"]),
        ("Job", "batch/v1", {"parallelism": 3, "completions": 2}, ["0", "1"]),
    ],
)
def test_each_pod_of_a_workload_has_its_own_claim(kubelet, gpus, kind, version, spec, expected):
    workload = thing(kind, "w", {**spec, "template": {"spec": pod_spec(template="t")}}, version)
    listed = {"apiVersion": "v1", "kind": "List", "items": [template(request()), workload]}
    assert list(map(got, kubelet.apply(listed))) == expected


@pytest.mark.kubelet(kubernetes="1.36")
def test_the_pods_of_a_group_share_its_templates_claim(kubelet, gpus):
    def group(name, least):
        spec = {"schedulingPolicy": {"gang": {"minCount": least}}}
        spec["resourceClaims"] = pod_spec(template="t")["resourceClaims"]
        member = {"spec": pod_spec(template="t", schedulingGroup={"podGroupName": name})}
        yield thing("PodGroup", name, spec, "scheduling.k8s.io/v1alpha2")
        yield thing("Deployment", name, {"replicas": 2, "template": member}, "apps/v1")

    pods = kubelet.apply(template(request()), *group("a", 2), *group("b", 1))
    assert list(map(got, pods)) == ["0", "0", "1", "1"]
    with pytest.raises(ConfigError, match="minCount is more than its 2 pods"):
        kubelet.apply(template(request()), *group("c", 3))


BIG = f"{MEMORY}.compareTo(quantity('80Gi')) >= 0"
SAME_ROOT = {"constraints": [{"matchAttribute": f"{DRIVER}/root"}]}
PREFERRING = [{"name": "best", **wanting(f"{OWN}.index > 9")}, {"name": "next", **wanting(BIG)}]


@pytest.mark.parametrize(
    ("requests", "more", "expected"),
    [
        ([request("a", BIG)], {}, "2"),
        ([request("a", f"cel.bind(g, {OWN}, g.root == 'b' && g.index > 1)")], {}, "3"),
        ([request("a", count=3)], {}, "012"),
        ([request("a", f"{OWN}.root == 'b'", allocationMode="All")], {}, "13"),
        ([request("a", count=2)], SAME_ROOT, "02"),
        ([request("a"), request("b", f"{OWN}.index == 3")], SAME_ROOT, "13"),
        ([{"name": "a", "firstAvailable": PREFERRING}], {}, "2"),
        ([request("a", deviceClassName=f"gpu.{DRIVER}")], {}, "0"),  # as the chart names it
    ],
)
def test_allocation(kubelet, gpus, requests, more, expected):
    [user] = kubelet.apply(template(*requests, **more), pod(template="t"))
    assert got(user) == expected


def test_only_the_chosen_alternative_has_its_configuration(kubelet, gpus):
    config = [opaque("fast", "a/best"), opaque("slow", "a/next")]
    main = {"name": "main", "resources": {"claims": [{"name": "mine", "request": "a"}]}}
    [user] = kubelet.apply(
        template({"name": "a", "firstAvailable": PREFERRING}, config=config),
        pod(template="t", containers=[main]),
    )
    assert user.env == {"MODE_2": "slow"}


def test_a_given_class_replaces_the_assumed_one_and_can_be_applied_again(kubelet, gpus):
    for name, mode, expected in (("a", "fast", "2"), ("b", "slow", "3")):
        spec = {"selectors": wanting(BIG)["selectors"], "config": [opaque(mode)]}
        given = thing("DeviceClass", DRIVER, spec)
        [user] = kubelet.apply(given, template(request()), pod(name, template="t"))
        assert user.env == {f"MODE_{expected}": mode}


@pytest.mark.parametrize(
    ("requests", "more", "reason"),
    [
        ([request("a", BIG, count=3)], {}, f"needs 3 devices, but 2 of 4 match `{BIG}`"),
        ([request("a", count=3)], SAME_ROOT, f"within matchAttribute: {DRIVER}/root"),
        ([request("a", f"{OWN}.colour == 'red'")], {}, "colour"),
        ([request("a", deviceClassName="gpu")], {}, "there is no DeviceClass gpu"),
        ([request("a", count=3), request("b", count=2)], {}, "but not for all at once"),
    ],
)
def test_a_claim_that_cannot_be_met_says_why(kubelet, gpus, requests, more, reason):
    assert reason in why_not(kubelet, template(*requests, **more), pod(template="t"))
    assert (kubelet.pods, kubelet.api.list("ResourceClaim")) == ([], [])


def test_a_pod_gets_all_of_its_claims_or_none(kubelet, gpus):
    own = [{"name": name, "resourceClaimName": name} for name in "ab"]
    claims = [claim(request(count=3), name=name) for name in "ab"]
    assert "not for all at once" in why_not(
        kubelet, *claims, pod(resourceClaims=own, containers=[{"name": "main"}])
    )
    assert [each["status"] for each in kubelet.api.list("ResourceClaim")] == [{}, {}]


def rule(effect):
    spec = {"deviceSelector": {"device": "gpu-0"}, "taint": {"key": "k", "effect": effect}}
    return thing("DeviceTaintRule", "r", spec, "resource.k8s.io/v1alpha3")


@TAINTS
def test_a_taint_keeps_off_those_who_do_not_tolerate_it(kubelet, gpus):
    tolerant = claim(request(tolerations=[{"key": "k", "operator": "Exists"}]))
    objects = rule("NoSchedule"), template(request()), pod("a", template="t")
    assert list(map(got, kubelet.apply(*objects, tolerant, pod("b", claim="c")))) == ["1", "0"]


@TAINTS
def test_eviction_is_refused(kubelet, gpus):
    [user] = kubelet.apply(template(request()), pod(template="t"))
    with pytest.raises(ConfigError, match="NoExecute taint on gpu-0 would evict"):
        kubelet.apply(rule("NoExecute"))
    kubelet.delete_pod(user)
    lasting = {"operator": "Exists", "effect": "NoExecute"}
    for weaker in ({**lasting, "tolerationSeconds": 5}, {"operator": "Exists"}):
        with pytest.raises(ConfigError, match="would evict"):
            kubelet.apply(
                rule("NoExecute"), template(request(tolerations=[weaker])), pod(template="t")
            )
    assert got(*kubelet.apply(template(request(tolerations=[lasting])), pod(template="t"))) == "0"


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param("00", marks=pytest.mark.kubelet(gates={"DRAConsumableCapacity": True})),
        pytest.param("01", marks=pytest.mark.kubelet(kubernetes="1.36")),
    ],
)
def test_before_1_36_a_count_can_be_shares_of_one_device(kubelet, expected):
    kubelet.serve(Gpus(allowMultipleAllocations=True), api="dra")
    shares = template(request(count=2, capacity={"requests": {"memory": "1Gi"}}))
    [user] = kubelet.apply(shares, pod(template="t"))
    [held] = user.claims
    assert "".join(name[-1] for name in held.devices) == expected
    assert len({result["shareID"] for result in held.results}) == 2


@pytest.mark.kubelet(gates={"DRADeviceBindingConditions": True})
def test_binding_conditions_are_refused(kubelet):
    kubelet.serve(Gpus(bindingConditions=["Up"], bindingFailureConditions=["Down"]), api="dra")
    with pytest.raises(ConfigError, match="gpu-0 has bindingConditions"):
        kubelet.apply(template(request()), pod(template="t"))


def test_a_device_plugins_resources(kubelet):
    kubelet.serve(Gpus())
    [user] = kubelet.apply(pod(limits={f"{DRIVER}/gpu": "3", "memory": "1Gi"}))
    assert len(user.devices[f"{DRIVER}/gpu"]) == 3
    assert f"needs 2 of {DRIVER}/gpu" in why_not(kubelet, pod("q", limits={f"{DRIVER}/gpu": 2}))


@pytest.mark.kubelet(gates={"DRAExtendedResource": True})
@pytest.mark.parametrize(
    "name", [f"{DRIVER}/gpu", "example.com/gpu", f"deviceclass.resource.kubernetes.io/{DRIVER}"]
)
def test_an_extended_resource_under_dra(kubelet, gpus, name):
    named = thing("DeviceClass", "named", {"extendedResourceName": "example.com/gpu"})
    [user] = kubelet.apply(named, pod(limits={name: 2}))
    assert got(user) == "01"


def test_without_its_gate_an_extended_resource_is_not_dras(kubelet, gpus):
    assert "DRAExtendedResource" in why_not(kubelet, pod(limits={f"{DRIVER}/gpu": 1}))


BETA = {"devices": {"requests": [{"name": "gpu", **wanting(BIG)}]}}


@pytest.mark.parametrize(
    ("version", "spec", "warns"),
    [
        pytest.param("v1beta1", BETA, False, marks=pytest.mark.kubelet(kubernetes="1.32")),
        pytest.param("v1beta1", BETA, True, id="on 1.34"),
        pytest.param(
            "v1beta2",
            claim(request("gpu", BIG))["spec"],
            False,
            marks=pytest.mark.kubelet(kubernetes="1.33"),
        ),
    ],
)
def test_the_beta_versions(kubelet, gpus, caplog, version, spec, warns):
    given = thing("ResourceClaimTemplate", "t", {"spec": spec}, f"resource.k8s.io/{version}")
    assert list(map(got, kubelet.apply(given, pod(template="t")))) == ["2"]
    assert ("only if that is turned on" in caplog.text) == warns


def test_namespaces_keep_names_apart_and_guard_admin_access(kubelet, gpus):
    def inside(namespace, item):
        return {**item, "metadata": {**item["metadata"], "namespace": namespace}}

    def namespace(name, **labels):
        return thing("Namespace", name, None, "v1", labels=labels)

    kubelet.apply(template(request()), pod(template="t"))
    watching = template(request(adminAccess=True)), pod(template="t")
    with pytest.raises(ConfigError, match=r"label the namespace resource\.kubernetes\.io/admin"):
        kubelet.apply(namespace("a"), *(inside("a", each) for each in watching))
    allowed = namespace("a", **{"resource.kubernetes.io/admin-access": "true"})
    assert list(map(got, kubelet.apply(allowed, *(inside("a", each) for each in watching)))) == [
        "0"
    ]
    with pytest.raises(ConfigError, match="namespace b has no ResourceClaimTemplate t"):
        kubelet.apply(inside("b", pod(template="t")))
    with pytest.raises(ConfigError, match="pod p exists already"):
        kubelet.apply(pod())


def test_without_waiting_a_pod_is_only_bound(kubelet, gpus):
    kubelet.stop()
    [user] = kubelet.apply(pod(), wait=False)
    assert user.phase == "Pending"


def test_a_long_name_and_an_object_that_is_repeated_are_fine(kubelet, gpus):
    long = pod("a" * 253, template="t", resources={"limits": {"cpu": 1}})
    assert got(*kubelet.apply(template(request()), template(request()), long)) == "0"


def using(**resources):
    return pod(template="t", containers=[{"name": "main", "resources": resources}])


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (thing("Service", "s", {}, "v1"), "Service s: the kind Service is not modelled"),
        (pod(affinity={"nodeAffinity": {}}), "spec.affinity is unknown or not modelled"),
        (pod(schedulingGroup={"podGroupName": "g"}), "there is no PodGroup g"),
        (thing("PodGroup", "g", {}, "scheduling.k8s.io/v1alpha2"), "choose 1.36"),
        (pod(nodeSelector={"a": "b"}), "spec.nodeSelector"),
        (pod(containers=[{"name": "a", "resource": {"a": 1}}]), r"containers\[0\].resource is"),
        (pod(containers=[{"name": "a"}, {"name": "a"}]), "has a name twice"),
        (pod(containers="main"), "spec.containers is not a list"),
        (pod(containers=[]), "spec.containers is missing"),
        (pod(limits={"a.io/b": "500m"}), "a.io/b is 500m"),
        (pod(limits={"gpu": 1}), "limits.gpu is no resource"),
        (pod(limits={"A.io/b": 1}), "no extended resource"),
        (pod(claim="gone"), "has no ResourceClaim gone"),
        (using(requests={"a.io/b": 1}), "differs from its limit"),
        (using(claims=[{"name": "other"}]), "not among the pod's resourceClaims"),
        (using(claims=[{"name": "mine", "request": "x"}]), "t has no request x"),
        ({**pod(), "apiVersion": None}, "apiVersion is missing"),
        (thing("Deployment", "d", {"replicas": 10**9}, "apps/v1"), "0 to 110 pods"),
        (thing("Job", "j", {"suspend": True}, "batch/v1"), "spec.suspend"),
        (claim({"name": "a", **wanting()}), r"requests\[0\].deviceClassName is no field of"),
        (claim(request(capacity={"requests": {"m": 1}})), "gates DRAConsumableCapacity=true"),
        (claim(request(count=-1)), "must be positive"),
        (claim(request(count="two")), "must be a 64-bit integer"),
        (claim(request("a", "device.driver ==")), "ResourceClaim c: the selector"),
        (thing("ResourceClaim", "c", {}, "resource.k8s.io/v1alpha3"), "does not serve it as"),
        (rule("NoSchedule"), "needs the gate DRADeviceTaints"),
        (thing("Pod", "p", pod_spec(), "v1", namspace="a"), "metadata.namspace is unknown"),
        (thing("Pod", "p", pod_spec(), "v1", namespace="../a"), "metadata.namespace is no DNS"),
        (pod("My_Pod", template="t"), "metadata.name is no DNS"),
        (pod(containers=[{"name": "Main"}]), r"containers\[0\].name is no DNS"),
        (pod(resourceClaims=[{"name": "A_b", "resourceClaimName": "fine"}]), "name is no DNS"),
        (pod(resources={"limits": {"a.io/b": 1}}), "spec.resources.limits.a.io/b is not"),
        (pod(resources={"claims": [{"name": "mine"}]}), "spec.resources.claims is unknown"),
        (claim(request(count=2), name="fine"), "fine is given twice"),
        (template(request(count=2)), "t is given twice"),
    ],
)
def test_what_is_wrong_or_not_modelled_is_refused_by_name_and_nothing_is_made(kubelet, item, cause):
    with pytest.raises(ConfigError, match=cause):
        kubelet.apply(claim(request(), name="fine"), template(request()), pod("fine"), item)
    assert (kubelet.pods, kubelet.api.list("ResourceClaim")) == ([], [])
