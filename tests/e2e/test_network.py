"""examples/network.py with containerd's NRI. Its links exist only in the cluster's namespace.

With NODEPLUG_E2E_FULL_SIZE=1 the driver and containerd are killed 50 times, not 4. `-s` shows how
many pods ran without their link meanwhile.
"""

import json
import os
import random
import re
import subprocess
import time
from signal import SIGKILL

import pytest
import yaml

from tests.e2e.dra_support import ROOT, hurry
from tests.e2e.needs import FULL_SIZE
from tools.cluster import Served
from tools.cluster.busybox import IDLE
from tools.cluster.cleanup import delete_all
from tools.cluster.cluster import NODEPLUG
from tools.cluster.sandbox import shell
from tools.cluster.workloads import devices_in
from tools.image import EXAMPLES_IMAGE

pytestmark = pytest.mark.timeout(900)

NAME = "net.example.com"
CLASS = f"link.{NAME}"
EXAMPLE = ROOT / "examples/network.py"
LANES = 3


def documented(marker):
    """The block of the tutorial that has this text."""
    blocks = (ROOT / "docs/network.md").read_text().split("```yaml\n")[1:]
    return next(text for block in blocks if marker in (text := block.partition("```")[0]))


def on_the_node():
    links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
    return {link["ifname"] for link in links}


@pytest.fixture
def cables(cluster):
    """Virtual links, which the kernel destroys with a namespace: net0 leads to peer0, and so on."""
    for lane in range(LANES):
        shell(f"ip link add net{lane} type veth peer name peer{lane}; ip link set peer{lane} up")
    yield
    for name in on_the_node():
        if name.startswith("peer"):
            shell(f"ip link delete {name}")


def serve(cluster, *arguments, links="net0,net1,net2"):
    cluster.device_class(CLASS, NAME)
    options = (f"--option=links={links}", "--option=subnet=10.9.0.0/16")
    return Served(cluster, EXAMPLE, *options, *arguments).wait_ready()


def claim_link(cluster, name, link, address):
    selector = {"cel": {"expression": f'device.attributes["{NAME}"].interface == "{link}"'}}
    cluster.claim(name, CLASS, config={"address": address}, driver=NAME, selectors=[selector])
    return name


def reported_addresses(cluster, claim):
    devices = cluster.get("ResourceClaim", claim)["status"].get("devices", [])
    return [address for device in devices for address in device["networkData"]["ips"]]


def two_pods_ping_each_other(cluster):
    """On the two ends of one cable."""
    for pod, link, address in (("left", "net0", "10.9.0.1/24"), ("right", "peer0", "10.9.0.2/24")):
        claims = [claim_link(cluster, pod, link, address)]
        cluster.start_pod(name=pod, claims=claims, hostNetwork=False, restartPolicy="Always")
    for pod, address in (("left", "10.9.0.1/24"), ("right", "10.9.0.2/24")):
        cluster.wait_pod(pod)
        assert cluster.wait_for(lambda p=pod: reported_addresses(cluster, p), "status") == [address]
    cluster.exec("left", "ping -c1 -w20 10.9.0.2")
    cluster.exec("right", "ping -c1 -w20 10.9.0.1")
    assert on_the_node().isdisjoint({"net0", "peer0"})


def test_pods_ping_each_other_and_keep_their_links_until_they_end(cluster, cables):
    served = serve(cluster, links="net0,peer0,net1")
    two_pods_ping_each_other(cluster)

    def restarted():
        [status] = cluster.get("Pod", "left")["status"]["containerStatuses"]
        return status["restartCount"] == 1 and status["ready"]

    cluster.exec("left", "(sleep 1; kill 1) >/dev/null 2>&1 &")
    cluster.wait_for(restarted, "the container to restart")
    cluster.exec("left", "ping -c1 -w20 10.9.0.2")
    assert served.process.log().count("attached claim") == 2
    assert len(devices_in(cluster.slices(NAME))) == 3

    cluster.start_pod(name="host", claims=[claim_link(cluster, "host", "net1", "10.9.1.1/24")])
    cluster.wait_for(
        lambda: any("remove hostNetwork from the pod" in e for e in cluster.events("host")),
        "the refusal of a pod on the host's network",
    )
    for pod in ("left", "right", "host"):
        cluster.delete("Pod", pod)
    assert {"net0", "peer0", "net1"} <= on_the_node()
    assert os.listdir("/run/netns") == []


def test_the_chart_installs_it_and_a_link_outlasts_the_drivers_pod(cluster, cables, release):
    values = yaml.safe_load(documented("# values.yaml"))
    values["image"] = dict(zip(("repository", "tag"), EXAMPLES_IMAGE.split(":"), strict=True))
    values["driver"]["target"] = "/examples/network.py"
    values["driver"]["options"]["links"] = "net0,peer0"
    release.apply(values)
    release.wait_ready()
    two_pods_ping_each_other(cluster)

    release.apply(values | {"nodeSelector": {"nowhere": "true"}})
    cluster.wait_for(lambda: not release.pods(), "the driver's pod to end")
    cluster.delete("Pod", "left", wait=False)
    cluster.wait_for(lambda: len(sandbox_namespaces()) == 1, "the sandbox to end")
    release.apply(values)
    cluster.wait_for(lambda: "net0" in on_the_node(), "the link", explain=release.describe)

    cluster.delete("Pod", "right")
    assert "peer0" in on_the_node()
    delete_all(cluster, "Pod")


def sandbox_namespaces():
    return [name for name in os.listdir("/run/netns") if "." not in name]


def test_one_claim_gets_an_accelerator_and_a_link_on_one_pcie_root(cluster, cables):
    """Only the second card and the last link are neighbours."""
    sysfs = cluster.scratch / "host/sys"
    cards = ["0000:10:00.0", "0000:20:00.0"]
    links = {"net0": "0000:30:00.0", "net1": "0000:40:00.0", "net2": "0000:20:00.1"}

    def link_to(path, address):
        function = sysfs / f"devices/pci{address[:7]}" / address
        function.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(function, path.parent))

    for address in (*cards, *links.values()):
        link_to(sysfs / "bus/pci/devices" / address, address)
    for name, address in links.items():
        link_to(sysfs / "class/net" / name / "device", address)
    host_root = f"--host-root={sysfs.parent}"
    options = (f"--option=addresses={json.dumps(cards)}", "--option=wipe_seconds=0")
    accelerator = Served(cluster, ROOT / "examples/accelerator.py", host_root, *options)
    serve(cluster, host_root)
    accelerator.wait_ready()
    cluster.device_class("half.accel.example.com", "accel.example.com")

    claim = cluster.apply(documented("matchAttribute"))["metadata"]["name"]
    script = "ls /dev/accel; ls /sys/class/net | grep net"
    seen = cluster.run_pod(script, claims=[claim], hostNetwork=False).split()
    assert seen in (["card-1-half-0", "net2"], ["card-1-half-1", "net2"])


def test_it_passes_the_checks():
    script = 'ip link set lo up; for n in 0 1; do ip link add a$n type veth peer b$n; done; "$@"'
    driver = [NODEPLUG, "serve", EXAMPLE, "--api=dra", "--listen=", "--option=links=a0,b0,a1,b1"]
    check = [NODEPLUG, "check", "--json", "--timeout=12", f"--expect={NAME}", "--", *driver]
    done = subprocess.run(
        ["unshare", "--net", "sh", "-ec", script, "sh", *check], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads(done.stdout)["checks"]
    # It gives containers nothing through CDI, and no flag names hardware to change or a manifest.
    nothing_to_examine = re.compile("CDI|no device nodes|give containers the same|--[a-z]+")
    for each in checks:
        excused = each["status"] == "skip" and nothing_to_examine.search(each["detail"])
        assert each["status"] == "pass" or excused, each
    passed = {each["id"] for each in checks if each["status"] == "pass"}
    assert {"dra.prepare", "dra.shared-claim", "dra.after-crash", "restart.overlap"} <= passed


class Tenant:
    """A pod that notes how long it had no address on its link, and then answers pings there."""

    def __init__(self, cluster, number):
        self.cluster, self.name, lane = cluster, f"tenant-{number}", number % LANES
        self.link, self.address = f"net{lane}", f"10.9.{lane}.{number + 2}"
        self.notes = cluster.scratch / self.name
        script = f"""
            now() {{ cut -d' ' -f1 /proc/uptime; }}
            began=$(now); ended=$began
            until ip address show up | grep -q {self.address}/; do sleep 0.02; ended=$(now); done
            echo $began $ended >> /notes/{self.name}
            {IDLE}
        """
        claims = [claim_link(cluster, self.name, self.link, f"{self.address}/24")]
        volumes = [{"name": "notes", "hostPath": {"path": str(cluster.scratch)}}]
        pod = cluster.pod_manifest(
            script, self.name, None, claims, hostNetwork=False, restartPolicy="Always"
        )
        pod["spec"]["volumes"] = volumes
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "notes", "mountPath": "/notes"}]
        cluster.apply(pod)

    def seconds_without_its_link(self):
        def noted():
            return self.notes.exists() and self.notes.read_text().splitlines()

        starts = hurry(self.cluster, self.name, noted, f"{self.name} to have its link")
        return sum(float(ended) - float(began) for began, ended in map(str.split, starts))

    def assert_answers(self):
        shell(f"busybox ping -c1 -w30 {self.address}")

    def wait_gone(self):
        cluster = self.cluster
        cluster.wait_for(lambda: self.link in on_the_node(), f"{self.link} to return", 120)
        cluster.wait_for(lambda: not cluster.get("Pod", self.name), f"{self.name} to end", 120)


def test_no_link_is_lost_when_the_driver_or_containerd_is_killed(cluster, cables):
    """At each kill one pod is starting, one is ending, and one just runs."""
    chance = random.Random(1)
    for lane in range(LANES):
        shell(f"ip address add 10.9.{lane}.1/24 dev peer{lane}")
    served = serve(cluster)
    state = cluster.kubelet_root / "plugins" / NAME
    tenants = [Tenant(cluster, 0), Tenant(cluster, 1)]
    assert [tenant.seconds_without_its_link() for tenant in tenants] == [0, 0]

    def wait_for_a_new_file(directory, known):
        deadline = time.monotonic() + 60  # `wait_for` would look too seldom to hit the moment
        while not set(directory.glob("*.json")) - known:
            assert time.monotonic() < deadline, f"nothing new in {directory}"
            time.sleep(0.002)

    kills = []
    for number in range(50 if FULL_SIZE else 4):
        victim = ("driver", "containerd")[number % 2]
        process = served.process if victim == "driver" else cluster.containerd
        moment = chance.choice(["claims", "attachments"])  # it is being prepared, or attached
        delay, absence = chance.choice([0, 0.01, 0.05, 0.2]), chance.choice([0, 0, 1])
        known = set((state / moment).glob("*.json"))
        leaving, staying = tenants
        served.process.forget_log()
        cluster.delete("Pod", leaving.name, wait=False)
        coming = Tenant(cluster, number + 2)
        wait_for_a_new_file(state / moment, known)
        time.sleep(delay)
        process.stop(SIGKILL)
        time.sleep(absence)
        process.start()
        served.wait_ready()

        kills.append((victim, coming.seconds_without_its_link()))
        print(number, victim, moment, delay, absence, f"{kills[-1][1]:.2f} s", flush=True)
        leaving.wait_gone()
        tenants = [staying, coming]
        for tenant in tenants:
            tenant.assert_answers()
        assert f"detached claim default/{staying.name} " not in served.process.log()

    for tenant in tenants:
        cluster.delete("Pod", tenant.name, wait=False)
    for tenant in tenants:
        tenant.wait_gone()
    assert not list((state / "attachments").glob("*.json"))
    assert [name for name in os.listdir("/run/netns") if "." in name] == []
    for victim in ("driver", "containerd"):
        late = sorted(round(seconds, 2) for who, seconds in kills if who == victim and seconds)
        print(f"{len(kills) // 2} kills of {victim}: {len(late)} pods lacked a link, for {late} s")
