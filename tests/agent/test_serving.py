"""The agent beside a kubelet: hot-plug, reloading and both APIs."""

import asyncio
import json
import logging
import os
import signal
import sys
import threading

import pytest

from nodeplug.agent.discovery.hardware import match_units
from nodeplug.driver import defines
from nodeplug.harness import Harness
from nodeplug.plugin.replug import node_behind
from tests.agent.support import ZIGBEE, agent_for, given, scan, touch

FUSE = "{name: fuse, groups: [{count: %d, paths: [{path: /dev/fuse}]}]}"


def configure(path, *entries, settings=""):
    """Replace the file in one step, so that no scan sees half of it."""
    draft = path.with_name("draft")
    draft.write_text(f"{settings}\ndevices: [{', '.join(entries)}]")
    draft.replace(path)
    return path


@pytest.fixture
async def serve(tree):
    """Serves an agent that only file events can wake."""
    async with Harness(timeout=30, api_server=None) as kubelet:

        async def serve(*devices, **keywords):
            agent = agent_for(tree.root, *devices, **keywords)
            agent.interval = None
            await kubelet.serve(agent, host_root=tree.root)
            return kubelet

        yield serve


async def until_allocatable(kubelet, name, count):
    def reached():
        return name in kubelet.resources and kubelet.resources[name].allocatable == count

    await kubelet.wait_until(reached, f"{count} of {name}")


async def test_a_path_is_noticed_in_a_directory_that_did_not_exist(serve, tree):
    kubelet = await serve("{name: x, groups: [{paths: [{path: '/dev/serial/by-id/usb-[^x]*'}]}]}")
    await until_allocatable(kubelet, "devic.es/x", 0)
    touch(tree.root, "/dev/serial/by-id/usb-a")
    await until_allocatable(kubelet, "devic.es/x", 1)
    tree.path("/dev/serial/by-id/usb-a").unlink()
    await until_allocatable(kubelet, "devic.es/x", 0)
    assert kubelet.resources["devic.es/x"].capacity == 0


async def zigbee_of_a_pod(kubelet):
    links = given(await kubelet.run_pod({"devic.es/zigbee": 1}))
    return {at: node_behind(os.readlink(link)) for at, link in links.items()}


async def test_a_replugged_stick_comes_back_at_the_same_path(serve, tree):
    kubelet = await serve(ZIGBEE)
    await kubelet.wait_for_resource("devic.es/zigbee")
    tree.become("unplugged")
    await until_allocatable(kubelet, "devic.es/zigbee", 0)
    assert kubelet.resources["devic.es/zigbee"].unhealthy == ["1-1"]
    tree.become("replugged")
    assert await zigbee_of_a_pod(kubelet) == {"/dev/zigbee": "/dev/ttyUSB2"}


async def test_a_configmap_swap_leaves_other_resources_alone(serve, scratch):
    volume = scratch / "volume"

    def publish(version, *entries):
        (volume / version).mkdir(parents=True)
        configure(volume / version / "config.yaml", *entries)
        (volume / "..data_tmp").symlink_to(version)
        (volume / "..data_tmp").replace(volume / "..data")

    publish("..1", ZIGBEE, FUSE % 1)
    (volume / "config.yaml").symlink_to("..data/config.yaml")
    kubelet = await serve(config=volume / "config.yaml")
    await until_allocatable(kubelet, "devic.es/fuse", 1)
    await until_allocatable(kubelet, "devic.es/zigbee", 1)
    seen = []
    kubelet.subscribe(seen.append)
    publish("..2", FUSE % 3, ZIGBEE)
    await until_allocatable(kubelet, "devic.es/fuse", 3)
    publish("..3", ZIGBEE)
    await until_allocatable(kubelet, "devic.es/fuse", 0)
    assert [event for event in seen if event.plugin == "devic.es/zigbee"] == []


def test_a_bad_file_is_reported_once_and_the_old_one_stays(tree, scratch, caplog):
    path = configure(scratch / "c.yaml", FUSE % 2)
    agent = agent_for(tree.root, config=path)
    before = scan(agent)
    configure(path, FUSE % -1)
    assert scan(agent) == scan(agent) == before
    path.unlink()
    assert scan(agent) == scan(agent) == before
    bad, missing = (r.getMessage() for r in caplog.records if r.levelno == logging.ERROR)
    assert "stays in use" in bad
    assert "c.yaml:2: count '-1'" in bad
    assert "No such file" in missing
    configure(path, FUSE % 3)
    assert len(scan(agent)) == 3


def test_what_a_reload_cannot_change_safely_is_said(tree, scratch, caplog):
    agent = agent_for(tree.root, config=configure(scratch / "c.yaml", FUSE % 1))
    scan(agent)
    configure(scratch / "c.yaml", FUSE % 1, settings="domain: new.test\napi: dra")
    assert [device.resource for device in scan(agent).values()] == ["devic.es/fuse"]
    assert "only at a restart" in caplog.text


async def test_a_match_that_a_reload_adds_is_looked_up_at_allocation(serve, tree, scratch):
    kubelet = await serve(config=configure(scratch / "c.yaml", FUSE % 1))
    configure(scratch / "c.yaml", ZIGBEE)
    await kubelet.wait_for_resource("devic.es/zigbee")
    # As in a real sysfs, this change sends no event.
    uevent = tree.path("/sys/bus/usb/devices/1-1/1-1:1.0/ttyUSB0/tty/ttyUSB0/uevent")
    uevent.write_text("DEVNAME=ttyUSB1\n")
    assert await zigbee_of_a_pod(kubelet) == {"/dev/zigbee": "/dev/ttyUSB1"}


def test_an_unplugged_device_is_remembered_until_its_selector_changes(tree, scratch):
    agent = agent_for(tree.root, config=configure(scratch / "c.yaml", ZIGBEE))
    scan(agent)
    tree.become("unplugged")
    configure(scratch / "c.yaml", "\n" + ZIGBEE.replace("/dev/zigbee", "/dev/other"))
    assert list(scan(agent)) == ["1-1"]
    configure(scratch / "c.yaml", ZIGBEE.replace("A1000001", "B2000002"))
    assert list(scan(agent)) == ["1-2.3"]


async def test_sighup_reloads_a_file_whose_change_sent_no_event(scratch):
    path = configure(scratch / "c.yaml", FUSE % 1)
    touch(scratch, "/host/dev/fuse")
    (scratch / "unwatched").mkdir()
    os.link(path, same_file := scratch / "unwatched" / "c.yaml")
    never_polling = "import nodeplug.agent as a; a.Agent.interval = None; import nodeplug.__main__"
    flags = ["--config", path, "--host-root", scratch / "host"]
    async with Harness(timeout=60, api_server=None) as kubelet:
        flags += [f"--plugin-directory={kubelet.plugin_directory}", "--listen="]
        process = await kubelet.spawn([sys.executable, "-c", never_polling, "serve", *flags])
        await kubelet.run_pod({"devic.es/fuse": 1})
        same_file.write_text(f"devices: [{FUSE % 2}]")
        os.kill(process.pid, signal.SIGHUP)
        await until_allocatable(kubelet, "devic.es/fuse", 2)


async def test_a_change_in_a_hand_made_sysfs_is_noticed(serve, tree):
    kubelet = await serve(ZIGBEE)
    await kubelet.run_pod({"devic.es/zigbee": 1})
    tree.path("/sys/bus/usb/devices/1-1").unlink()
    await until_allocatable(kubelet, "devic.es/zigbee", 0)


async def test_one_process_serves_both_apis_across_a_reload(scratch):
    dra = "{name: zero, api: dra, env: {AT: '{path}'}, groups: [{paths: [{path: /dev/zero}]}]}"
    null = "{name: 'null', groups: [{count: %d, paths: [{path: /dev/null}]}]}"
    path = configure(scratch / "c.yaml", dra, null % 1)
    async with Harness(timeout=60) as kubelet:
        command = [sys.executable, "-m", "nodeplug", "serve", "--config", path]
        process = await kubelet.spawn(
            [*command, *kubelet.serve_arguments], env={"DOMAIN": "a.test"}
        )
        claim = await kubelet.create_claim("a.test")
        pod = await kubelet.run_pod({"a.test/null": 1}, claims=[claim])
        assert (set(given(pod)), pod.env["AT"]) == ({"/dev/null", "/dev/zero"}, "/dev/zero")
        configure(path, dra, null % 2)
        await until_allocatable(kubelet, "a.test/null", 2)
        await process.stop()
    lines = [json.loads(line) for line in process.output.splitlines() if line.startswith("{")]
    assert process.returncode == 0
    assert all({"ts", "caller", "level", "msg"} <= line.keys() for line in lines)
    assert {"a.test/null", "a.test/zero"} <= {line.get("resource") for line in lines}


async def test_a_look_at_sysfs_that_an_overloaded_node_slows_costs_no_pod(tree, monkeypatch):
    looking, unloaded = threading.Event(), threading.Event()

    def slowly(*arguments):
        looking.set()
        unloaded.wait()
        return match_units(*arguments)

    monkeypatch.setattr("nodeplug.agent.driver.match_units", slowly)
    async with Harness(timeout=30, api_server=None) as kubelet:
        await kubelet.serve(agent_for(tree.root, ZIGBEE), host_root=tree.root)
        pod = asyncio.create_task(kubelet.run_pod({"devic.es/zigbee": 1}))
        await asyncio.to_thread(looking.wait, 30)
        await kubelet.advance(30)
        unloaded.set()
        assert (await pod).phase == "Running"


def test_prepare_is_needed_from_the_first_configuration_that_matches_hardware(tree, tmp_path):
    path = configure(tmp_path / "config.yaml", FUSE % 1)
    agent = agent_for(tree.root, config=path)
    needed = [defines(agent, "prepare")]
    for entry in ZIGBEE, FUSE % 1:
        configure(path, entry)
        scan(agent)
        needed.append(defines(agent, "prepare"))
    assert needed == [False, True, True]
    assert "prepare" not in vars(agent)


def test_half_of_a_file_that_is_written_in_place_is_never_used(tree, scratch, monkeypatch):
    monkeypatch.setattr("nodeplug.agent.config.sources.SETTLE_SECONDS", 0.05)
    start = "devices:\n- name: x\n  groups:\n  - paths:\n    - path: /dev/"
    (path := scratch / "c.yaml").write_text(f"{start}fuse")
    agent = agent_for(tree.root, config=path)
    agent._on_rescan = (asked_again := threading.Event()).set
    for text in (start, f"{start}ttyUSB0"):
        path.write_text(text)
        assert [given(device) for device in scan(agent).values()] == [{"/dev/fuse": "/dev/fuse"}]
    while [*given(*scan(agent).values())] != ["/dev/ttyUSB0"]:
        assert asked_again.wait(30)
        asked_again.clear()


async def test_copies_that_a_reload_adds_are_spread(serve, scratch):
    entry = "{name: x, groups: [{count: %d, paths: [{path: '/dev/ttyUSB[01]'}]}]}"
    kubelet = await serve(config=configure(scratch / "c.yaml", entry % 1))
    await until_allocatable(kubelet, "devic.es/x", 2)
    configure(scratch / "c.yaml", entry % 8)
    await until_allocatable(kubelet, "devic.es/x", 16)
    for _ in range(8):
        pod = await kubelet.run_pod({"devic.es/x": 2})
        assert sorted(given(pod)) == ["/dev/ttyUSB0", "/dev/ttyUSB1"]
