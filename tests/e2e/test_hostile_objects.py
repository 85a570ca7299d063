"""Nothing that a tenant writes costs more than that tenant's claim."""

import json
import os
import random
import re
import ssl
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import yaml

from tests import hostile_objects as hostile
from tools.cluster import Served, wait_for
from tools.cluster.cluster import NODEPLUG
from tools.cluster.components import CERTIFICATE, SERVER

pytestmark = pytest.mark.cluster("1.34")

DRIVER = "cards.example.com"
CARDS = {"name": "card", "groups": [{"count": 40, "paths": [{"path": "/dev/zero"}]}]}
AGENT = (f"--domain={DRIVER}", f"--device={json.dumps(CARDS)}")
SDK_DRIVER = f"""
import nodeplug

class Cards(nodeplug.Driver):
    name = "{DRIVER}"
    Config = dict

    def discover(self):
        return [nodeplug.Device(f"card-{{number}}", resource="card") for number in range(40)]

    def prepare(self, allocation):
        return nodeplug.Edits(env={{"KEYS": str(len(allocation.config or ()))}})
"""
READ_WHOLE = [
    "pods",
    "unscheduled-pods",
    "claims",
    "classes",
    "slices",
    "events",
    "selectors",
    "object",
]
DRIVER_MIB, TOOL_MIB = 120, 400
# A child's peak starts at its parent's size, so its parent must not be pytest.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
sys.stderr.write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10))
"""


class Tenant:
    """Sends what Python's JSON can neither write nor read."""

    def __init__(self, cluster, http):
        self.cluster, self.http, self.made = cluster, http, []

    def send(self, method, path, body, kind="json"):
        headers = {"Content-Type": f"application/{kind}"}
        reply = self.http.request(method, path, content=hostile.encode(body), headers=headers)
        assert reply.is_success, reply.text[-1000:]
        return reply.text

    def create(self, obj):
        """Returns its UID."""
        reply = self.send("POST", self.cluster.path(obj["kind"]), obj)
        self.made.append((obj["kind"], obj["metadata"]["name"]))
        return re.search(r'"uid":"([^"]+)"', reply)[1]

    def claim(self, name, config=(), requests=1):
        wishes = [
            {"name": f"r{n}", "exactly": {"deviceClassName": DRIVER}} for n in range(requests)
        ]
        spec = {"devices": {"requests": wishes, "config": [{"opaque": each} for each in config]}}
        kind = {"apiVersion": hostile.DRA, "kind": "ResourceClaim"}
        self.create(kind | {"metadata": {"name": name}, "spec": spec})
        return name

    def pod(self, claim):
        self.create(self.cluster.pod_manifest(name=claim, claims=[claim]))
        return claim

    def wait_verdict(self, pod):
        """It runs, or its claim is refused with an event."""

        def settled():
            refused = any("FailedPrepare" in each for each in self.cluster.events(pod))
            return refused or self.cluster.get("Pod", pod)["status"]["phase"] == "Running"

        wait_for(settled, f"a verdict on {pod}", explain=lambda: self.cluster.describe_pod(pod))

    def delete_all(self, *, force=False):
        """Pods first. Unless forced, each goes only once its claims are unprepared."""
        self.made.sort(key=lambda each: each[0] != "Pod")
        paths = [self.cluster.path(*each) for each in self.made]
        for path in paths:
            self.http.delete(path, params={"gracePeriodSeconds": 0} if force else None)
        for path in paths:
            wait_for(lambda path=path: self.http.get(path).status_code == 404, f"the end of {path}")
        self.made.clear()


@pytest.fixture
def tenant(cluster):
    cluster.device_class(DRIVER, DRIVER)
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    headers = {"Authorization": f"Bearer {config['users'][0]['user']['token']}"}
    trust = ssl.create_default_context(cafile=CERTIFICATE)
    with httpx2.Client(base_url=SERVER, verify=trust, headers=headers, timeout=60) as http:
        yield (tenant := Tenant(cluster, http))
        http.delete(cluster.path("Pod"), params={"gracePeriodSeconds": 0})
        tenant.delete_all(force=True)
        claims = cluster.path("ResourceClaim")  # those made from templates
        http.delete(claims)
        wait_for(lambda: '"items":[]' in http.get(claims).text, "the end of all claims")


def deep(depth):
    return [{"driver": hostile.OTHER, "parameters": hostile.nested(depth)}]


def wide(driver, entries):
    """Each has 10 KB, and 200 KB as Python's objects."""
    return [{"driver": driver, "parameters": {f"a{n}": [[]] * 3300}} for n in range(entries)]


def assert_serves(cluster, served):
    cluster.claim("innocent", DRIVER)
    assert cluster.run_pod("echo up", claims=["innocent"]) == "up\n"
    cluster.delete("ResourceClaim", "innocent")
    assert served.process.running
    assert "RecursionError" not in served.process.log()
    status = Path(f"/proc/{served.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10
    print(f"the driver's peak: {peak} MiB")
    assert peak < DRIVER_MIB


def assert_serves_across_a_restart(cluster, served):
    assert_serves(cluster, served)
    served.process.restart()
    assert_serves(cluster, served.wait_ready())


def tool(*arguments):
    """Its JSON. It does not crash, and does not grow large."""
    command = [sys.executable, "-c", MEASURE, NODEPLUG, *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.stderr.isdigit(), done.stderr
    print(f"the peak of {arguments}: {done.stderr} MiB")
    assert int(done.stderr) < TOOL_MIB
    assert "\\u001b" not in done.stdout
    return json.loads(done.stdout)


def assert_tools_see_everyone(cluster):
    """Beside the hostile objects, one pod holds a device and one asks for what nothing has."""
    cluster.claim("holder", DRIVER)
    cluster.start_pod(name="holder", claims=["holder"])
    selector = {"cel": {"expression": f'device.attributes["{DRIVER}"].id == "none"'}}
    cluster.claim("picky", DRIVER, selectors=[selector])
    cluster.start_pod(name="picky", claims=["picky"])
    cluster.wait_pod("holder")
    wait_for(lambda: any("FailedScheduling" in each for each in cluster.events("picky")), "a no")

    status = tool("status")
    assert status["skipped"] == []
    (row,) = [row for row in status["resources"] if row["name"] == DRIVER]
    assert {"pod": "default/holder", "count": 1} in row["holders"]
    assert "default/picky" in [each["pod"] for each in status["waiting"]]
    for mode in ("--all-nodes", f"--node-name={cluster.node}"):
        report = tool("doctor", mode)
        assert [each for each in report["skipped"] if each["id"] in READ_WHOLE] == []
        ids = [each["id"] for each in report["findings"] if "default/picky" in each["pods"]]
        assert ids == ["selector-unmet"]


def test_deep_claims_cost_nobody_else(cluster, tenant):
    """Some lie where a claim could just be decoded and its record just not."""
    served = Served(cluster, *AGENT).wait_ready()
    depths = (500, *range(960, 970), 975, 985, 2000, 5000)
    for pod in [tenant.pod(tenant.claim(f"deep-{depth}", deep(depth))) for depth in depths]:
        tenant.wait_verdict(pod)
    assert_serves_across_a_restart(cluster, served)
    assert_tools_see_everyone(cluster)
    tenant.delete_all()


def test_a_deep_claim_takes_the_name_of_a_prepared_one(cluster, tenant):
    served = Served(cluster, *AGENT).wait_ready()
    cluster.wait_pod(tenant.pod(tenant.claim("again")))
    served.process.stop()
    tenant.delete_all(force=True)
    tenant.claim("again", deep(2000))
    served.process.start()
    assert_serves_across_a_restart(cluster, served.wait_ready())


def test_a_big_claim_costs_about_its_size(cluster, tenant):
    served = Served(cluster, *AGENT).wait_ready()
    cluster.wait_pod(tenant.pod(tenant.claim("big", wide(hostile.OTHER, 32), requests=32)))
    assert_serves_across_a_restart(cluster, served)
    tenant.delete_all()


def test_large_configuration_is_given_up_to_its_limit_and_not_kept(cluster, tenant):
    (path := cluster.scratch / "cards.py").write_text(SDK_DRIVER)
    served = Served(cluster, path).wait_ready()
    tenant.wait_verdict(tenant.pod(tenant.claim("over", wide(DRIVER, 32), requests=16)))
    assert "KiB of configuration" in cluster.describe_pod("over")
    for pod in [tenant.pod(tenant.claim(f"under-{n}", wide(DRIVER, 12))) for n in range(8)]:
        cluster.wait_pod(pod)
    assert cluster.exec("under-0", "echo $KEYS") == "12\n"
    assert_serves_across_a_restart(cluster, served)
    tenant.delete_all()


@pytest.mark.parametrize("seed", os.environ.get("NODEPLUG_E2E_SEEDS", "1").split())
def test_objects_of_each_kind_cost_nobody_else(cluster, tenant, seed):
    rng = random.Random(seed)
    served = Served(cluster, *AGENT).wait_ready()
    prepared = []
    for name in (f"hostile-{number}" for number in range(6)):
        tenant.create(hostile.claim(rng, f"{name}-met", DRIVER, selecting=False))
        prepared.append(tenant.pod(f"{name}-met"))
        tenant.create(hostile.device_class(rng, name, DRIVER))
        tenant.create(hostile.resource_slice(rng, name, "elsewhere"))
        tenant.create(hostile.template(rng, name, DRIVER))
        tenant.create(hostile.claim(rng, name, rng.choice([DRIVER, name]), selecting=True))
        uid = tenant.create(hostile.waiting_pod(rng, name, claim=name, template=name))
        for number in range(3):
            tenant.create(hostile.event(rng, f"{name}-{number}", name, uid))
        path = cluster.path("ResourceClaim", tenant.claim(f"{name}-foreign")) + "/status"
        tenant.send("PATCH", path, {"status": hostile.claim_status(rng)}, "merge-patch+json")
    for pod in prepared:
        tenant.wait_verdict(pod)
    assert_serves_across_a_restart(cluster, served)
    assert_tools_see_everyone(cluster)
