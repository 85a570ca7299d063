"""One object costs only itself. tests/e2e has the same on a real API server."""

import copy
import json
import random
import time
import tracemalloc

import pytest

from nodeplug.doctor.collectors import objects
from nodeplug.doctor.diagnose import diagnose
from tests import hostile_objects as hostile
from tests.doctor.fake_cluster import answers, busy, document, find, path_of, run
from tests.fuzzing import ANY_TYPE, places
from tools.synthetic_cluster import CLASS, DRIVER, WIDGET

PICKY = "training/picky-0"
ODD = [value for value in ANY_TYPE[str] if value != "\ud800" and not isinstance(value, float)]


def with_picky_pod():
    (cluster := busy(1)).waiting_pods(0)
    return cluster


def tenant_pod(cluster, name, *expressions, namespace="tenant"):
    cluster.claim(name, *expressions)["metadata"]["namespace"] = namespace
    return cluster.pod(name, claim=name, namespace=namespace)


def ids_of(report, pod):
    return [each["id"] for each in report["findings"] if pod in each["pods"]]


def unknown(facts):
    return {pod.name: fit.unknown for pod in facts.pods for fit in pod.fits if fit.unknown}


@pytest.mark.parametrize("seed", range(60))
def test_an_oddly_typed_object_of_any_kind_hides_no_other(node, seed):
    rng, cluster = random.Random(seed), with_picky_pod()
    found = answers(cluster)
    cluster.event(tenant_pod(cluster, "odd", "false"), "FailedScheduling", "no")
    for plural, own in cluster.objects.items():
        odd = copy.deepcopy(own[-1])
        odd["metadata"]["name"] = "odd"
        if plural == "resourceslices":
            odd["spec"]["pool"]["name"] = "odd"
        for parent, key in rng.sample([p for p in places(odd) if p[1] != "name"], 2):
            parent[key] = rng.choice(ODD)
        found[path_of(plural)] = [odd, *(each for each in own if each["metadata"]["name"] != "odd")]
    node.api(found)

    report, status = document(node, "doctor", "--all-nodes"), document(node, "status")

    assert ids_of(report, PICKY) == ["selector-unmet"]
    assert {each["id"] for each in status["skipped"]} <= {"object"}
    assert "makes no sense" not in str([s for s in report["skipped"] if s["id"] != "object"])
    assert PICKY in [each["pod"] for each in status["waiting"]]


def test_an_unreadable_claim_is_named_and_neither_missing_nor_free(node):
    cluster = with_picky_pod()
    tenant_pod(cluster, "odd")
    find(cluster, "resourceclaims", "odd")["spec"]["devices"]["requests"] = [{"name": "new"}]
    node.api(answers(cluster))
    assert ids_of(document(node, "doctor", "--all-nodes"), "tenant/odd") == ["pod-unscheduled"]
    result = run(node, "status")
    assert (result.exit_code, "tenant/odd makes no sense" in result.stderr) == (1, True)
    rows = document(node, "status")["resources"]
    assert {row["name"]: row["inUse"] for row in rows} == {WIDGET: 4, DRIVER: None}


@pytest.mark.parametrize("amount", hostile.QUANTITIES)
def test_a_huge_quantity_is_only_too_much(node, amount):
    cluster = with_picky_pod()
    cluster.pod("greedy")["spec"]["containers"][0]["resources"]["limits"] = {WIDGET: amount}
    tenant_pod(cluster, "share")
    request = find(cluster, "resourceclaims", "share")["spec"]["devices"]["requests"][0]
    request["exactly"]["capacity"] = {"requests": {"memory": amount}}
    node.api(answers(cluster))
    report = document(node, "doctor", "--all-nodes")
    assert ids_of(report, "training/greedy") == ids_of(report, "tenant/share")
    assert ids_of(report, "tenant/share") == ["devices-too-few"]
    assert run(node, "status").exit_code == 0


def test_a_selector_that_needs_a_gigabyte_fails_alone(node):
    cluster = with_picky_pod()
    tenant_pod(cluster, "bomb", hostile.COSTLY[1])
    tenant_pod(cluster, "loop", "[1].all(n, n == 2)", namespace="z")
    node.api(answers(cluster))
    facts = node.collect(all_nodes=True)
    assert list(unknown(facts)) == ["tenant/bomb"]
    assert "256 MiB" in unknown(facts)["tenant/bomb"]
    unmet = [each.pods for each in diagnose(facts).findings if each.id == "selector-unmet"]
    assert sorted(unmet) == [[PICKY], ["z/loop"]]


def test_slow_selectors_use_up_only_their_own_namespaces_time(node):
    cluster = with_picky_pod()
    for number in range(30):
        slow = [f"{hostile.COSTLY[0]} && {number} + {n} >= 0" for n in range(32)]
        tenant_pod(cluster, f"slow-{number}", *slow)
    node.api(answers(cluster))
    facts = node.collect(all_nodes=True, patience=1)
    reasons = list(unknown(facts).values())
    assert (len(reasons), sum("takes over 1 s" in each for each in reasons)) == (30, 2)
    assert [each.id for each in diagnose(facts).findings if PICKY in each.pods] == [
        "selector-unmet"
    ]


def test_a_claim_or_pod_past_the_limits_is_not_examined(node):
    cluster = busy(1)
    tenant_pod(cluster, "long", *["true" + " " * 10_000] * 7)
    tenant_pod(cluster, "wide")
    choices = [{"name": f"c{n}", "deviceClassName": CLASS} for n in range(8)]
    requests = [{"name": f"r{n}", "firstAvailable": choices} for n in range(9)]
    find(cluster, "resourceclaims", "wide")["spec"]["devices"]["requests"] = requests
    node.api(answers(cluster))
    output = run(node, "doctor", "--all-nodes").output
    assert "The claim tenant/long was not examined: its requests have over 64 KiB." in output
    assert "The claim tenant/wide was not examined: the pod has over 64 requests." in output


def test_parameters_and_events_are_not_kept(node):
    cluster = with_picky_pod()
    config = [{"opaque": {"driver": "a.io", "parameters": {"a": [[]] * 3300}}}] * 8
    for number in range(20):
        cluster.event(tenant_pod(cluster, f"big-{number}"), "Odd", "x" * 100_000)
        find(cluster, "resourceclaims", f"big-{number}")["spec"]["devices"]["config"] = config
    for number in range(200):
        cluster.event(find(cluster, "pods", "big-0"), "Odd", str(number))
    found = answers(cluster)
    found[path_of("resourceclaims")] = json.dumps({"items": cluster.objects["resourceclaims"]})
    node.api(found)
    node.collect(all_nodes=True)  # so that imports do not count
    tracemalloc.start()
    try:
        facts = node.collect(all_nodes=True)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20  # as objects they take 34 MiB
    finally:
        tracemalloc.stop()
    own = [event.message for event in facts.events if event.pod_uid == "uid-big-0"]
    assert own == [str(number) for number in range(150, 200)]


def test_an_event_from_another_namespace_is_not_believed(node):
    cluster = with_picky_pod()
    cluster.event(find(cluster, "pods", "picky-0"), "Failed", "forged")
    cluster.objects["events"][-1]["metadata"]["namespace"] = "tenant"
    node.api(answers(cluster))
    assert "forged" not in [event.message for event in node.collect(all_nodes=True).events]


def test_one_tenants_wrong_names_hide_no_other_tenants(node):
    cluster = busy(1)
    for pod, names in (
        (cluster.pod("wide", namespace="tenant"), [f"a.io/{'a' * 50}{n}" for n in range(99)]),
        (cluster.pod("typo"), ["example.com/wigdet"]),
    ):
        pod["spec"]["containers"][0]["resources"]["limits"] = dict.fromkeys(names, "1")
    node.api(answers(cluster))
    report = document(node, "doctor", "--all-nodes")
    assert ids_of(report, "training/typo") == ["resource-not-offered"]
    assert len(ids_of(report, "tenant/wide")) == 20
    (row,) = [line for line in run(node, "status").output.splitlines() if "wigdet" in line]
    assert len(row) < 120


def test_thousands_of_init_containers_cost_no_more_than_reading_them():
    limits = [{"resources": {"limits": {f"a.io/r{n}": "1"}}} for n in range(4000)]
    sidecars = [{"name": "s", "restartPolicy": "Always"} | each for each in limits]
    spec = {"initContainers": sidecars + [{"name": "i"} | each for each in limits]}
    began = time.process_time()
    pod = objects.pod({"metadata": {"name": "p"}, "spec": spec}, 0)
    assert time.process_time() - began < 2
    assert set(pod.resources.values()) == {2}
