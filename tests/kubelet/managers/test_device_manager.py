"""What no packaged kubelet can confirm, or would take minutes to."""

import asyncio
import json

import pytest

from nodeplug import ConfigError
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug.kubelet import Kubelet, PodError, WaitTimeout
from tests.fidelity.scripted import allocated, device_list, hang, healthy


def on(*versions):
    return pytest.mark.parametrize("node", versions, indirect=True)


async def test_a_wait_names_the_plugin_and_the_call_that_hang(node):
    plugin = await node.serving_plugin(allocate=hang)
    await node.kubelet.create_pod({node.resource: 1})
    await node.until(lambda: plugin.called("Allocate"))
    await node.kubelet.advance(3600)  # there is no deadline to pass
    with pytest.raises(WaitTimeout, match=r"test\.example/dev has not answered Allocate for 36"):
        await node.kubelet.run_pod(timeout=0.01)


async def test_stopping_cuts_off_a_call_that_hangs_and_the_pod_is_admitted_afresh(node):
    kubelet, plugin = node.kubelet, await node.serving_plugin(allocate=hang)
    pod = await kubelet.create_pod({node.resource: 1})
    await node.until(lambda: plugin.called("Allocate"))
    await kubelet.restart()
    assert (kubelet.pending_calls, pod.phase) == ([], "Pending")
    await kubelet.advance(1)
    with pytest.raises(PodError, match="no healthy devices present"):
        await kubelet.wait_for_pod(pod)


async def test_pre_start_runs_before_every_start_and_has_a_deadline(node):
    kubelet = node.kubelet
    plugin = await node.serving_plugin(options=dp.DevicePluginOptions(pre_start_required=True))
    pod = await kubelet.restart_container(await kubelet.run_pod({node.resource: 1}))
    assert [len(plugin.called(name)) for name in ("Allocate", "PreStartContainer")] == [1, 2]
    plugin.pre_start = hang
    restarting = asyncio.create_task(kubelet.restart_container(pod))
    await node.until(lambda: len(plugin.called("PreStartContainer")) == 3)
    await kubelet.advance(30)
    with pytest.raises(PodError, match="DeadlineExceeded desc = context deadline exceeded"):
        await restarting


@pytest.mark.parametrize(
    ("count", "offered", "chosen"),
    [(1, ["c", "d"], ["c"]), (2, None, ["c", "d"]), (3, ["c", "d", "b", "a"], ["b", "c", "d"])],
)
async def test_devices_on_the_pods_numa_node_go_first(node, count, offered, chosen):
    plugin = await node.serving_plugin(
        devices=[("a", "Healthy"), ("b", "Healthy", 0), ("c", "Healthy", 1), ("d", "Healthy", 1)],
        options=dp.DevicePluginOptions(get_preferred_allocation_available=True),
    )
    pod = await node.kubelet.run_pod({node.resource: count}, numa=[1])
    asked = [r.container_requests[0] for r in plugin.called("GetPreferredAllocation")]
    assert [list(each.available_deviceIDs) for each in asked] == ([offered] if offered else [])
    assert pod.devices == {node.resource: chosen}


async def test_a_pod_waits_for_a_free_device_as_under_a_scheduler(node):
    kubelet = node.kubelet
    await node.serving_plugin(devices=healthy("a"))
    first = await kubelet.run_pod({node.resource: 1})
    with pytest.raises(WaitTimeout, match=r"1 free test.example/dev.*knows test.example/dev \(1 "):
        await kubelet.run_pod({node.resource: 1}, timeout=0.01)
    await kubelet.delete_pod(first)
    assert (await kubelet.run_pod({node.resource: 1})).devices == {node.resource: ["a"]}


async def test_the_first_of_two_resources_wins_a_key_or_a_path(node):
    def answer(value):
        spec = dp.DeviceSpec(host_path=f"/dev/{value}", container_path="/dev/x", permissions="r")
        return allocated(envs={"KEY": value, value: "1"}, annotations={"a": value}, devices=[spec])

    await node.serving_plugin(allocate=answer("one"))
    other = node.device_plugin("b", resource="other.example/dev", allocate=answer("two"))
    await other.listen()
    await other.register()
    pod = await node.kubelet.run_pod({node.resource: 1, other.resource: 1})
    assert (pod.env, pod.annotations) == ({"KEY": "one", "one": "1", "two": "1"}, {"a": "one"})
    assert [each.host_path for each in pod.nodes] == ["/dev/one"]


async def test_a_nonsensical_answer_fails_the_container_and_nothing_else(node):
    plugin = await node.serving_plugin(allocate=allocated(devices=[dp.DeviceSpec(host_path="x\0")]))
    with pytest.raises(PodError, match=r"CreateContainerError: .* answered Allocate badly"):
        await node.kubelet.run_pod({node.resource: 1})
    plugin.allocate = allocated()
    await node.kubelet.run_pod({node.resource: 1})


async def test_a_resource_is_dropped_five_minutes_after_its_plugin(node):
    kubelet, plugin = node.kubelet, await node.serving_plugin()
    await node.noticing(plugin.exit(), "disconnected")
    await kubelet.advance(200)
    assert kubelet.resources[node.resource].capacity == 3
    await kubelet.advance(100)
    await node.until_capacity(0, 0)
    assert kubelet.resources == {}
    with pytest.raises(PodError, match=f"OutOf{node.resource}"):
        await kubelet.run_pod({node.resource: 1}, schedule=False)


async def test_after_a_reboot_a_late_plugin_costs_its_pods(node):
    kubelet = node.kubelet
    await node.serving_plugin()
    pod, old_boot = await kubelet.run_pod({node.resource: 1}), kubelet.boot_id
    await kubelet.reboot()
    await kubelet.advance(1)
    with pytest.raises(PodError, match=r"UnexpectedAdmissionError.*no healthy devices present"):
        await kubelet.wait_for_pod(pod)
    await node.serving_plugin("b")
    with pytest.raises(PodError):
        await kubelet.retry_pod(pod)
    assert (pod.phase, kubelet.boot_id != old_boot) == ("Failed", True)
    await kubelet.delete_pod(pod)
    assert kubelet.pods == []


async def test_the_checkpoint_has_the_real_shape_and_a_damaged_one_is_ignored(node):
    kubelet = node.kubelet
    await node.serving_plugin(devices=[("a", "Healthy", 1), ("b", "Healthy")], allocate=allocated())
    pod = await kubelet.run_pod({node.resource: 2})
    path = kubelet.plugin_directory / "kubelet_internal_checkpoint"
    entry = {"PodUID": pod.uid, "ContainerName": "main", "ResourceName": node.resource}
    assert json.loads(path.read_text())["Data"] == {
        "PodDeviceEntries": [entry | {"DeviceIDs": {"1": ["a"], "-1": ["b"]}, "AllocResp": ""}],
        "RegisteredDevices": {node.resource: ["a", "b"]},
    }
    await kubelet.stop()
    path.write_text(path.read_text().replace('"a"', '"z"'))
    await kubelet.start()
    assert kubelet.resources == {}


async def test_dropping_connections_ends_the_stream_and_touches_no_file(node):
    plugin = await node.serving_plugin()
    await node.kubelet.drop_connections()
    await node.until(lambda: not plugin.streams)
    await node.until_capacity(3, 0)
    assert plugin.socket.exists()


async def test_a_flood_of_lists_leaves_pods_served_and_memory_bounded(node, monkeypatch):
    monkeypatch.setattr("nodeplug.kubelet.journal._MAX_BYTES", 50_000)
    plugin = await node.serving_plugin()
    message = device_list(healthy("a", "x" * 1000))
    for _ in range(150):
        plugin.send(message)
    plugin.send(device_list(healthy("a")))
    await node.kubelet.run_pod({node.resource: 1})
    await node.until_capacity(1, 1)
    assert 0 < sum(event.kind == "list" for event in node.kubelet.events) <= 50


@on("1.37", "1.38")
async def test_a_second_register_of_one_socket_locks_it_out_until_a_restart(node):
    kubelet, plugin = node.kubelet, await node.serving_plugin("a")

    async def assert_refused():
        with pytest.raises(RpcError) as caught:
            await plugin.register()
        assert caught.value.message == f"device plugin already connected: {plugin.socket}"

    await assert_refused()
    assert len(plugin.called("GetDevicePluginOptions")) == 2
    plugin.send(device_list(healthy("a", "b")))
    await node.until_capacity(2, 2)
    await node.noticing(kubelet.drop_connections(), "disconnected")
    await assert_refused()
    await kubelet.advance(600)
    assert kubelet.resources[node.resource].healthy == ["a", "b"]
    await kubelet.run_pod({node.resource: 1})
    await kubelet.restart()
    await plugin.listen()
    await node.noticing(plugin.register(), "list")


@on("1.37", "1.38")
async def test_a_stale_entry_gets_the_calls_when_its_successor_leaves(node):
    old = await node.serving_plugin("a")
    with pytest.raises(RpcError, match="already connected"):
        await old.register()
    await node.noticing(old.exit(), "disconnected")
    new = await node.serving_plugin("b")
    await node.noticing(new.exit(), "disconnected")
    with pytest.raises(PodError, match=f"dial unix {old.socket}"):
        await node.kubelet.run_pod({node.resource: 1})


@on("1.37", "1.38")
async def test_a_socket_may_register_again_once_its_stream_has_ended(node):
    plugin = await node.serving_plugin()
    await node.noticing(node.kubelet.drop_connections(), "disconnected")
    await node.until_capacity(3, 0)
    await plugin.register()
    await node.until_capacity(3, 3)


def test_the_dra_gate_is_gone_in_1_38():
    assert (Kubelet(kubernetes="1.38").dra, Kubelet(kubernetes="1.37", dra=False).dra) == (
        True,
        False,
    )
    with pytest.raises(ConfigError, match="has no DynamicResourceAllocation gate"):
        Kubelet(kubernetes="1.38", dra=False)


@on("1.37", "1.38")
async def test_the_newest_kubelets_track_plugins_by_socket(node):
    old = await node.serving_plugin("a")
    new = await node.serving_plugin("b")
    await node.noticing(new.exit(), "disconnected")
    await node.kubelet.run_pod({node.resource: 1})
    assert old.called("Allocate")


@on("1.36")
async def test_a_failed_registration_is_retried_with_a_growing_pause(node):
    kubelet = node.kubelet
    plugin = node.device_plugin(options=RpcError(Code.INTERNAL, "no"))
    await node.noticing(plugin.announce_at(node.registry / "a", plugin.routes()), "refused")
    times = []
    for pause in (0.5, 1, 2, 4, 8, 16, 32, 64, 122, 122):
        last = [event for event in kubelet.events if event.kind == "refused"][-1]
        await kubelet.advance(max(last.time + pause - kubelet.clock.now(), 0))
        again = await kubelet.wait_for_event("call", call="GetInfo", after=last)
        times.append(again.time - last.time >= pause)
        await kubelet.wait_for_event("refused", after=again)
    assert all(times)
