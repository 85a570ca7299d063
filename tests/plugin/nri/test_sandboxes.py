"""`attach` and `detach` while the runtime and the driver are both there."""

import os
import re

import pytest

import nodeplug
from nodeplug._lib.wire.messages import nri_pb2
from nodeplug.kubelet import PodError, Request
from tests.plugin.nri.conftest import NAME, TIMEOUT, Wires, refuse


@pytest.mark.parametrize("state_change", [False, True], ids=["NRI 0.12", "NRI 0.11"])
async def test_a_pods_life(node, wires, plugin, state_change):
    node.nri.state_change = state_change
    claim = await node.create_claim(NAME, devices=["w1"])
    pod = await node.run_pod(claims=[claim], name="router")
    sandbox = wires.places["w1"]
    assert (sandbox.pod_name, sandbox.pod_namespace) == ("router", "default")
    assert (sandbox.pod_uid, sandbox.network_namespace) == (pod.uid, pod.network_namespace)
    await node.restart_container(pod)
    await node.restart()
    await plugin.wait_ready()
    seen = []
    wires.before["detach"] = lambda: seen.append(os.path.exists(sandbox.network_namespace))
    await node.delete_pod(pod)
    assert wires.hooks() == ["prepare", "attach", "detach", "unprepare"]
    assert len({allocation.id for _, allocation, _ in wires.calls}) == 1
    assert wires.calls[2][2] == sandbox and seen == [True]  # though the stop event names no path
    assert not wires.owners()
    assert not list((node.root / "plugins" / NAME / "attachments").iterdir())


async def test_each_request_of_each_claim_is_attached_and_admin_access_is_not(node, wires, plugin):
    double = await node.create_claim(Request(NAME, name="a"), Request(NAME, name="b"))
    single = await node.create_claim(NAME)
    await node.run_pod(claims=[double, single], name="router")
    assert wires.owners() == dict.fromkeys(["w0", "w1", "w2"], "router")
    admin = await node.create_claim(NAME, admin_access=True)
    await node.run_pod(claims=[admin], host_network=True)
    assert wires.hooks().count("attach") == 3


async def test_a_pod_on_the_hosts_network_is_refused_only_if_it_has_a_claim(node, wires, plugin):
    with pytest.raises(PodError, match=r"net\.test: the pod is on the host's network.*hostNetwork"):
        await node.run_pod(claims=[await node.create_claim(NAME)], host_network=True)
    assert node.pods[0].reason == "FailedCreatePodSandBox"
    await node.run_pod(host_network=True)
    assert wires.hooks() == ["prepare"]


async def test_a_namespace_out_of_sight_names_the_mount(node, wires, plugin, monkeypatch):
    monkeypatch.setattr(
        "nodeplug.kubelet.runtime.nri.PodSandbox._namespace", lambda _: str(node.root / "ns/x")
    )
    with pytest.raises(PodError, match=f"mount {node.root}/ns there.*HostToContainer"):
        await node.run_pod(claims=[await node.create_claim(NAME)])


async def test_a_failed_attach_fails_the_sandbox_and_undoes_all_its_claims(node, wires, plugin):
    claims = [await node.create_claim(NAME), await node.create_claim(NAME)]
    wires.before["attach"] = refuse
    with pytest.raises(PodError, match=r"no carrier\. Fix: plug it in"):
        await node.run_pod(claims=claims)
    assert wires.hooks()[2:] == ["attach", "attach", "detach", "detach"]
    assert not wires.owners()
    await node.retry_pod(node.pods[0])
    assert len(wires.owners()) == 2


async def test_a_slow_attach_is_undone_and_the_next_sandbox_gets_its_own(node, wires, plugin):
    wires.before["attach"] = wires.gate.wait
    pod = await node.create_pod(claims=[await node.create_claim(NAME, devices=["w0"])])
    await node.wait_until(lambda: "attach" in wires.hooks())
    await node.advance(0.75 * TIMEOUT)
    await node.wait_until(lambda: any(e.kind == "nri" and e.error for e in node.events))
    await node.advance(0.75 * TIMEOUT)  # the stop event may wait as long for the hook to return
    # The jump may also bring the kubelet's next try, whose error the pod then has instead.
    told = re.compile(r"attach hook timed out after.*on w0.*to prepare")
    await node.wait_until(lambda: any(told.search(e.error or "") for e in node.events))
    with pytest.raises(PodError, match="on w0"):
        await node.wait_for_pod(pod)
    assert node.nri.plugins == [NAME]
    wires.gate.set()
    await node.wait_until(lambda: "detach" in wires.hooks() and not wires.owners())
    await node.retry_pod(pod)
    assert wires.hooks() == ["prepare", "attach", "detach", "attach"]
    late, undone, fresh = (sandbox for _, _, sandbox in wires.calls[1:])
    assert late == undone and late.network_namespace != fresh.network_namespace
    assert wires.places["w0"] == fresh


async def test_attach_has_one_and_a_half_seconds_if_the_runtime_names_no_timeout(
    node, wires, monkeypatch
):
    silent = nri_pb2.ConfigureRequest()
    monkeypatch.setattr(nri_pb2, "ConfigureRequest", lambda **_: silent)
    await node.serve(wires, api="dra")
    wires.before["attach"] = wires.gate.wait
    pod = await node.create_pod(claims=[await node.create_claim(NAME)])
    await node.wait_until(lambda: "attach" in wires.hooks() or pod.reason)
    await node.advance(1.5)
    with pytest.raises(PodError, match="timed out"):
        await node.wait_for_pod(pod, timeout=10)


async def test_attach_goes_before_the_jobs_that_are_queued(node, wires, plugin):
    claims = [await node.create_claim(NAME, devices=[name]) for name in wires.places]
    wires.before["attach"] = refuse
    with pytest.raises(PodError):
        await node.run_pod(claims=claims[:1])
    scheduler = plugin._plugin.context.hooks.operations.scheduler
    wires.calls.clear()
    wires.before["prepare"] = wires.gate.wait
    await node.create_pod(claims=claims[1:])
    await node.wait_until(lambda: wires.calls and scheduler.queued == 1)
    node._sync_pod(node.pods[0])
    await node.wait_until(lambda: scheduler.queued == 2)
    wires.gate.set()
    await node.wait_for_pod(node.pods[0])
    assert wires.hooks()[:2] == ["prepare", "attach"]


async def test_a_failed_detach_is_repeated_and_holds_up_unprepare(node, wires, plugin):
    def refuse_again():
        wires.before["detach"] = refuse_again
        refuse()

    pod = await node.run_pod(claims=[await node.create_claim(NAME)])
    wires.before["detach"] = refuse_again
    with pytest.raises(PodError, match="no carrier"):
        await node.delete_pod(pod)
    assert "unprepare" not in wires.hooks()
    refuse_again = wires.before["detach"] = lambda: None
    await node.wait_until(lambda: not wires.owners())
    await node.delete_pod(pod)
    assert wires.hooks()[-2:] == ["detach", "unprepare"]


async def test_a_later_pod_of_a_shared_claim_gets_its_own_attach(node, wires, plugin):
    claim = await node.create_claim(NAME, devices=["w0"])
    first = await node.run_pod(claims=[claim], name="first")
    with pytest.raises(PodError, match="w0 is in another pod"):
        await node.run_pod(claims=[claim], name="second")
    assert wires.owners() == {"w0": "first"}
    await node.delete_pod(first)
    await node.retry_pod(node.pods[0])
    assert wires.owners() == {"w0": "second"} and wires.hooks().count("prepare") == 1


async def test_a_claim_of_a_pod_group_is_refused(node, wires, plugin):
    claim = await node.create_claim(NAME)
    body = await node.api.get("ResourceClaim", claim.name, claim.namespace)
    group = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g", "uid": "1"}
    body["status"]["reservedFor"] = [group]
    await node.api.update_status("ResourceClaim", body)
    with pytest.raises(PodError, match="reserved for a group"):
        await node.run_pod(claims=[claim])


async def test_an_attached_device_is_not_gone_but_an_unplugged_one_is(node, wires, plugin):
    def offered():
        return {device.id: device.healthy for device in plugin.snapshot.devices()}

    pod = await node.run_pod(claims=[await node.create_claim(NAME, devices=["w0"])])
    del wires.places["w2"]
    wires.rescan()
    await node.wait_until(lambda: "w2" not in offered())
    assert offered() == {"w0": True, "w1": True}
    await plugin.restart()
    assert offered() == {"w0": True, "w1": True}
    wires.before["unprepare"] = lambda: (wires.places.pop("w0"), wires.rescan())
    await node.delete_pod(pod)
    await node.wait_until(lambda: offered() == {"w1": True})


class Forgetful(nodeplug.NetworkDriver):
    name = NAME

    def discover(self):
        return [nodeplug.Device("w0", resource="wire")]


@pytest.mark.parametrize(
    ("driver", "api", "text"),
    [(Wires, "device-plugin", "serve it with --api dra"), (Forgetful, "dra", "no attach hook")],
)
async def test_a_driver_that_could_never_attach_does_not_start(node, driver, api, text):
    with pytest.raises(nodeplug.DriverError, match=text):
        await node.serve(driver(), api=api)


async def test_a_plain_drivers_own_attach_is_never_called(node):
    class Plain(nodeplug.Driver):
        name = NAME
        discover = Forgetful.discover
        attach = detach = "the author's own"

    await node.serve(Plain(), api="dra")
    pod = await node.run_pod(claims=[await node.create_claim(NAME)])
    assert (node.nri.plugins, pod.network_namespace) == ([], None)
