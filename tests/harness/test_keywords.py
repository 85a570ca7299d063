"""Each keyword of the kubelet, its API server and the checker has an effect that a test sees."""

import asyncio
import json

import pytest

import nodeplug
from nodeplug import check
from nodeplug.harness import Harness
from nodeplug.kubelet import Container, Kubelet, Pod, PodError, Request, WaitTimeout
from nodeplug.kubelet.apiserver import ApiError, EmbeddedApiServer
from tests import echo
from tests.check import broken
from tests.check.support import GROWING_TIMEOUTS
from tests.echo import Echo
from tests.outside import SECONDS, free_address, scrape

FOO, BAR = "example.ai/foo", "example.ai/bar"
BRIEF = 0.01
pytestmark = [pytest.mark.kubelet(timeout=SECONDS), pytest.mark.usefixtures("clean_environment")]


def gives_up():
    return pytest.raises(WaitTimeout, match=f"waited {BRIEF} s")


async def test_the_kubelet_is_the_one_that_was_asked_for(scratch):
    clock = Kubelet().clock
    async with Kubelet(scratch, kubernetes="1.33", node_name="other", clock=clock) as kubelet:
        assert (scratch / "device-plugins/kubelet.sock").is_socket()
        assert "v1beta2" in kubelet.api.dra_versions and "v1" not in kubelet.api.dra_versions
        assert await kubelet.api.get("Node", "other")
        before = clock.now()
        await kubelet.advance(1000)
        assert clock.now() >= before + 1000
    async with Kubelet(api_server=None, timeout=BRIEF) as kubelet:
        assert not kubelet.kubeconfig.exists()
        with gives_up():
            await kubelet.wait_until(bool)
        with pytest.raises(WaitTimeout, match=r"0\.02 s for the dawn"):
            await kubelet.wait_until(bool, "the dawn", timeout=0.02)


@pytest.mark.kubelet(dra=False)
async def test_a_kubelet_without_dra_refuses_a_driver(async_kubelet):
    await async_kubelet.serve(Echo(), api="dra", wait=False)
    assert "DRAPlugin" in (await async_kubelet.wait_for_event("refused")).error


@pytest.mark.kubelet(wiping_delay=1000)
async def test_slices_stay_for_the_wiping_delay(async_kubelet):
    await (await async_kubelet.serve(Echo(), api="dra")).stop()
    await async_kubelet.wait_for_event("wipe-queued")
    await async_kubelet.advance(500)
    assert await async_kubelet.slices()
    await async_kubelet.advance(500)
    assert await async_kubelet.wait_for_slices(lambda slices: not slices) == []


async def test_device_nodes_are_looked_for_under_the_host_root(scratch):
    class Toy(Echo):
        def discover(self):
            yield nodeplug.Device("a", resource="foo", nodes=[nodeplug.DeviceNode("/dev/toy")])

    (scratch / "dev").mkdir()
    (scratch / "dev/toy").touch()
    async with Harness(host_root=scratch, timeout=SECONDS) as kubelet:
        await kubelet.serve(Toy(), api="dra")
        pod = await kubelet.run_pod(claims=[await kubelet.create_claim("example.ai")])
    assert (pod.env["ROOT"], pod.nodes[0].host_path) == (str(scratch), "/dev/toy")


async def test_serve_passes_its_keywords_on(async_kubelet, scratch):
    address = free_address()
    await async_kubelet.serve(Echo(), domain="other.io", host_root=scratch, listen=address)
    assert (await async_kubelet.run_pod({"other.io/foo": 1})).env["ROOT"] == str(scratch)
    assert "nodeplug_ready 1" in await scrape(address)


async def test_a_plugin_need_not_be_waited_for(async_kubelet):
    await async_kubelet.stop()  # so that it cannot become ready
    plugin = await async_kubelet.serve(Echo(), wait=False)
    await plugin.stop()
    await plugin.start(wait=False)
    await plugin.restart(wait=False)
    assert plugin.running
    with gives_up():
        await plugin.wait_ready(timeout=BRIEF)


async def test_a_command_gets_its_variables_and_can_be_given_up_on(async_kubelet):
    command = await async_kubelet.spawn("sh -c 'echo $A; exec sleep 600'", env={"A": "{node_name}"})
    assert await async_kubelet.wait_until(lambda: command.output) == "node-1\n"
    with gives_up():
        await command.wait(timeout=BRIEF)


async def test_each_wait_has_its_own_limit(async_kubelet):
    kubelet = async_kubelet
    for wait, arguments in [
        (kubelet.wait_until, [bool]),
        (kubelet.wait_for_event, ["registered"]),
        (kubelet.wait_for_resource, []),
        (kubelet.wait_for_driver, []),
        (kubelet.wait_for_slices, []),
        (kubelet.create_claim, ["example.ai"]),
        (kubelet.create_pod, [{FOO: 1}]),
        (kubelet.run_pod, [{FOO: 1}]),
    ]:
        with gives_up():
            await wait(*arguments, timeout=BRIEF)
    pod = await kubelet.run_pod()
    await kubelet.stop()
    for wait in (kubelet.restart_container, kubelet.retry_pod, kubelet.wait_for_pod):
        with gives_up():
            await wait(pod, timeout=BRIEF)
    with gives_up():
        await kubelet.run_pod(timeout=BRIEF)
    with gives_up():
        await kubelet.delete_pod(pod, timeout=BRIEF)
    await kubelet.delete_pod(pod, force=True, timeout=BRIEF)
    assert pod not in kubelet.pods
    with pytest.raises(WaitTimeout, match="for the dawn"):
        await kubelet.wait_until(bool, "the dawn", timeout=BRIEF)


async def test_waits_for_plugins_go_by_name_and_number(async_kubelet):
    kubelet = async_kubelet
    await kubelet.serve(Echo())
    await kubelet.serve(Echo(), api="dra", domain="other.io")
    assert (await kubelet.wait_for_resource(FOO, healthy=4)).name == FOO
    assert (await kubelet.wait_for_driver("other.io", devices=5)).name == "other.io"
    assert await kubelet.slices("other.io") and not await kubelet.slices("absent.io")
    for wait, keywords in [
        (kubelet.wait_for_resource, {"name": "absent.io/foo"}),
        (kubelet.wait_for_resource, {"healthy": 5}),
        (kubelet.wait_for_driver, {"name": "absent.io"}),
        (kubelet.wait_for_driver, {"devices": 6}),
        (kubelet.wait_for_slices, {"driver": "absent.io"}),
    ]:
        with gives_up():
            await wait(**keywords, timeout=BRIEF)


async def test_an_event_is_chosen_by_each_filter(async_kubelet):
    kubelet = async_kubelet
    await kubelet.serve(Echo())
    await kubelet.run_pod({FOO: 1})
    between = kubelet.mark()
    await kubelet.run_pod({BAR: 1})
    allocated = await kubelet.wait_for_event("reply", call="Allocate")
    assert (allocated.call, allocated.plugin, allocated.duration > 0) == ("Allocate", FOO, True)
    for filters in ({"plugin": BAR}, {"after": between}, {"where": lambda e: e.plugin == BAR}):
        assert (await kubelet.wait_for_event("reply", call="Allocate", **filters)).plugin == BAR


async def test_an_event_tells_all_of_a_failed_call(async_kubelet):
    await async_kubelet.serve(echo.NeedsAMode())
    with pytest.raises(PodError):
        await async_kubelet.run_pod({BAR: 1}, name="ours")
    failed = await async_kubelet.wait_for_event("reply", call="Allocate")
    assert failed.endpoint == async_kubelet.resources[BAR].endpoint
    assert (failed.code.name != "OK", "sets no mode" in failed.error) == (True, True)
    assert "bar-0" in str((await async_kubelet.wait_for_event("call", call="Allocate")).request)
    assert "bar-0" in str((await async_kubelet.wait_for_event("list", BAR)).response)
    assert (await async_kubelet.wait_for_event("pod")).message == "ours Pending"


def test_a_pod_made_by_hand_keeps_its_state():
    state = {"namespace": "x", "uid": "1", "phase": "Failed", "reason": "Why", "message": "how"}
    state |= {"deleted": True, "has_sandbox": True, "initialized": {"first"}}
    pod = Pod("ours", [Container("main")], **state)
    assert {name: getattr(pod, name) for name in state} == state


@pytest.mark.parametrize("method", ["create_pod", "run_pod"])
async def test_a_pod_is_as_it_was_asked_for(async_kubelet, method):
    kubelet = async_kubelet
    await kubelet.serve(Echo())
    await kubelet.serve(Echo(), api="dra", domain="other.io")
    claim = await kubelet.create_claim("other.io", name="mine", devices=["bar-0"])
    side = Container("side", {BAR: 1})
    make = getattr(kubelet, method)
    pod = await make({FOO: 1}, claims=[claim], containers=[side], name="ours", numa=[1])
    await kubelet.wait_for_pod(pod)
    assert (pod.name, claim.name) == ("ours", "mine")
    assert pod.devices == {FOO: ["foo-2"], "other.io": ["bar-0"]}
    assert pod.containers["side"].devices == {BAR: ["bar-0"]}
    with pytest.raises(PodError, match="UnexpectedAdmissionError"):
        await kubelet.wait_for_pod(await make({BAR: 1}, schedule=False))


async def test_containers_end_stay_and_restart_as_asked(async_kubelet):
    kubelet = async_kubelet
    spec = [Container("main"), Container("side", sidecar=True), Container("first", init=True)]
    pod = await kubelet.run_pod(containers=spec)

    def running():
        return [(name, state.running) for name, state in pod.containers.items()]

    assert running() == [("side", True), ("first", False), ("main", True)]
    await kubelet.stop()
    with gives_up():
        await kubelet.restart_container(pod, "side", timeout=BRIEF)
    assert running() == [("side", False), ("first", False), ("main", True)]


async def test_a_request_chooses_and_configures_its_devices(async_kubelet):
    kubelet = async_kubelet
    await kubelet.serve(Echo(), api="dra")
    configured = {"config": {"a": 1}, "class_config": {"b": 2}}
    high = {"count": 2, "where": lambda device: device.attributes.get("index", 0) > 1}
    claim = await kubelet.create_claim(Request("example.ai", name="pair", **high, **configured))
    env = (await kubelet.run_pod(containers=[Container("main", claims=[claim])])).env
    assert (env["REQUEST"], env["IDS"]) == ("pair", "foo-2,foo-3")
    assert (json.loads(env["CONFIG"])["a"], json.loads(env["CLASS_CONFIG"])) == (1, {"b": 2})
    taken = await kubelet.create_claim("example.ai", devices=["foo-3"], admin_access=True)
    assert [(r["device"], r["adminAccess"]) for r in taken.results] == [("foo-3", True)]
    with gives_up():
        await kubelet.create_claim("example.ai", capacity={"memory": 1}, timeout=BRIEF)


async def test_reserve_names_the_pod_in_the_claim(async_kubelet):
    await async_kubelet.serve(Echo(), api="dra")
    claim = await async_kubelet.create_claim("example.ai")
    await async_kubelet.reserve(claim, "ours", "1234")
    stored = await async_kubelet.api.get("ResourceClaim", claim.name)
    assert [(r["name"], r["uid"]) for r in stored["status"]["reservedFor"]] == [("ours", "1234")]


async def test_the_api_server_is_the_one_that_was_asked_for(scratch):
    async with EmbeddedApiServer(scratch, minor=32) as first:
        assert first.dra_versions == ("v1beta1",)
    async with EmbeddedApiServer(scratch, dra=False, identity=first.identity) as second:
        assert (second.dra_versions, second.url, second.token) == ((), first.url, first.token)


@pytest.mark.parametrize("on", [True, False])
async def test_a_gate_decides_whether_a_field_is_kept(scratch, on):
    device = {"name": "a", "taints": [{"key": "hot", "effect": "NoSchedule"}]}
    pool = {"name": "a", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "example.ai", "nodeName": "a", "pool": pool, "devices": [device]}
    async with EmbeddedApiServer(scratch, gates={"DRADeviceTaints": on}) as api:
        stored = await api.create("ResourceSlice", {"metadata": {"name": "a"}, "spec": spec})
    assert ("taints" in stored["spec"]["devices"][0]) == on


async def test_objects_are_chosen_by_namespace_field_and_label(async_kubelet):
    api, kind = async_kubelet.api, "ResourceClaim"
    spec = {"devices": {"requests": [{"name": "a", "exactly": {"deviceClassName": "a"}}]}}
    for namespace, name in ("xa", "xb", "xc", "yb"):
        metadata = {"name": name, "namespace": namespace, "labels": {"is": name}}
        await api.create(kind, {"metadata": metadata, "spec": spec})

    async def names(listing):
        objects = await asyncio.wait_for(listing, SECONDS)
        return sorted(each["metadata"]["namespace"] + each["metadata"]["name"] for each in objects)

    assert await api.get(kind, "a", "x")
    assert await names(api.list(kind, "y")) == ["yb"]
    assert await names(api.list(kind, labels="is=b")) == ["xb", "yb"]
    assert await names(api.list(kind, fields="metadata.name=c")) == ["xc"]
    assert await names(api.wait_for(kind, bool, fields="metadata.name=c")) == ["xc"]
    await api.delete(kind, "a", "x")
    await api.delete_collection(kind, "x", fields="metadata.name=b")
    assert await names(api.list(kind)) == ["xc", "yb"]


def test_an_api_error_keeps_what_it_is_told():
    error = ApiError(429, "busy", request="get a", reason="Slow", retry_after=2, fix="wait")
    assert (error.reason, error.retry_after) == ("Slow", 2)
    assert str(error) == "get a: busy (HTTP 429). Fix: wait"


def test_check_runs_as_it_is_told():
    report = check.run(
        echo.NEEDS_A_MODE,
        only=["start", "dra.prepare"],
        skip=["start.lists-devices"],
        kubernetes="1.33",
        claim={"mode": "fast"},
        expect=["example.ai"],
        isolate="none",
        timeout=SECONDS,
    )
    passed = {"start.registers": "pass", "dra.prepare": "pass"}
    assert {result.id: result.status for result in report.checks} == passed
    assert (report.kubernetes, report.isolation) == ("1.33", "none")


def test_check_furnishes_the_node_as_it_is_told(scratch):
    (objects := scratch / "objects.yaml").write_text(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}"
    )
    report = check.run(
        broken.command("dra_driver", "needs-settings"),
        only=["dra.prepare", "hardware.unplug"],
        isolate="none",
        timeout=8,
        hardware=check.Hardware(**broken.COMMANDS),
        objects=[objects],
        devices=["foo-3"],
        expect=[broken.DRIVER],
    )
    assert [result.detail for result in report.checks] == ["foo-3 prepared", "it withdrew foo-0"]


def test_check_waits_for_what_it_is_told_to_expect():
    def failures(timeout):
        plugin = broken.command("device_plugin")
        report = check.run(plugin, only="start", isolate="none", timeout=timeout, expect=["a.b/c"])
        return [result.detail for result in report.having("fail")]

    assert any("a.b/c offered nothing" in each for t in GROWING_TIMEOUTS for each in failures(t))


def test_check_waits_for_as_long_as_it_is_told():
    report = check.run(echo.SILENT, only=["start.registers"], timeout=0.25, isolate="none")
    assert "0.25 s" in report["start.registers"].detail


def test_a_strict_assertion_explains_a_warning():
    texts = {"expected": "No socket.", "why": "It misleads.", "fix": "Remove it.", "output": "bye"}
    warning = check.Result("a.b", "warn", "Is tidy", "It left a socket.", seconds=2, **texts)
    report = check.Report(("plugin",), "1.34", "none", (), (), (warning,), 3)
    report.assert_passed()
    with pytest.raises(AssertionError, match="It left a socket") as raised:
        report.assert_passed(strict=True)
    assert [text for text in texts.values() if text not in str(raised.value)] == []
    assert report["a.b"].seconds == 2
