"""A restarted container gets its own device again, and never another's."""

import json
import os
import random
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
import yaml

from nodeplug import Device, DeviceNode, Driver
from nodeplug.kubelet import PodError
from nodeplug.plugin.dra.claims.operations import Claims
from nodeplug.plugin.replug import (
    HostPaths,
    Link,
    Links,
    Origin,
    device_mark,
    fingerprint,
    path_on_host,
    renumbered,
)
from tests.agent.holders.support import Rig, paths, sticks
from tools.usb import Usb

both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])
STANDARD = "/var/lib/kubelet/device-plugins"
PORTS = {"A": "1-1", "B": "1-2"}


@pytest.fixture
def usb(tree):
    usb = Usb(tree.root)
    for serial, port in PORTS.items():
        usb.plug(serial, port)
    return usb


async def hold_both(rig, usb, resource, **settings):
    await rig.start(resource, **settings)
    pods = {rig.node_in(pod := await rig.hold(resource)): pod for _ in PORTS}
    return {serial: pods[usb.node_of(serial)] for serial in PORTS}


async def after_a_restart(rig, pod):
    try:
        return rig.node_in(await rig.kubelet.restart_container(pod))
    except PodError:
        assert pod.phase != "Failed", pod.message
        return None


async def until_it_gets(rig, pod, node):
    async def gets():
        return await after_a_restart(rig, pod) == node

    await rig.until(gets, f"{pod.name} to get {node}")


def swap(usb):
    for serial in PORTS:
        usb.unplug(serial)
    for serial in reversed(PORTS):
        usb.plug(serial, PORTS[serial])


@both_apis
@pytest.mark.parametrize("mount_path", ["/dev/stick", ""])
@pytest.mark.parametrize("identity", ["port", "serial"])
async def test_each_pod_keeps_its_stick_through_random_replugs(rig, usb, api, identity, mount_path):
    pods = await hold_both(rig, usb, sticks("serial", api, identity, mount_path))
    places = {s: pod.containers["main"].nodes[0].container_path for s, pod in pods.items()}
    choices = random.Random(1)
    for serial in choices.choices("ABC", k=15):
        if usb.node_of(serial):
            usb.unplug(serial)
        else:
            usb.plug(serial, PORTS.get(serial, "1-3") if identity == "port" else f"2-{ord(serial)}")
        for own, pod in pods.items():
            await until_it_gets(rig, pod, usb.node_of(own))
    assert places == {s: pod.containers["main"].nodes[0].container_path for s, pod in pods.items()}


@both_apis
@pytest.mark.parametrize("then", ["the same", "renamed", "the other API", "removed"])
async def test_sticks_that_swapped_while_the_agent_was_down(rig, usb, api, then):
    pods = await hold_both(rig, usb, resource := sticks(api=api))
    await rig.served.stop()
    swap(usb)
    await rig.start(
        {
            "the same": resource,
            "renamed": sticks("new", api),
            "the other API": sticks(api="dra" if api != "dra" else "device-plugin"),
            "removed": paths("x", "/dev/a", api=api),
        }[then]
    )
    await until_it_gets(rig, pods["A"], "/dev/ttyUSB1")
    await until_it_gets(rig, pods["B"], "/dev/ttyUSB0")


async def test_another_release_follows_the_links_only_while_their_agent_is_down(rig, usb, scratch):
    pods = await hold_both(rig, usb, sticks())
    for serial in PORTS:  # with no healthy device, the resource looks abandoned to the kubelet
        usb.unplug(serial)
    await until_stale(rig, 2)
    other = Rig(rig.kubelet, rig.tree, scratch / "other.json")
    await other.start(paths("x", "/dev/a"), domain="example.com")
    assert await other.metric("nodeplug_stale_devices") == {("example.com/x",): 0}

    await rig.served.stop()
    usb.plug("B", PORTS["B"])

    async def is_followed():
        return await after_a_restart(rig, pods["B"]) == "/dev/ttyUSB0"

    await rig.after_polls(is_followed, "the other agent to notice that the first has gone")


@both_apis
async def test_a_port_takes_a_replacement_but_not_another_pods_stick(rig, usb, api):
    pods = await hold_both(rig, usb, sticks(api=api))
    for serial in PORTS:
        usb.unplug(serial)
    usb.plug("B", PORTS["A"])
    usb.plug("new", PORTS["B"])
    await until_it_gets(rig, pods["B"], "/dev/ttyUSB1")
    await until_it_gets(rig, pods["A"], None)


@both_apis
async def test_a_long_serial_number_tells_sticks_apart_too(rig, usb, api):
    for serial, port in PORTS.items():
        usb.unplug(serial)
        usb.plug(serial * 120, port)
    await rig.start(resource := sticks(api=api))
    pods = {rig.node_in(pod := await rig.hold(resource)): pod for _ in PORTS}
    await rig.served.stop()
    for serial in PORTS:
        usb.unplug(serial * 120)
    usb.plug("new", PORTS["B"])
    usb.plug("B" * 120, PORTS["A"])
    await rig.start(resource)
    await until_it_gets(rig, pods["/dev/ttyUSB1"], "/dev/ttyUSB0")
    assert await after_a_restart(rig, pods["/dev/ttyUSB0"]) is None


@pytest.mark.parametrize("after", [{"a": 0, "new": 1}, {"a": 0}], ids=["renamed", "removed"])
async def test_a_holder_keeps_its_own_port_of_an_adapter_with_two(rig, usb, after):
    def port(name, index):
        resource = sticks(name)
        resource["groups"][0]["expose"][0]["index"] = index
        return resource

    usb.unplug("B")
    rig.tree.path("/sys/devices/usb1/1-1/1-1:1.1/ttyUSB1/tty/ttyUSB1").mkdir(parents=True)
    rig.tree.path("/sys/devices/usb1/1-1/1-1:1.1/ttyUSB1/tty/ttyUSB1/uevent").write_text(
        "DEVNAME=ttyUSB1\n"
    )
    rig.tree.path("/dev/ttyUSB1").touch()
    await rig.start(port("a", 0), second := port("b", 1))
    pod = await rig.hold(second)
    await rig.start(*(port(name, index) for name, index in after.items()))
    assert rig.node_in(pod) == "/dev/ttyUSB1"
    assert not any(device.healthy for device in rig.devices("new"))


@both_apis
async def test_a_holder_is_followed_though_nothing_selects_its_hardware(rig, usb, api):
    pods = await hold_both(rig, usb, sticks(api=api))
    await rig.start(paths("x", "/dev/a", api=api))
    swap(usb)
    await until_it_gets(rig, pods["A"], "/dev/ttyUSB1")


async def test_claims_whose_nodes_stay_need_no_further_job(rig, usb, monkeypatch):
    await rig.start(resource := paths("x", "/dev/[ab]", api="dra"))
    restores = []

    async def restore(self, uid, deadline):
        restores.append(uid)

    monkeypatch.setattr(Claims, "restore", restore)
    for _ in range(2):
        pod = await rig.hold(resource)
        await rig.metric_is("nodeplug_held_devices", {("devic.es/x",): 1})
        await rig.release(pod)
        await rig.metric_is("nodeplug_held_devices", {("devic.es/x",): 0})
    assert restores == []


@both_apis
async def test_a_numbered_path_follows_its_hardware_and_keeps_its_id(rig, usb, api):
    await rig.start(resource := paths("serial", "/dev/ttyUSB*", api=api))
    pod = await rig.hold(resource)
    own, other = sorted(PORTS, key=lambda serial: usb.node_of(serial) != rig.node_in(pod))
    swap(usb)
    await until_it_gets(rig, pod, usb.node_of(own))

    def kept_back():
        return [d.nodes[0].host_path for d in rig.devices("serial") if not d.healthy]

    await rig.until(lambda: kept_back() == [usb.node_of(own)], "the node that it has now")
    usb.unplug(other)
    await rig.kubelet.restart()
    await rig.served.wait_ready()
    await until_it_gets(rig, pod, usb.node_of(own))


async def test_without_pod_resources_a_renumbered_stick_is_released_by_its_next_pod(rig, usb):
    """With only the mounts of generic-device-plugin, nothing else tells of its holder's end."""
    usb.unplug("B")
    resource = paths("serial", "/dev/ttyUSB*")
    await rig.start(resource, kubelet_root=rig.tree.root / "nowhere")
    await rig.release(await rig.hold(resource))
    usb.unplug("A")
    for serial in "BA":
        usb.plug(serial, PORTS[serial])
    usb.unplug("B")
    await rig.until(lambda: [d.healthy for d in rig.devices("serial")] == [False], "its new name")
    await rig.kubelet.advance(20)  # past the time in which a new kubelet admits its pods
    with pytest.raises(PodError, match="unknown device"):
        await rig.kubelet.run_pod({"devic.es/serial": 1}, timeout=10)
    await rig.until(lambda: rig.devices("serial")[0].healthy, "its release")


async def test_a_driver_that_sees_no_usb_leaves_anothers_links_alone(rig, usb, scratch):
    class Blind(Driver):
        name = "blind.example.com"

        def discover(self):
            return [Device("a", resource="card")]

    await rig.start(resource := sticks())
    pod = await rig.hold(resource)
    node = rig.node_in(pod)
    await rig.served.stop()
    (scratch / "empty").mkdir()
    await rig.kubelet.serve(Blind(), host_root=scratch / "empty")
    assert rig.node_in(pod) == node


class Meters(Driver):
    """The manual's first driver."""

    name = "meters.example.com"

    def discover(self):
        for port in self.host_root.glob("dev/serial/by-id/*"):
            node = DeviceNode(f"/dev/serial/by-id/{port.name}", "/dev/meter")
            yield Device(port.name, resource="meter", nodes=[node])


@both_apis
async def test_an_authors_driver_survives_a_replug(rig, usb, api):
    def link():
        for serial in PORTS:
            (path := rig.tree.path(f"/dev/serial/by-id/{serial.lower()}")).unlink(missing_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(f"../..{usb.node_of(serial).removeprefix('/dev')}")

    link()
    await rig.kubelet.serve(Meters(), api=api)
    claims = [await rig.kubelet.create_claim(Meters.name)] if api == "dra" else []
    pod = await rig.kubelet.run_pod({} if claims else {f"{Meters.name}/meter": 1}, claims=claims)
    assert rig.node_in(pod) == usb.node_of("A")
    swap(usb)
    link()
    await until_it_gets(rig, pod, usb.node_of("A"))


@both_apis
@pytest.mark.parametrize("names", [("a", "b"), ("a", "b2"), ("a2", "b2"), ("a",)])
async def test_each_holder_of_a_two_port_adapter_gets_its_own_port(rig, tree, api, names):
    def plug(*numbers):
        shutil.rmtree(adapter := tree.path("/sys/devices/usb1/1-1"), ignore_errors=True)
        for old in tree.path("/dev").glob("ttyUSB*"):
            old.unlink()
        for interface, number in enumerate(numbers):
            (tty := adapter / f"1-1:1.{interface}/ttyUSB{number}/tty/ttyUSB{number}").mkdir(
                parents=True
            )
            (tty / "uevent").write_text(f"DEVNAME=ttyUSB{number}\n")
        for name, value in (("idVendor", "0403"), ("idProduct", "6010"), ("serial", "FT")):
            (adapter / name).write_text(value)
        for number in numbers:
            tree.path(f"/dev/ttyUSB{number}").touch()

    def port(name, index):
        if api == "dra":  # where a piece of hardware belongs to one resource
            return paths(name, f"/dev/ttyUSB{index}", api=api)
        resource = sticks(name)
        resource["groups"][0]["expose"][0]["index"] = index
        return resource

    Usb(tree.root).plug("FT", "1-1")
    plug(0, 1)
    await rig.start(port("a", 0), port("b", 1))
    pods = [await rig.hold(port(name, 0)) for name in "ab"]
    pods.sort(key=rig.node_in)
    await rig.start(*(port(name, index) for index, name in enumerate(names)))
    plug(1, 2)
    await until_it_gets(rig, pods[0], "/dev/ttyUSB1")
    await until_it_gets(rig, pods[1], "/dev/ttyUSB2")


async def test_a_claim_follows_a_link_in_by_id(rig, usb):
    link = rig.tree.path("/dev/serial/by-id/usb-A")
    link.parent.mkdir(parents=True)
    link.symlink_to("../../ttyUSB0")
    await rig.start(resource := paths("x", "/dev/serial/by-id/*", api="dra"))
    pod = await rig.hold(resource)
    link.unlink()
    usb.unplug("A")
    await until_it_gets(rig, pod, None)
    usb.plug("other", "1-3")
    usb.plug("A", "1-4")
    link.symlink_to("../../ttyUSB2")
    await until_it_gets(rig, pod, "/dev/ttyUSB2")


async def test_links_have_the_hosts_path_and_go_when_unused(rig, usb):
    await rig.start(resource := sticks(), host_plugin_directory="/on/host")
    kept, ended = [await rig.hold(resource) for _ in PORTS]
    links = {}
    for pod in (kept, ended):
        on_host = Path(pod.containers["main"].nodes[0].host_path)
        links[pod.name] = rig.kubelet.plugin_directory / on_host.relative_to("/on/host")
    await rig.release(ended)
    await rig.start(resource, paths("x", "/dev/a"), host_plugin_directory="/on/host")
    for link in links.values():  # a young one may be of an Allocate that is under way
        os.utime(link.parents[1], (0, 0))
    await rig.hold(paths("x"))  # at which the kubelet strikes the ended pod
    await rig.until(lambda: not links[ended.name].is_symlink(), "the link's end")
    assert links[kept.name].is_symlink()


async def test_a_node_is_never_handed_out_without_its_link(rig, usb):
    await rig.start(resource := sticks())
    (links := rig.kubelet.plugin_directory / "nodeplug/links").touch()
    with pytest.raises(PodError, match="cannot record the device's links"):
        await rig.hold(resource)
    await rig.until(lambda: not rig.kubelet.resources["devic.es/serial"].healthy, "no further pod")
    links.unlink()
    await rig.after_polls(lambda: rig.kubelet.resources["devic.es/serial"].healthy, "the cure")
    await rig.hold(resource)


async def until_stale(rig, count):
    await rig.metric_is("nodeplug_stale_devices", {("devic.es/serial",): count})


@both_apis
async def test_a_stale_node_is_reported_until_its_container_restarts(rig, usb, api, caplog):
    pods = await hold_both(rig, usb, resource := sticks(api=api))
    await until_stale(rig, 0)
    swap(usb)
    await until_stale(rig, 2)
    await rig.until(lambda: "container, which then gets /dev/ttyUSB1" in caplog.text, "the advice")
    await until_it_gets(rig, pods["A"], "/dev/ttyUSB1")
    await until_stale(rig, 1)
    await rig.start(resource)
    await until_stale(rig, 1)
    for serial in PORTS:
        usb.unplug(serial)
    await until_stale(rig, 2)
    for serial, port in PORTS.items():  # as at first, which suits B's container and not A's
        usb.plug(serial, port)
    await until_stale(rig, 1)
    await until_it_gets(rig, pods["A"], "/dev/ttyUSB0")
    await until_stale(rig, 0)


@pytest.mark.parametrize(
    ("directory", "mounts", "on_host"),
    [
        ("/tmp/k/device-plugins", [("/", "/")], "/tmp/k/device-plugins"),
        ("/tmp/k/device-plugins", [("/", "/"), ("/", "/tmp")], "/tmp/k/device-plugins"),
        (STANDARD, [("/", "/"), ("/data/kubelet/device-plugins", STANDARD)], STANDARD),
        ("/plugins", [("/", "/"), (STANDARD, "/plugins")], STANDARD),
        ("/plugins", [("/", "/"), ("/lib/kubelet/device-plugins", "/plugins")], STANDARD),
        (f"/host{STANDARD}", [("/", "/"), ("/", "/host")], STANDARD),
        ("/plugins", [("/", "/"), ("/srv/k/device-plugins", "/plugins")], "/srv/k/device-plugins"),
    ],
)
def test_the_hosts_path_is_read_from_the_mounts(directory, mounts, on_host):
    assert path_on_host(Path(directory), mounts) == Path(on_host)


@pytest.mark.parametrize("then", ["the same", "renamed"])
async def test_links_without_a_note_are_followed(rig, usb, then):
    """As the release before notes left them."""
    pods = await hold_both(rig, usb, sticks())
    await rig.served.stop()
    notes = list(rig.kubelet.plugin_directory.glob("nodeplug/*/*.json"))
    assert len(notes) == 2
    for note in notes:
        note.unlink()
    swap(usb)
    await rig.start(sticks("new") if then == "renamed" else sticks())
    await until_it_gets(rig, pods["A"], "/dev/ttyUSB1")
    await until_it_gets(rig, pods["B"], "/dev/ttyUSB0")


def test_a_links_path_never_changes(scratch):
    links = Links(scratch, Path("/plugins"))
    facts = {"vendor": "0403", "product": "6001", "serial": "A"}
    mark = device_mark("devic.es/serial", "1-1")
    (path,) = links.make(mark, fingerprint(facts), {"/dev/ttyUSB0": "/dev/ttyUSB0"}).values()
    name = "336ba6337c347462-dc6973d8ca38ef9b-c0ee77d83e2c65a4"
    assert path == f"/plugins/nodeplug/links/{name}/dev/ttyUSB0"
    assert Link.at(path).device == mark


@pytest.mark.parametrize(("minor", "passes"), [(0, True), (1, False), (2, False)])
def test_the_manuals_probe_passes_only_on_the_containers_own_stick(tree, usb, minor, passes):
    page = (Path(__file__).parents[3] / "docs/replug.md").read_text()
    pod = yaml.safe_load(re.search(r"(apiVersion: v1.*?)```", page, re.DOTALL)[1])
    *shell, script = pod["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]
    tree.path("/sys/dev/char").mkdir(parents=True, exist_ok=True)
    for number, port in enumerate(PORTS.values()):
        (tty,) = tree.path(f"/sys/devices/usb1/{port}").glob("*/*/tty/*")
        tree.path(f"/sys/dev/char/188:{number}").symlink_to(tty)
    script = f"stat() {{ echo 0xbc 0x{minor}; }}\n" + script.replace("/sys", f"{tree.root}/sys")
    done = subprocess.run([*shell, script], env={**os.environ, "ZIGBEE_SERIAL": "A"})
    assert (done.returncode == 0) == passes


@pytest.mark.parametrize(
    ("given", "present", "due"),
    [
        ("ttyUSB0 ttyUSB1", "ttyUSB1 ttyUSB2", "ttyUSB1 ttyUSB2"),
        ("sda sda1", "sdaa sdaa1", "sdaa sdaa1"),
        ("dri/renderD128 kfd", "dri/card1 dri/renderD129", "dri/renderD129 kfd"),
        ("bus/usb/001/002", "ttyACM0 bus/usb/001/017", "bus/usb/001/017"),
        ("video0 video1", "video2", None),
        ("ttyUSB0", "ttyACM0", None),
    ],
)
def test_renumbering(given, present, due):
    def nodes(names):
        return [f"/dev/{name}" for name in names.split()]

    expected = due and dict(zip(nodes(given), nodes(due), strict=True))
    assert renumbered(nodes(given), nodes(present)) == expected


class KernelUsb(Usb):
    """With real nodes, and their entries in /sys/dev."""

    def make_node(self, path, serial):
        minor = int(path.name.removeprefix("ttyUSB"))
        entry = self._path(f"/sys/dev/char/188:{minor}")
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.unlink(missing_ok=True)
        (tty,) = self._path("/sys/devices/usb1").glob(f"*/*/*/tty/{path.name}")
        entry.symlink_to(os.path.relpath(tty, entry.parent))
        try:
            os.mknod(path, stat.S_IFCHR, os.makedev(188, minor))
        except PermissionError:
            pytest.skip("making a device node needs root")


def edits_of_the_only_claim(rig):
    (spec,) = rig.kubelet.cdi_directory.glob("*.json")
    (device,) = json.loads(spec.read_text())["devices"]
    return device["containerEdits"]


def path_for_the_runtime(rig, api):
    """What the only pod's link or spec names."""
    if api == "dra":
        (node,) = edits_of_the_only_claim(rig)["deviceNodes"]
        return node["hostPath"]
    return os.readlink(*rig.kubelet.plugin_directory.glob("nodeplug/links/*/dev/*"))


@both_apis
async def test_a_swap_that_the_agent_has_not_seen_yet_leads_nowhere(rig, tree, api):
    usb = KernelUsb(tree.root)
    usb.plug("A", PORTS["A"])
    await rig.start(resource := sticks(api=api))
    await rig.hold(resource)
    assert "/sys/" in path_for_the_runtime(rig, api), "already for its first container"
    path = f"{tree.root}{path_for_the_runtime(rig, api)}"
    assert os.path.samefile(path, tree.path("/dev/ttyUSB0"))

    usb.unplug("A")
    usb.plug("B", PORTS["B"])
    assert usb.node_of("B") == "/dev/ttyUSB0"
    assert not os.path.exists(path)
    # The same swap, between a scan and the making of its paths.
    late = HostPaths(tree.root, tree.root).guarded("/dev/ttyUSB0", Origin("", PORTS["A"]))
    assert late == "/dev/nodeplug-unplugged/dev/ttyUSB0"


async def test_a_claim_has_a_mount_that_fails_once_its_device_has_left(rig, tree):
    """containerd looks a spec's nodes up only once, but its mounts at each start."""
    usb = KernelUsb(tree.root)
    usb.plug("A", PORTS["A"])
    await rig.start(resource := sticks(api="dra"))
    await rig.hold(resource)
    (mount,) = edits_of_the_only_claim(rig)["mounts"]
    assert tree.path(mount["hostPath"]).is_dir() and "ro" in mount["options"]

    usb.unplug("A")
    usb.plug("B", PORTS["B"])
    assert not tree.path(mount["hostPath"]).exists()
