"""Device plugins: admitting pods, and what their containers get."""

from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug._lib.wire.methods import GET_ALLOCATABLE_RESOURCES, LIST_POD_RESOURCES
from tests.fidelity.scenario import RUNNING, Box, scenario
from tests.fidelity.scripted import allocated, hang, healthy, ids_of

PREFERS = dp.DevicePluginOptions(get_preferred_allocation_available=True)
PRE_STARTS = dp.DevicePluginOptions(pre_start_required=True)


@scenario("1.24", "1.25", "1.34")
async def a_container_gets_what_allocate_answers(node):
    answer = allocated(
        envs={"NP_A": "1"},
        devices=[dp.DeviceSpec(host_path="/dev/zero", container_path="/dev/np0", permissions="rw")],
        mounts=[dp.Mount(host_path="/etc", container_path="/np-etc", read_only=True)],
    )
    answer.container_responses.add(envs={"NP_SECOND_RESPONSE": "is ignored"})
    plugin = await node.serving_plugin(allocate=answer)
    pod, outcome = await node.run(count=3)
    assert outcome == RUNNING
    assert await node.inspect(pod) == {"env": {"NP_A": "1"}, "paths": ["/dev/np0", "/np-etc"]}
    asks_options = ["GetDevicePluginOptions"] * (node.minor >= 25)
    assert [name for name, _ in plugin.calls] == [*asks_options, "ListAndWatch", "Allocate"]
    assert ids_of(plugin.called("Allocate")[0]) == ["a", "b", "c"]


@scenario("1.25", "1.29", "1.34")
async def an_error_from_allocate_is_final(node):
    await node.serving_plugin(allocate=RpcError(Code.NOT_FOUND, "unplugged"))
    _, outcome = await node.run(count=1)
    assert outcome == node.rejection("rpc error: code = NotFound desc = unplugged")


@scenario("1.33", "1.34")
async def an_empty_answer_to_allocate(node):
    await node.serving_plugin(allocate=dp.AllocateResponse())
    _, outcome = await node.run(count=1)
    shown = "&AllocateResponse{ContainerResponses:[]*ContainerAllocateResponse{},}"
    assert outcome == node.rejection(
        f"no containers return in allocation response {shown if node.minor < 34 else ''}"
    )


@scenario("1.34")
async def garbage_in_answer_to_allocate(node):
    await node.serving_plugin(allocate=b"\xff\xff\xff")
    _, (reason, message) = await node.run(count=1)
    assert reason == "UnexpectedAdmissionError"
    assert "code = Internal desc = grpc: failed to unmarshal the received message" in message


@scenario("1.25", "1.34")
async def more_devices_than_are_free(node):
    plugin = await node.serving_plugin()
    _, outcome = await node.run(count=4)
    assert outcome == node.rejection(
        f"requested number of devices unavailable for {node.resource}. Requested: 4, Available: 3"
    )
    assert not plugin.called("Allocate")


@scenario("1.25", "1.29", "1.34")
async def no_healthy_device(node):
    await node.serving_plugin(devices=[("a", "Unhealthy")])
    _, outcome = await node.run(count=1)
    name = node.resource
    assert outcome == node.rejection(
        f"no healthy devices present; cannot allocate unhealthy devices {name}"
        if node.minor >= 27
        else f"requested number of devices unavailable for {name}. Requested: 1, Available: 0"
    )


@scenario("1.34")
async def a_resource_that_the_node_never_had_is_ignored(node):
    _, outcome = await node.run(count=1)
    assert outcome == RUNNING


@scenario("1.24", "1.34")
async def a_preference_is_advice(node):
    answer = dp.PreferredAllocationResponse()
    answer.container_responses.add(deviceIDs=["c", "no-such-device"])
    plugin = await node.serving_plugin(options=PREFERS, prefer=answer)
    await node.run(count=2)
    ((asked,),) = [
        request.container_requests for request in plugin.called("GetPreferredAllocation")
    ]
    assert sorted(asked.available_deviceIDs) == ["a", "b", "c"]
    assert (list(asked.must_include_deviceIDs), asked.allocation_size) == ([], 2)
    assert ids_of(plugin.called("Allocate")[0]) in (["a", "c"], ["b", "c"])


@scenario("1.34")
async def an_error_from_the_preference_rejects_the_pod(node):
    await node.serving_plugin(options=PREFERS, prefer=RpcError(Code.UNKNOWN, "no"))
    _, outcome = await node.run(count=3)  # it is asked even when there is no choice
    assert outcome == node.rejection(
        "device plugin GetPreferredAllocation rpc failed with err: "
        "rpc error: code = Unknown desc = no"
    )


@scenario("1.25", "1.34")
async def an_init_containers_device_is_used_again(node):
    plugin = await node.serving_plugin(options=PREFERS)
    _, outcome = await node.run(
        Box("init", {node.resource: 1}, init=True), Box("main", {node.resource: 2})
    )
    assert outcome == RUNNING
    (first,), second = map(ids_of, plugin.called("Allocate"))
    assert first in second
    (asked,) = plugin.called("GetPreferredAllocation")[1].container_requests
    assert (list(asked.must_include_deviceIDs), asked.allocation_size) == ([first], 2)
    assert sorted(asked.available_deviceIDs) == ["a", "b", "c"]


@scenario("1.29", "1.34")
async def a_sidecars_device_is_not(node):
    plugin = await node.serving_plugin()
    await node.run(Box("side", {node.resource: 1}, sidecar=True), Box("main", {node.resource: 2}))
    first, second = map(ids_of, plugin.called("Allocate"))
    assert sorted(first + second) == ["a", "b", "c"]


@scenario("1.24", "1.34")
async def a_failed_pre_start_blocks_the_container_and_allocate_is_not_repeated(node):
    plugin = await node.serving_plugin(
        options=PRE_STARTS, pre_start=RpcError(Code.ABORTED, "dirty")
    )
    pod, outcome = await node.run(count=3)
    assert outcome == (
        "CreateContainerConfigError",
        "device plugin PreStartContainer rpc failed with err: "
        "rpc error: code = Aborted desc = dirty",
    )
    plugin.pre_start = dp.PreStartContainerResponse()
    await node.retry(pod)
    await node.until_equal(lambda: node.outcome(pod), RUNNING)
    assert len(plugin.called("Allocate")) == 1
    assert {tuple(sorted(r.devices_ids)) for r in plugin.called("PreStartContainer")} == {
        ("a", "b", "c")
    }


@scenario("1.25", "1.29", "1.34")
async def cdi_edits_override_a_device_plugins_own(node):
    (name,) = node.write_cdi(
        x={"env": ["NP_A=cdi"], "deviceNodes": [{"path": "/dev/np1", "hostPath": "/dev/zero"}]}
    )
    answer = allocated(envs={"NP_A": "own"}, cdi_devices=[dp.CDIDevice(name=name)] * 2)
    await node.serving_plugin(allocate=answer)
    pod, _ = await node.run(count=1)
    assert await node.inspect(pod) == (
        {"env": {"NP_A": "cdi"}, "paths": ["/dev/np1"]}
        if node.minor >= 29
        else {"env": {"NP_A": "own"}, "paths": []}
    )


@scenario("1.34")
async def pod_resources_lists_devices_but_not_those_of_init_containers(node):
    await node.serving_plugin(devices=healthy("a"))
    pod, _ = await node.run(
        Box("init", {node.resource: 1}, init=True), Box("main", {node.resource: 1})
    )
    async with RpcClient(node.root / "pod-resources/kubelet.sock") as client:
        pods = (await client.call(LIST_POD_RESOURCES, timeout=30)).pod_resources
        everything = (await client.call(GET_ALLOCATABLE_RESOURCES, timeout=30)).devices
    ((container,),) = [listed.containers for listed in pods if listed.name == pod]
    ours = [entry for entry in everything if entry.resource_name == node.resource]
    assert container.name == "main"
    assert list(container.devices) == ours
    assert [list(entry.device_ids) for entry in ours] == [["a"]]


@scenario("1.25", "1.34", alone=True)
async def an_unanswered_allocate_stalls_every_new_pod_until_the_plugin_dies(node):
    plugin = await node.serving_plugin(allocate=hang)
    culprit = await node.start_pod([Box(resources={node.resource: 1})])
    await node.until(lambda: plugin.called("Allocate"))
    bystander = await node.start_pod([Box()])
    await node.pass_time(5)
    assert (await node.outcome(culprit), await node.outcome(bystander)) == (None, None)
    await plugin.die()
    await node.until_equal(lambda: node.outcome(bystander), RUNNING)
    reason, message = await node.until(lambda: node.outcome(culprit))
    assert reason == "UnexpectedAdmissionError"
    assert "Allocate failed due to rpc error: code = " in message
