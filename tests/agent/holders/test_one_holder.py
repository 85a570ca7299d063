"""Whatever happens to the configuration, the records and the cables, a stick has one holder."""

import random
import shutil

import pytest

from nodeplug.errors import NodeplugError
from nodeplug.kubelet import PodError
from tests.agent.holders.support import paths, sticks
from tools.usb import Usb

PORTS = {"A": "1-1", "B": "1-2", "C": "1-3"}


@pytest.fixture
def usb(tree):
    usb = Usb(tree.root)
    for serial, port in PORTS.items():
        usb.plug(serial, port)
    return usb


async def test_a_glob_and_a_match_offer_one_stick_until_either_is_taken(rig, usb):
    await rig.start(matched := sticks("matched"), paths("globbed", "/dev/ttyUSB*"))
    assert [d.healthy for d in rig.devices("globbed")] == [True] * 3
    node = rig.node_in(await rig.hold(matched))

    def kept_back():
        return [d.nodes[0].host_path for d in rig.devices("globbed") if not d.healthy] == [node]

    await rig.until(kept_back, "the glob's device")


async def test_within_a_resource_a_node_is_offered_once(rig, usb):
    (link := rig.tree.path("/dev/serial/by-id/usb-A")).parent.mkdir(parents=True)
    link.symlink_to("../../ttyUSB0")
    groups = [{"paths": [{"path": path}]} for path in ("/dev/ttyUSB*", "/dev/serial/by-id/*")]
    await rig.start({"name": "serial", "groups": groups})
    assert sorted(d.nodes[0].host_path for d in rig.devices("serial")) == [
        f"/dev/ttyUSB{number}" for number in range(3)
    ]


def any_resources(rng):
    api = rng.choice(["device-plugin", "dra"])

    def one(name):
        if rng.random() < 0.4:
            return paths(name, "/dev/ttyUSB*", api=api)
        return sticks(name, api, rng.choice(["port", "serial"]))

    return [one(name) for name in rng.sample("xyz", 1 if api == "dra" else rng.choice([1, 2]))]


@pytest.mark.parametrize("seed", range(6))
async def test_no_stick_ever_has_two_holders_and_each_is_offered_in_the_end(rig, usb, seed):
    rng, kubelet, pods = random.Random(seed), rig.kubelet, {}
    domain, resources = "devic.es", any_resources(random.Random(seed))
    await rig.start(*resources)

    def serial_in(pod):
        return next((s for s in PORTS if usb.node_of(s) == rig.node_in(pod)), None)

    async def hold():
        resource = rng.choice(resources)
        await rig.served.wait_ready()
        try:
            is_dra = resource["api"] == "dra"
            claims = [await kubelet.create_claim(domain, timeout=0.5)] if is_dra else []
        except NodeplugError:
            return  # the scheduler finds none
        wanted = {} if claims else {f"{domain}/{resource['name']}": 1}
        pod = await kubelet.create_pod(wanted, claims=claims, schedule=False)
        await rig.after_polls(lambda: pod.phase == "Running" or pod.reason, "the pod's fate")
        if pod.phase == "Running":
            assert serial_in(pod) not in pods.values(), f"{pod.name} got a held stick"
            pods[pod] = serial_in(pod)
        else:
            await rig.release(pod)

    async def each_has_its_own():
        for pod, serial in pods.items():

            async def gets_it(pod=pod, serial=serial):
                try:
                    return serial_in(await kubelet.restart_container(pod)) == serial
                except PodError:
                    return False

            await rig.after_polls(gets_it, f"{pod.name} to get {serial} again")

    for _ in range(25):
        step = rng.choice(["hold"] * 5 + ["end", "edit", "restart", "domain", "lose", "replug"])
        has_claims = any(pod.claims for pod in pods)
        if step == "hold":
            await hold()
        elif step == "end" and pods:
            del pods[pod := rng.choice(list(pods))]
            await rig.release(pod)
        elif step in ("edit", "restart"):
            await rig.start(*(resources := any_resources(rng)), domain=domain)
        elif step == "domain" and not has_claims:  # which only their own driver can unprepare
            await rig.start(*resources, domain=(domain := rng.choice(["devic.es", "other.test"])))
        elif step == "lose" and has_claims:
            await rig.served.stop()
            shutil.rmtree(kubelet.root / "plugins" / domain / "claims")
            await rig.start(*resources, domain=domain)
            # A stick that moves before then cannot be followed, and its containers get none.
            await rig.after_polls(lambda: not rig.served.driver.plugin.dry_run, "new records")
        elif step == "replug":
            for serial in (moved := rng.sample(list(PORTS), 2)):
                usb.unplug(serial)
            for serial in rng.sample(moved, 2):
                usb.plug(serial, PORTS[serial])
            await rig.start(*resources, domain=domain)
            if all(pod.claims or pod.demand.keys() <= is_served(kubelet) for pod in pods):
                await each_has_its_own()
    for pod in pods:
        await rig.release(pod)

    def all_are_offered():
        return all([d.healthy for d in rig.devices(r["name"])] == [True] * 3 for r in resources)

    await rig.after_polls(all_are_offered, "every stick to be offered")


def is_served(kubelet):
    return {name for name, resource in kubelet.resources.items() if resource.connected}
