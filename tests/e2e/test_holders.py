"""A pod gets its own device and nobody else does, on a real kubelet."""

import json
import os
import re
import shutil
import time
from urllib.request import urlopen

import pytest

from tests.agent.holders.support import paths, sticks
from tests.e2e.dra_support import hurry
from tests.e2e.needs import require
from tools import go_peers
from tools.usb import NumberedUsb

PLUGIN, DRA = "device-plugin", "dra"
RELEASE_SECONDS = 20
MINORS = {"A": 5, "B": 7}  # the sticks are copies of /dev/zero and /dev/full


class Agent:
    def __init__(self, cluster, *arguments):
        self._cluster, self._arguments = cluster, arguments
        self._config = cluster.scratch / "config.json"
        self.process = None

    def configure(self, *resources):
        draft = self._config.with_name("draft")
        draft.write_text(json.dumps({"devices": resources}))
        draft.replace(self._config)

    def start(self, *resources, arguments=()):
        if self.process:
            self.process.stop()
        self.configure(*resources)
        flags = ("--config", self._config, "--listen", "127.0.0.1:8080")
        self.process = self._cluster.serve(*flags, *self._arguments, *arguments)

    def metrics(self):
        with urlopen("http://127.0.0.1:8080/metrics", timeout=30) as response:
            return response.read().decode()


def start_pod(cluster, resource, name, *, in_init=False, script=None, **spec):
    if resource["api"] == DRA:
        cel = f'device.attributes["devic.es"].resource == "{resource["name"]}"'
        cluster.device_class(resource["name"], "devic.es", cel=cel)
        cluster.claim(name, resource["name"])
        wanted = {"claims": [name]}
    else:
        full = resource["name"] if "/" in resource["name"] else f"devic.es/{resource['name']}"
        wanted = {"resources": {full: 1}}
    manifest = cluster.pod_manifest(script, name, **wanted, **spec)
    if in_init:
        (main,) = manifest["spec"]["containers"]
        manifest["spec"]["initContainers"] = [{**main, "name": "init"}]
        del main["resources"]
    cluster.apply(manifest)
    return name


def wait_started(cluster, name):
    def runs():
        status = cluster.get("Pod", name)["status"]
        containers = status.get("initContainerStatuses") or status.get("containerStatuses", [])
        return any("running" in container["state"] for container in containers)

    cluster.wait_for(runs, f"a container of {name}", explain=lambda: cluster.describe_pod(name))


def is_scheduled(cluster, name):
    return "nodeName" in cluster.get("Pod", name)["spec"]


def see_them_take_turns(cluster, agent, holders, resources):
    """A second pod waits for each resource while its holder runs, and starts once that has gone."""

    def all_named():
        return agent.process.log().count("still holds") >= len(holders)

    cluster.wait_for(all_named, "each holder in the log", explain=agent.process.tail)
    for resource in resources:  # the scheduler may still see the old offer
        cluster.wait_allocatable(f"devic.es/{resource['name']}", 0)
    waiting = [start_pod(cluster, each, f"next-{each['name']}") for each in resources]
    # A pod that does get through shows that the scheduler and the agent have had their chance.
    cluster.run_pod("sleep 3")
    for name in waiting:
        cluster.wait_for(lambda name=name: "FailedScheduling" in str(cluster.events(name)), name)
    assert [name for name in waiting if is_scheduled(cluster, name)] == []
    for name in holders:
        wait_started(cluster, name)
        cluster.delete("Pod", name, wait=False)
    cluster.wait_for(lambda: not any(cluster.get("Pod", name) for name in holders), "their end")
    ended = time.monotonic()
    cluster.wait_for(
        lambda: all(is_scheduled(cluster, name) for name in waiting),
        "the release",
        RELEASE_SECONDS,
        explain=agent.process.tail,
    )
    for name in waiting:
        cluster.wait_pod(name)
    print(f"{len(waiting)} pods ran {time.monotonic() - ended:.1f} s after their holders' end")


@pytest.mark.cluster("1.34")
@pytest.mark.parametrize("in_init", [False, True], ids=["reload", "init containers and restarts"])
def test_each_change_keeps_a_held_device_from_a_second_pod(cluster, in_init):
    def node(name):
        return str(cluster.make_device(name))

    def optional(name):
        return {"path": str(cluster.scratch / f"{name}-later"), "optional": True}

    changes = [
        (paths("renamed", at := node("renamed")), paths("new-name", at)),
        (paths("to-dra", at := node("to-dra")), paths("to-dra", at, api=DRA)),
        (paths("from-dra", at := node("from-dra"), api=DRA), paths("from-dra", at)),
    ]
    for api in (PLUGIN, DRA):
        name, at = f"added-{api}", node(f"added-{api}")
        changes += [(paths(name, at, api=api), paths(name, at, node(f"{name}-too"), api=api))]
        name = f"optional-{api}"
        changes += [(paths(name, node(name), optional(name), api=api),) * 2]
    before, after = zip(*changes, strict=True)
    agent = Agent(cluster)
    agent.start(*before)
    holders = [start_pod(cluster, each, each["name"], in_init=in_init) for each in before]
    for name in holders:
        wait_started(cluster, name)
    for api in (PLUGIN, DRA):
        node(f"optional-{api}-later")
    if in_init:
        agent.start(*after)
        cluster.kubelet.restart()
        cluster.wait_schedulable()
    else:
        agent.configure(*after)
    see_them_take_turns(cluster, agent, holders, after)


@pytest.mark.cluster("1.34")
@pytest.mark.parametrize(("old", "new"), [(PLUGIN, DRA), (DRA, PLUGIN)])
def test_the_whole_agent_changes_its_api(cluster, old, new):
    node, agent = str(cluster.make_device("only")), Agent(cluster)
    agent.start(before := paths("only", node, api=old))
    holder = start_pod(cluster, before, "holder")
    wait_started(cluster, holder)
    # With the device plugin API the chart gives no access to the API server.
    arguments = ("--kubeconfig", "/dev/null") if new == PLUGIN else ()
    agent.start(after := paths("only", node, api=new), arguments=arguments)
    cluster.kubelet.restart()
    cluster.wait_schedulable()
    see_them_take_turns(cluster, agent, [holder], [after])


@pytest.mark.cluster("1.25", "1.34")
def test_a_holder_that_another_plugin_left(cluster):
    node, agent = str(cluster.make_device("only")), Agent(cluster)
    agent.start(before := paths("smarter-devices/only", node), arguments=("--domain", "old.test"))
    holder = start_pod(cluster, before, "holder")
    wait_started(cluster, holder)
    agent.process.stop()
    shutil.rmtree(cluster.plugin_directory / "nodeplug")  # all that tells it from another program
    agent.start(
        after := paths("only", node, api=DRA if cluster.serves("ResourceSlice") else PLUGIN)
    )
    see_them_take_turns(cluster, agent, [holder], [after])


SUCCESSOR = """
import nodeplug

class Successor(nodeplug.Driver):
    name = "go.example.com"

    def discover(self):
        for name in ("foo-0", "foo-1", "foo-2"):
            node = nodeplug.DeviceNode("/dev/null", f"/dev/{name}")
            yield nodeplug.Device(name, resource="foo", nodes=[node])

    def reset(self, device):
        print("hook: reset", device.id, flush=True)

    def unprepare(self, allocation):
        print("hook: unprepare", allocation.devices[0].id, flush=True)
"""


@pytest.mark.cluster("1.34")
@pytest.mark.timeout(900)  # the first build is slow
@pytest.mark.parametrize("sees", ["the kubelet's root", "a pod's mounts"])
def test_the_claims_of_a_driver_in_go_are_taken_over(cluster, go_driver, sees):
    def device_of(name):
        return cluster.exec(name, "ls /dev | grep foo-").strip()

    def hooks():
        return re.findall("^hook: (.*)$", driver.log(), re.MULTILINE)

    def start(name, **spec):
        cluster.claim(name, go_peers.DRIVER)
        return cluster.start_pod(script, name, claims=[name], restartPolicy="Always", **spec)

    script = "mkdir -p /tmp; trap exit TERM; until [ -e /tmp/end ]; do sleep 0.1; done; sleep 1"
    cluster.device_class(go_peers.DRIVER, go_peers.DRIVER)
    held = {name: cluster.wait_pod(start(name)) and device_of(name) for name in ("one", "two")}
    go_driver.stop()
    (source := cluster.scratch / "successor.py").write_text(SUCCESSOR)
    flags = ["--api", "dra", "--listen", ""]
    if sees == "a pod's mounts":  # so that only the pod-resources API tells of the claims
        (root := cluster.scratch / "root").mkdir()
        for name in ("plugins", "plugins_registry", "pod-resources", "device-plugins"):
            (root / name).symlink_to(cluster.kubelet_root / name)
        flags += ["--kubelet-root", root]
    driver = cluster.serve(source, *flags)
    cluster.wait_for(lambda: driver.log().count("has one now") == 2, "records", explain=driver.tail)
    driver.wait_log("registered with the kubelet")
    start("three")  # the kubelet may still try the socket of the one that has gone
    hurry(cluster, "three", lambda: "Started" in str(cluster.events("three")), "a further pod")
    cluster.wait_pod("three")
    assert {free := device_of("three"), *held.values()} == {"foo-0", "foo-1", "foo-2"}
    start("four")
    cluster.wait_for(lambda: "FailedScheduling" in str(cluster.events("four")), "a pod to wait")
    cluster.delete("Pod", "four")
    cluster.exec("one", "touch /tmp/end")

    def has_restarted():
        (status,) = cluster.get("Pod", "one")["status"]["containerStatuses"]
        return status["restartCount"] and "running" in status["state"]

    cluster.wait_for(has_restarted, "a restart", explain=lambda: cluster.describe_pod("one"))
    assert {name: device_of(name) for name in held} == held
    assert hooks() == [f"reset {free}"]
    for name in held:
        cluster.delete("Pod", name)
    assert hooks()[1:] == [f"unprepare {device}" for device in held.values()]
    assert list(cluster.cdi_directory.glob(f"{go_peers.DRIVER}-claim_*")) == []


@pytest.fixture
def go_driver(cluster):
    require("go")
    return cluster.spawn(go_peers.build("dra-driver"), "--devices=3")


@pytest.mark.cluster("1.34")
def test_sharing_on_purpose_outlasts_a_rename(cluster):
    fuse, both, agent = str(cluster.make_device("a")), str(cluster.make_device("b")), Agent(cluster)
    one = paths("one", both, count=2)
    before = [paths("fuse", fuse, count=2), one, paths("two", both, count=2)]
    after = [paths("new-fuse", fuse, count=2), one, paths("new-two", both, count=2)]
    agent.start(*before)
    for name in [start_pod(cluster, each, each["name"]) for each in before]:
        cluster.wait_pod(name)
    agent.configure(*after)
    for name in [start_pod(cluster, after[i], f"next-{n}") for n, i in enumerate((0, 1, 2))]:
        cluster.wait_pod(name)
    assert cluster.allocatable("devic.es/new-fuse") == 1  # the old name's holder still counts


@pytest.mark.cluster("1.34")
@pytest.mark.parametrize("api", [PLUGIN, DRA])
def test_restarted_containers_get_their_own_sticks_or_none(cluster, host_tree, api):
    def status(name):
        return cluster.get("Pod", name)["status"]["containerStatuses"][0]

    def minor(name):
        return int(cluster.exec(name, "stat -c %T /dev/stick"))

    def end_container(name):
        cluster.exec(name, "touch /tmp/end")

    def wait_restarted(name):
        cluster.wait_for(
            lambda: status(name)["restartCount"] and "running" in status(name)["state"],
            f"the restart of {name}",
            explain=lambda: cluster.describe_pod(name),
        )

    usb = NumberedUsb(host_tree.root, {serial: os.makedev(1, n) for serial, n in MINORS.items()})
    usb.plug("A", "1-1")
    usb.plug("B", "1-2")
    links = ("--host-plugin-directory", cluster.plugin_directory)
    agent = Agent(cluster, "--host-root", host_tree.root, *links)
    agent.start(resource := sticks(api=api))
    script = "mkdir -p /tmp; trap exit TERM; until [ -e /tmp/end ]; do sleep 0.1; done; sleep 1"
    names = [start_pod(cluster, resource, n, script=script, restartPolicy="Always") for n in "pq"]
    for name in names:
        cluster.wait_pod(name)
    pods = {minor(name): name for name in names}
    a, b = (pods[MINORS[serial]] for serial in "AB")
    usb.unplug("A")
    usb.unplug("B")
    usb.plug("B", "1-2")  # it has the node that was A's
    agent.process.wait_log("which then gets /dev/ttyUSB0")
    assert 'nodeplug_held_devices{resource="devic.es/serial"} 2' in agent.metrics()
    stale = 'nodeplug_stale_devices{resource="devic.es/serial"} 2'
    cluster.wait_for(lambda: stale in agent.metrics(), "two stale devices")
    end_container(a)
    end_container(b)
    wait_restarted(b)
    assert minor(b) == MINORS["B"]
    cluster.wait_for(lambda: "nodeplug-unplugged" in str(cluster.events(a)), "a refused start")
    assert "running" not in status(a)["state"]
    usb.plug("A", "1-1")

    def is_back():
        specs = "".join(path.read_text() for path in cluster.cdi_directory.glob("*.json"))
        since = agent.process.log().rpartition(", 1 unhealthy")[2]
        return ", 0 unhealthy" in since and "nodeplug-unplugged" not in specs

    cluster.wait_for(is_back, "the stick's return", explain=agent.process.tail)
    cluster.patch("Pod", a, {"metadata": {"annotations": {"try": "now"}}})
    wait_restarted(a)
    assert minor(a) == MINORS["A"]
