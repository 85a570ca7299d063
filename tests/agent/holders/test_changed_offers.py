"""Holders whose ID, resource or API is no longer on offer."""

import json
import logging
import shutil

import pytest

from nodeplug import Device, DeviceNode, Driver
from nodeplug._lib.host.files import write_atomically
from nodeplug.kubelet.errors import PodError
from nodeplug.plugin.server import scan_once
from nodeplug.plugin.settings import Settings
from tests.agent.holders.support import paths, sticks
from tests.agent.support import agent_for, touch

OPTIONAL = {"path": "/dev/later", "optional": True}
MOUNT = {"path": "/dev/a", "type": "Mount"}
STICK = {"bus": "usb", "serial": "A1000001"}
TTY = {"match": STICK, "expose": [{"subsystem": "tty"}]}
BARE = {"match": {"bus": "pci", "vendor": "8086", "class": "0601"}}


def group(name, entry, api="device-plugin", **fields):
    return {"name": name, "api": api, "groups": [entry], **fields}


CHANGES = {
    "a path is added": (paths("x", "/dev/a"), paths("x", "/dev/a", "/dev/b")),
    "a path is added, under DRA": (
        paths("x", "/dev/a", api="dra"),
        paths("x", "/dev/a", "/dev/b", api="dra"),
    ),
    "a rename": (paths("x", "/dev/a"), paths("y", "/dev/a")),
    "a mount is renamed": (paths("x", MOUNT), paths("y", MOUNT)),
    "to DRA": (paths("x", "/dev/a"), paths("x", "/dev/a", api="dra")),
    "from DRA": (paths("x", "/dev/a", api="dra"), paths("x", "/dev/a")),
    "a path becomes a match": (paths("x", "/dev/ttyUSB0"), group("x", TTY)),
    "a match becomes a path": (group("x", TTY), paths("x", "/dev/ttyUSB0")),
    "a node becomes its directory": (paths("x", "/dev/snd/timer"), paths("x", "/dev/snd")),
    "another identity": (group("x", TTY), group("x", TTY | {"identity": "serial"})),
    "other nodes of one stick": (group("x", TTY), group("y", {"match": STICK})),
    "a function with no node": (
        group("x", BARE, env={"AT": "{address}"}),
        group("y", BARE, env={"AT": "{address}"}),
    ),
}


async def until_blocked(rig, name, pod):
    holder = pod.claims[0].uid if pod.claims else pod.uid

    def blocked():
        return [not d.healthy and holder in d.reason for d in rig.devices(name)] == [True]

    await rig.until(blocked, f"{name} to name its holder")


@pytest.mark.parametrize("restart", [False, True], ids=["reload", "restart"])
@pytest.mark.parametrize("change", CHANGES)
async def test_the_device_waits_for_its_holder_and_is_then_released(rig, change, restart):
    before, after = CHANGES[change]
    await rig.start(before)
    pod = await rig.hold(before)
    if restart:
        await rig.start(after)
        assert [device.healthy for device in rig.devices(after["name"])] == [False]
    else:
        rig.configure(after)
    await until_blocked(rig, after["name"], pod)
    if pod.claims:
        await rig.until(lambda: is_registered(rig), "the old driver")
    await rig.release(pod)
    await rig.after_polls(lambda: rig.devices(after["name"])[0].healthy, "the release")
    await rig.hold(after)


def is_registered(rig):
    return "devic.es" in rig.kubelet.drivers and rig.kubelet.drivers["devic.es"].connected


def is_connected(rig, name):
    resource = rig.kubelet.resources.get(name)
    return bool(resource and resource.connected and resource.listed)


async def test_an_optional_path_that_appears(rig):
    await rig.start(resource := paths("x", "/dev/a", OPTIONAL))
    pod = await rig.hold(resource)
    touch(rig.tree.root, "/dev/later")
    await until_blocked(rig, "x", pod)


async def test_a_change_of_domain(rig):
    await rig.start(resource := group("x", TTY))
    pod = await rig.hold(resource)
    await rig.start(resource, domain="new.test")
    await until_blocked(rig, "x", pod)
    await rig.release(pod)
    await rig.after_polls(lambda: rig.devices("x")[0].healthy, "the release")


async def test_an_alias_of_a_cdi_device(rig):
    def device(name):
        return {"name": name, "containerEdits": {"deviceNodes": [{"path": "/dev/a"}]}}

    spec = {"cdiVersion": "0.5.0", "kind": "v.test/gpu", "devices": [device("0"), device("uuid")]}
    for directory in (rig.tree.path("/etc/cdi"), rig.kubelet.cdi_directory):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "v.json").write_text(json.dumps(spec))
    await rig.start(before := group("x", {"cdi": "v.test/gpu=0"}))
    pod = await rig.hold(before)
    await rig.start(group("x", {"cdi": "v.test/gpu=uuid"}))
    await until_blocked(rig, "x", pod)


@pytest.mark.parametrize(
    ("after", "offered"),
    [
        ([paths("y", "/dev/a", count=3)], 2),  # the holder has the third
        ([paths("y", "/dev/b")], 1),
        ([paths("y", "/dev/a"), paths("z", "/dev/a")], 0),
        ([paths("x", "/dev/a"), paths("y", "/dev/a")], 0),
    ],
    ids=["count", "another node", "two new resources", "a second resource"],
)
async def test_only_what_is_shared_on_purpose_or_not_held_is_offered(rig, after, offered):
    await rig.start(before := paths("x", "/dev/a"))
    await rig.hold(before)
    await rig.start(*after)
    assert len(rig.kubelet.resources["devic.es/y"].healthy) == offered


async def test_a_claim_keeps_its_health_through_a_rename_as_the_scheduler_guards_it(rig):
    await rig.start(before := paths("x", "/dev/a", api="dra"))
    await rig.hold(before)
    await rig.start(paths("y", "/dev/a", api="dra"))
    assert [device.healthy for device in rig.devices("y")] == [True]
    await rig.metric_is("nodeplug_held_devices", {("devic.es/y",): 1})


async def test_a_containers_other_device_keeps_its_health(rig):
    await rig.start(paths("x", "/dev/[ab]"))
    await rig.kubelet.run_pod({"devic.es/x": 2})
    await rig.start(paths("x", "/dev/a"))
    assert [device.healthy for device in rig.devices("x")] == [True]


async def test_the_old_resource_stays_registered_until_its_holder_ends(rig):
    await rig.start(before := paths("x", "/dev/a"))
    pod = await rig.hold(before)
    await rig.start(paths("y", "/dev/b", api="dra"))
    await rig.until(lambda: is_connected(rig, "devic.es/x"), "the old registration")
    assert rig.kubelet.resources["devic.es/x"].capacity == 0
    await rig.release(pod)
    await rig.after_polls(lambda: not is_connected(rig, "devic.es/x"), "its end")


async def test_a_rename_can_be_taken_back(rig):
    await rig.start(before := paths("x", "/dev/[ab]"))
    await rig.hold(before)
    await rig.start(paths("y", "/dev/[ab]"))
    await rig.until(lambda: is_connected(rig, "devic.es/x"), "the old registration")
    rig.configure(before)
    await rig.hold(before)


async def test_a_claim_can_restart_and_end_with_no_api_server(rig, scratch):
    await rig.start(before := paths("x", "/dev/a", api="dra"))
    pod = await rig.hold(before)
    await rig.start(paths("x", "/dev/a"), kubeconfig=scratch / "none")
    await rig.kubelet.restart()
    await rig.until(lambda: is_registered(rig), "the old driver")
    assert rig.node_in(await rig.kubelet.restart_container(pod)) == "/dev/a"
    await rig.release(pod)
    await rig.after_polls(lambda: not is_registered(rig), "the old driver's end")
    assert rig.served.status.ready


async def test_a_pod_with_a_claim_from_the_old_slices_is_refused_and_can_end(rig, scratch):
    await rig.start(before := paths("x", "/dev/[ab]", api="dra"))
    holder = await rig.hold(before)
    await rig.start(paths("x", "/dev/[ab]"), kubeconfig=scratch / "none")
    await rig.until(lambda: is_registered(rig), "the old driver")
    late = await rig.kubelet.create_pod(claims=[await rig.kubelet.create_claim("devic.es")])
    with pytest.raises(PodError, match="no longer offers devices through DRA"):
        await rig.kubelet.wait_for_pod(late)
    await rig.release(holder)
    later = rig.kubelet.clock.now() + 60
    await rig.after_polls(lambda: rig.kubelet.clock.now() > later, "a minute")
    await rig.release(late)
    await rig.after_polls(lambda: not is_registered(rig), "the old driver's end")


async def test_the_old_slices_are_deleted_if_that_is_allowed(rig):
    await rig.start(before := paths("x", "/dev/[ab]", api="dra"))
    await rig.hold(before)
    await rig.start(paths("x", "/dev/[ab]"))
    await rig.until(lambda: is_registered(rig), "the old driver")

    async def gone():
        return not await rig.kubelet.slices()

    await rig.until(gone, "the end of the slices")


async def test_a_second_agent_of_the_domain_is_not_disturbed(rig):
    both = [paths("x", "/dev/[ab]"), paths("z", "/dev/ttyUSB*", api="dra")]
    other = await rig.kubelet.serve(agent_for(rig.tree.root, *map(json.dumps, both)))
    for resource in both:
        await rig.hold(resource)
    await rig.start(paths("y", "/dev/c"))
    await other.restart()
    for resource in both:
        await rig.hold(resource)


class Smarter(Driver):
    name = "smarter-devices"

    def discover(self):
        yield Device("0", resource="a", nodes=[DeviceNode("/dev/a")])


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
async def test_another_plugins_holder_counts_once_that_plugin_has_gone(rig, api):
    other = await rig.kubelet.serve(Smarter())
    pod = await rig.kubelet.run_pod({"smarter-devices/a": 1})
    await rig.start(paths("x", "/dev/a", api=api))
    await rig.after_polls(lambda: rig.devices("x")[0].healthy, "sharing with a running plugin")
    await other.stop()
    shutil.rmtree(rig.kubelet.plugin_directory / "nodeplug")
    await rig.after_polls(lambda: not rig.devices("x")[0].healthy, "the other plugin's end")
    await until_blocked(rig, "x", pod)
    await rig.release(pod)
    await rig.after_polls(lambda: rig.devices("x")[0].healthy, "the release")
    assert not is_connected(rig, "smarter-devices/a")


async def test_a_wrong_kubelet_root_starts_and_says_what_to_do(rig, scratch, caplog):
    await rig.start(before := paths("x", "/dev/a"))
    pod = await rig.hold(before)
    await rig.start(
        paths("y", "/dev/a"), spare := paths("z", "/dev/b"), kubelet_root=scratch / "no"
    )
    await rig.release(pod)
    await rig.after_polls(lambda: "To release a device by hand" in caplog.text, "the advice")
    assert not rig.devices("y")[0].healthy
    await rig.hold(spare)
    await rig.after_polls(lambda: rig.devices("y")[0].healthy, "the release")


async def test_a_damaged_checkpoint_releases_nothing(rig, caplog):
    await rig.start(before := paths("x", "/dev/a"))
    await rig.hold(before)
    await rig.start(paths("y", "/dev/a"))
    await rig.until(lambda: is_connected(rig, "devic.es/x"), "the old registration")
    await rig.kubelet.stop()
    write_atomically(rig.kubelet.plugin_directory / "kubelet_internal_checkpoint", b"{")
    rig.configure(paths("z", "/dev/a"))
    await rig.until(lambda: rig.devices("z") and "is damaged" in caplog.text, "the reload")
    assert not rig.devices("z")[0].healthy
    assert not await rig.metric("nodeplug_held_devices"), "no guess in the metrics"
    warnings = [r for r in caplog.records if r.levelno == logging.WARNING]
    assert sum("is damaged" in record.message for record in warnings) == 1


async def test_scan_shows_the_holder_and_the_real_node(rig):
    await rig.start(before := sticks())
    pod = await rig.hold(before)
    directory = rig.kubelet.plugin_directory
    settings = Settings(
        plugin_directory=directory,
        host_plugin_directory=directory,
        kubelet_root=rig.kubelet.root,
        host_root=rig.tree.root,
    )
    found = await scan_once(agent_for(rig.tree.root, json.dumps(sticks("new"))), settings)
    shown = found.resources["devic.es/new"].as_shown().devices.values()
    assert [(d.nodes[0].host_path, pod.uid in d.reason) for d in shown] == [
        ("/dev/ttyUSB0", True),
        ("/dev/ttyUSB1", False),
    ]
