"""Registration, health and the slices, against the embedded kubelet and API server."""

import re
import socket

import pytest

import nodeplug
from nodeplug._lib.host.locks import FileLock
from nodeplug._lib.kube.client import Collection
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.releases import DELAYS_THE_WIPE
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug.kubelet.claims import published_devices
from nodeplug.plugin.dra.slices import publisher
from nodeplug.plugin.dra.slices.plan import is_complete
from nodeplug.plugin.server import check_snapshot
from nodeplug.plugin.snapshot import take_snapshot
from nodeplug.plugin.sockets import fresh_socket_path
from tests.plugin.dra.support import NAME, Static, device, on_each_version, on_versions
from tests.versions import DRA_VERSIONS

TAINT = {"key": "example.com/k", "effect": "NoSchedule"}

on_versions_that_delay_the_wipe = on_versions(f"1.{DELAYS_THE_WIPE[0]}", *DRA_VERSIONS[1:])


def many(count):
    return [device(f"d-{i}") for i in range(count)]


async def wait_for_devices(node, count):
    def exactly(slices):
        pools = {s["spec"]["pool"]["resourceSliceCount"] for s in slices}
        return len(published_devices(slices)) == count and pools == {len(slices)}

    return await node.wait_for_slices(exactly)


async def relisted(node):
    """End the watch, and wait until the publisher has compared afresh and watches again."""
    await node.wait_until(lambda: node.api.watches)
    node.api.expire_resource_versions()
    mark = node.api.requests[-1].number
    await node.wait_until(
        lambda: any(r.verb == "watch" and r.number > mark for r in node.api.requests)
    )


@pytest.mark.parametrize("node", [{"dra": False}], indirect=True)
async def test_a_refusal_is_explained_once_and_attracts_no_pod(node, caplog):
    plugin = await node.serve_dra(Static(), wait=False)
    await node.pass_time_until(lambda: sum(e.kind == "refused" for e in node.events) > 2, step=0.1)
    await node.wait_until(lambda: plugin.status.reason.startswith("the kubelet refused"))
    assert "DynamicResourceAllocation" in plugin.status.reason.partition("Fix:")[2]
    await node.wait_for_slices(lambda slices: not slices)
    assert caplog.text.count("no handler registered") == 1


@pytest.mark.parametrize("node", [{"kubernetes": "1.29"}], indirect=True)
async def test_an_old_cluster_is_named_as_the_cause(node):
    plugin = await node.serve_dra(Static(), wait=False)
    await node.wait_until(lambda: "needs Kubernetes 1.32 or newer" in plugin.status.reason)
    await node.wait_for_event("refused")


@on_each_version
async def test_serving_is_not_being_ready(node, scratch, caplog):
    plugin = await node.serve_dra(Static(), kubelet_root=scratch, wait=False)
    await node.pass_time_until(lambda: "no kubelet has called" in caplog.text, step=1)
    assert f"register the driver from {scratch}" in plugin.status.reason


@on_each_version
async def test_a_later_refusal_withdraws_the_slices(node):
    plugin = await node.serve_dra(Static())
    notify = methods.NOTIFY_REGISTRATION_STATUS
    async with RpcClient(node.sockets()[0]) as client:
        for accepted in (False, True):
            await client.call(notify, notify.request(plugin_registered=accepted, error="why"))
            await node.wait_for_slices(lambda slices, wanted=accepted: bool(slices) == wanted)
            await node.wait_until(lambda wanted=accepted: plugin.status.ready == wanted)


@on_each_version
async def test_the_first_slice_waits_for_the_registration(node, monkeypatch):
    timers, call_later = [], node.clock.call_later
    monkeypatch.setattr(node.clock, "call_later", lambda s, f: timers.append(s) or call_later(s, f))
    monkeypatch.setattr(publisher, "_REGISTRATION_SECONDS", 9000)  # no machine is that slow
    await node.stop()
    plugin = await node.serve_dra(Static(), wait=False)
    await node.wait_until(lambda: node.writes() or any(8000 < s <= 9000 for s in timers))
    assert node.writes() == []
    await node.start()
    await plugin.wait_ready()


@on_each_version
async def test_pods_are_served_through_restarts_of_either_side(node):
    plugin = await node.serve_dra(Static())
    for restart in (node.restart, plugin.restart) * 2:
        mark = node.mark()
        await restart()
        await node.wait_for_event("registered", after=mark)
        await node.wait_for_driver(NAME, devices=2)
        claim = await node.create_claim(NAME)
        await node.delete_pod(await node.run_pod(claims=[claim]))
        await node.delete_claim(claim)
    assert (node.leftovers(), len(node.sockets())) == ([], 1)


async def test_a_wrong_node_name_is_named_as_the_cause(node):
    plugin = await node.serve_dra(Static(), node_name="node-2", wait=False)
    await node.wait_until(
        lambda: "has no node 'node-2'. Fix: set --node-name" in plugin.status.reason
    )


@on_each_version
async def test_a_deleted_socket_returns_and_stopping_leaves_the_slices(node):
    plugin = await node.serve_dra(Static())
    mark = node.mark()
    node.sockets()[0].unlink()
    await node.wait_for_event("registered", after=mark)
    await plugin.wait_ready()
    await plugin.stop()
    assert node.sockets() == []
    assert "delete" not in node.writes()
    if node.version.has(DELAYS_THE_WIPE):
        assert len(await node.slices()) == 1


@pytest.mark.parametrize("node", [{"kubernetes": "1.32"}], indirect=True)
async def test_kubelet_1_32_hears_again_of_the_instance_that_remains(node):
    body = await node.api.get("Node", node.node_name)
    body["status"] = {"nodeInfo": {"kubeletVersion": "v1.32.3"}}
    await node.api.update_status("Node", body)
    old = await node.serve_dra(Static())
    await node.serve_dra(Static())
    mark = node.mark()
    await old.stop()
    await node.wait_for_event("registered", after=mark)
    await wait_for_devices(node, 2)


@pytest.mark.parametrize("node", [{"kubernetes": "1.33"}], indirect=True)
async def test_the_socket_of_an_instance_that_died_is_removed(node):
    await node.serve_dra(Static())
    (ours,) = node.sockets()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(node.root / "other"))
        other.listen()
        (node.root / "other").rename(fresh_socket_path(node.registry_directory, NAME))
        await node.advance(1)
        assert len(node.sockets()) == 2
    await node.pass_time_until(lambda: node.sockets() == [ours], step=1)


async def test_health_moves_both_ways_and_does_not_expire(node):
    def reported(**wanted):
        states = {name: state for (_, name), state in node.health(NAME).items()}
        return states == wanted

    driver = Static(device("a", healthy=False), device("b"))
    await node.serve_dra(driver)
    await node.wait_until(lambda: reported(a="Unhealthy", b="Healthy"))
    assert [d.name for d in published_devices(await node.slices())] == ["b"]
    await node.prepare(await node.allocate("b"))
    driver.replace(device("a"))
    await node.wait_until(lambda: reported(a="Healthy", b="Unhealthy"))
    for _ in range(4):
        mark = node.mark()
        await node.advance(10)
        await node.wait_for_event("health", after=mark)
        assert reported(a="Healthy", b="Unhealthy")


@on_each_version
async def test_a_pool_grows_and_shrinks(node):
    driver = Static(*many(129))
    await node.serve_dra(driver)
    assert len(await wait_for_devices(node, 129)) == 2
    driver.replace(*many(300))
    assert len(await wait_for_devices(node, 300)) == 3
    driver.replace(*many(300)[::60])
    assert len(await wait_for_devices(node, 5)) == 1
    driver.replace()
    assert len(await wait_for_devices(node, 0)) == 1


@on_each_version
async def test_a_deleted_slice_returns_whenever_that_happens(node):
    driver = Static()
    await node.serve_dra(driver)

    async def wipe(count):
        await node.api.delete_collection("ResourceSlice")
        await wait_for_devices(node, count)

    for _ in range(3):  # each comes right after a create, before its answer is read
        await wipe(2)
    driver.replace(device("a"))
    await wait_for_devices(node, 1)
    await wipe(1)
    node.api.drop_watches()
    await wipe(1)
    node.api.expire_resource_versions()
    await wipe(1)
    await node.restart()
    await node.wait_for_event("wiped", after=await node.wait_for_event("stopped"))
    await wait_for_devices(node, 1)


@on_each_version
async def test_an_outage_shows_in_readiness_and_is_caught_up_with(node, caplog):
    driver = Static()
    plugin = await node.serve_dra(driver)
    await node.api.stop()
    await node.wait_until(lambda: "cannot reach the API server" in plugin.status.reason)
    driver.replace(device("c"))
    await node.api.start()
    await plugin.wait_ready()
    await wait_for_devices(node, 1)


async def test_slices_of_others_are_left_alone_and_an_edit_is_undone(node):
    pool = {"name": "p", "generation": 7, "resourceSliceCount": 1}
    for name, driver, on in [
        ("x", NAME, "node-2"),
        ("y", "other.io", "node-1"),
        ("z", NAME, "node-1"),
    ]:
        spec = {"driver": driver, "nodeName": on, "pool": pool}
        await node.api.create("ResourceSlice", {"metadata": {"name": name}, "spec": spec})
    await node.serve_dra(Static())
    ours, *others = await node.api.list("ResourceSlice")
    assert [other["metadata"]["name"] for other in others] == ["x", "y"]
    del ours["spec"]["devices"][0]
    await node.api.update("ResourceSlice", ours)
    await node.wait_for_driver(NAME, devices=2)


@on_each_version
async def test_a_node_that_was_created_anew_becomes_the_owner(node):
    await node.serve_dra(Static())
    await node.api.delete("Node", node.node_name)
    uid = (await node.api.create("Node", {"metadata": {"name": node.node_name}}))["metadata"]["uid"]
    await node.api.delete_collection("ResourceSlice")
    (restored,) = await wait_for_devices(node, 2)
    assert [owner["uid"] for owner in restored["metadata"]["ownerReferences"]] == [uid]


@on_versions_that_delay_the_wipe
async def test_nothing_is_written_without_a_change(node):
    driver = Static(device("a", capacity={"m": "1024Mi", "x": "0.5"}), *many(128))
    plugin = await node.serve_dra(driver)
    await relisted(node)
    await plugin.restart()
    assert node.writes() == ["create", "create"]


async def test_a_dropped_field_is_reported_once_and_not_written_again(node, caplog):
    node.api.dropped_device_fields.add("bindsToNode")
    driver = Static(device("a", dra={"bindsToNode": True}))
    await node.serve_dra(driver)
    await relisted(node)
    driver.replace(*driver.found, device("b"))
    await wait_for_devices(node, 2)
    assert node.writes() == ["create", "update"]
    assert caplog.text.count("feature gate DRADeviceBindingConditions") == 1


async def published_are(node, names):
    def names_in(slices):
        return sorted(d["name"] for each in slices for d in each["spec"].get("devices", ()))

    await node.wait_for_slices(lambda slices: is_complete(slices) and names_in(slices) == names)


async def test_devices_that_the_server_refuses_cost_only_themselves(node, caplog):
    def versioned(number, version):
        return device(f"d{number:03}", dra={"attributes": {"v": {"version": version}}})

    bad = (0, 1, 150, 299)
    driver = Static(*(versioned(n, "v1" if n in bad else "1.0.0") for n in range(300)))
    plugin = await node.serve_dra(driver)
    await published_are(node, [f"d{n:03}" for n in range(300) if n not in bad])
    driver.replace(versioned(0, "1.0.0"), versioned(1, "v1"), versioned(2, "v2"))
    await published_are(node, ["d000"])
    await plugin.wait_ready()
    assert [caplog.text.count(f"refuses device d{n:03}: ") for n in (*bad, 2, 3)] == [1] * 5 + [0]


async def test_a_dry_run_is_not_ready_while_the_server_refuses_a_device(node):
    odd = device("b", dra={"attributes": {"v": {"version": "v1"}}})
    plugin = await node.serve_dra(Static(device("a"), odd), wait=False, dry_run=True)
    await node.wait_until(lambda: "ResourceSlices: device b: " in plugin.status.reason)
    plugin.driver.replace(device("a"))
    await plugin.wait_ready()


@on_versions("1.36")
async def test_a_list_attribute_without_its_gate_names_the_device_and_the_gate(node, caplog):
    odd = device("b", dra={"attributes": {"near": {"ints": [0, 1]}}})
    await node.serve_dra(Static(device("a"), odd))
    await published_are(node, ["a"])
    [line] = [line for line in caplog.messages if "device b: " in line]
    assert "DRAListTypeAttributes" in line


LONG = {"x": "x" * 65}
USING = {"consumesCounters": [{"counterSet": "s", "counters": {"c": {"value": "1"}}}]}
INVALID = {
    "'x' has 65 bytes": [device("odd", attributes=LONG)],
    "duplicate device ID 'odd'": [device("odd"), device("odd", env={"A": "1"})],
    "'odd' is in both": [device("odd"), nodeplug.Device("odd", resource="other")],
    "invalid resource name": [nodeplug.Device("odd", resource="no good")],
    "are one name": [device("odd", attributes={"model": "a", f"{NAME}/model": "b"})],
    "with two values": [device("odd", capacity={"memory": 1, f"{NAME}/memory": 2})],
    "`$.nodeName`": [device("odd", dra={"nodeName": 1})],
    "counter set 's': counter 'c'": [
        nodeplug.CounterSet("s", {"c": "x"}),
        device("odd", dra=USING),
    ],
    "two counter sets": [
        *(nodeplug.CounterSet("s", {"c": amount}) for amount in (1, 2)),
        device("odd", dra=USING),
    ],
}


@pytest.mark.parametrize("cause", INVALID)
async def test_an_invalid_device_costs_only_itself(node, caplog, cause):
    driver = Static(device("a"), device("b"), *INVALID[cause])
    await node.serve_dra(driver)
    await published_are(node, ["a", "b"])
    driver.replace(device("a"), *INVALID[cause])
    await published_are(node, ["a"])
    assert caplog.text.count(cause) == 1
    await node.run_pod(claims=[await node.create_claim(NAME)])
    with pytest.raises(nodeplug.DriverError, match=re.escape(cause)):
        check_snapshot(driver, take_snapshot(driver.found, NAME, "dra"), "dra")
    driver.replace(device("a"), device("odd"))
    await published_are(node, ["a", "odd"])


async def test_a_name_that_is_spelt_twice_with_one_value_is_published_once(node):
    await node.serve_dra(Static(device("a", attributes={"model": "x", f"{NAME}/model": "x"})))
    [published] = (await node.slices())[0]["spec"]["devices"]
    assert published["attributes"].keys() == {"id", "resource", "model"}


async def test_a_device_past_a_limit_ends_a_dry_run_before_any_request(node):
    with pytest.raises(nodeplug.DriverError, match="device 'b': attribute 'x' has 65 bytes"):
        await node.serve_dra(Static(device("a"), device("b", attributes=LONG)), dry_run=True)
    assert node.writes() == []


async def test_retry_after_is_obeyed_whatever_changes(node, monkeypatch):
    async def busy(*arguments):
        times.append(node.clock.now())
        raise ApiError(429, "slow down", request="POST", retry_after=30)

    times = []
    monkeypatch.setattr(Collection, "create", busy)
    plugin = await node.serve_dra(Static(), wait=False)
    await node.wait_until(lambda: "slow down" in plugin.status.reason)
    plugin.driver.replace(device("c"))
    await node.pass_time_until(lambda: len(times) > 1, step=2)
    assert times[1] - times[0] >= 30


@on_versions_that_delay_the_wipe
async def test_only_one_instance_writes_and_the_other_takes_over(node, monkeypatch):
    def trying(lock):
        if not (got := try_acquire(lock)):
            refusals.append(lock.path.name)
        return got

    refusals, try_acquire = [], FileLock.try_acquire
    monkeypatch.setattr(FileLock, "try_acquire", trying)
    old = await node.serve_dra(Static(device("old")))
    await node.serve_dra(Static(device("new"), device("newer")))
    refusals.clear()
    await node.pass_time_until(lambda: refusals.count("slices.lock") > 1, step=0.25)
    assert node.writes() == ["create"]
    await old.stop()
    await wait_for_devices(node, 2)
    assert node.writes() == ["create", "update"]
