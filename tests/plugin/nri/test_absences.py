"""The runtime, the driver or the API server is away for a time."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

import nodeplug
from nodeplug._lib.kube.errors import ApiError
from nodeplug.kubelet import PodError
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.nri.attachments import AttachmentStore
from tests.plugin.nri.conftest import NAME, refuse

STORED = Path(__file__).with_name("stored") / "attachment-v1.json"


def late_attachments(plugin):
    lines = plugin._plugin.context.metrics.render().decode().splitlines()
    [line] = [line for line in lines if line.startswith("nodeplug_late_attachments_total")]
    return float(line.split()[1])


def attachment_files(node):
    return list((node.root / "plugins" / NAME / "attachments").glob("*.json"))


async def pod_without_its_wire(node, wires):
    """NRI is lost between `prepare` and the sandbox."""
    wires.before["attach"] = refuse
    with pytest.raises(PodError):
        await node.run_pod(claims=[await node.create_claim(NAME, devices=["w0"])], name="early")
    await node.nri.stop()
    pod = await node.retry_pod(node.pods[0])
    assert not wires.owners()
    wires.calls.clear()
    return pod


async def test_prepare_waits_for_nri(node, wires, plugin):
    await node.nri.stop()
    await node.wait_until(lambda: "with NRI on" in plugin.status.reason)
    assert str(node.nri.socket) in plugin.status.reason
    pod = await node.create_pod(claims=[await node.create_claim(NAME)])
    await node.wait_until(lambda: node.pending_calls)
    await node.nri.start()
    await node.wait_for_pod(pod)
    assert wires.hooks() == ["prepare", "attach"] and late_attachments(plugin) == 0
    await plugin.wait_ready()


async def test_prepare_fails_if_nri_is_lost_meanwhile_and_stays_away(node, wires):
    wires.timeouts = nodeplug.Timeouts()
    plugin = await node.serve(wires, api="dra")
    wires.before["prepare"] = wires.gate.wait
    pod = await node.create_pod(claims=[await node.create_claim(NAME)])
    await node.wait_until(lambda: wires.calls)
    await node.nri.stop()
    await node.wait_until(lambda: not plugin.status.ready)
    wires.gate.set()
    await node.wait_until(lambda: not plugin._plugin.context.hooks.operations._operations)
    await node.advance(wires.timeouts.dra)
    with pytest.raises(PodError, match="would start without its network devices"):
        await node.wait_for_pod(pod)


async def test_a_pod_that_was_missed_is_attached_late_and_reported(node, wires, plugin, caplog):
    pod = await pod_without_its_wire(node, wires)
    wires.before["attach"] = refuse  # and it is tried again
    await node.nri.start()
    await node.wait_until(lambda: late_attachments(plugin) == 1)
    assert wires.hooks() == ["attach", "detach", "attach"]
    assert wires.places["w0"].network_namespace == pod.network_namespace
    assert "pod default/early runs without its network devices: no carrier" in caplog.text
    assert "pod default/early started without its network devices" in caplog.text


async def test_a_sandbox_that_is_in_neither_the_list_nor_an_event(node, wires, plugin):
    """containerd tells its plugins of a sandbox a moment before it would list it."""
    pod = await pod_without_its_wire(node, wires)
    unlisted = node.nri._sandboxes.pop(pod.uid)
    await node.nri.start()
    await node.wait_until(lambda: node.nri.plugins)
    node.nri._sandboxes[pod.uid] = unlisted
    await node.wait_until(lambda: late_attachments(plugin) == 1, timeout=20)
    await node.wait_until(lambda: node.nri.plugins == [NAME])
    await node.delete_pod(pod)
    assert wires.hooks() == ["attach", "detach", "unprepare"]


async def test_cdi_being_off_matters_only_once_a_claim_needs_it(node, wires, caplog):
    node.runtime.cdi = False
    plugin = await node.serve(wires, api="dra")
    await node.run_pod(claims=[await node.create_claim(NAME)])
    assert "CDI" not in caplog.text
    wires.prepare = lambda allocation: nodeplug.Edits(env={"A": "1"})
    with pytest.raises(PodError, match="CDI is off"):
        await node.run_pod(claims=[await node.create_claim(NAME)])
    assert "CDI is off" in plugin.status.reason


async def test_a_long_list_of_sandboxes_comes_in_parts(node, wires, plugin, monkeypatch):
    monkeypatch.setattr("nodeplug.kubelet.runtime.nri._PODS_PER_MESSAGE", 1)
    await pod_without_its_wire(node, wires)
    await node.run_pod()
    await node.nri.start()
    await node.wait_until(lambda: wires.owners() == {"w0": "early"})


async def test_a_restart_repeats_nothing_and_detaches_what_ended_meanwhile(node, wires, plugin):
    claims = [await node.create_claim(NAME, devices=[name]) for name in ("w0", "w1")]
    await node.run_pod(claims=claims[:1], name="stays")
    leaves = await node.run_pod(claims=claims[1:], name="leaves")
    sandbox = wires.places["w1"]
    await plugin.stop()
    await node.nri.stop_sandbox(leaves)
    wires.calls.clear()
    await plugin.start()
    await node.wait_until(lambda: len(attachment_files(node)) == 1)
    await node.delete_pod(leaves)
    assert wires.hooks() == ["detach", "unprepare"] and wires.calls[0][2] == sandbox
    assert wires.owners() == {"w0": "stays"} and late_attachments(plugin) == 0


async def test_unprepare_detaches_first_and_needs_no_nri(node, wires, plugin):
    pod = await node.run_pod(claims=[await node.create_claim(NAME)])
    await node.nri.stop()
    await node.delete_pod(pod)
    assert wires.hooks() == ["prepare", "attach", "detach", "unprepare"]


async def test_an_attach_that_a_crash_cut_short_is_undone_and_repeated(node, wires, plugin):
    seen = []
    wires.before["attach"] = lambda: seen.append(attachment_files(node)[0].read_bytes())
    await node.run_pod(claims=[await node.create_claim(NAME)])
    await plugin.stop()
    attachment_files(node)[0].write_bytes(seen[0])
    await plugin.start()
    await node.wait_until(lambda: late_attachments(plugin) == 1)
    assert wires.hooks() == ["prepare", "attach", "detach", "attach"]


async def test_after_a_reboot_the_new_sandbox_is_attached(node, wires, plugin):
    pod = await node.run_pod(claims=[await node.create_claim(NAME, devices=["w0"])])
    old = wires.places["w0"]
    await node.reboot()
    await node.wait_for_pod(pod)
    assert wires.places["w0"].network_namespace == pod.network_namespace != old.network_namespace
    assert sorted(wires.hooks()[2:]) == ["attach", "detach", "prepare"]


async def test_two_instances_attach_once(node, wires, plugin):
    await node.serve(wires, api="dra")
    await node.wait_until(lambda: node.nri.plugins == [NAME, NAME])
    pod = await node.run_pod(claims=[await node.create_claim(NAME)])
    await node.delete_pod(pod)
    assert wires.hooks() == ["prepare", "attach", "detach", "unprepare"]


async def test_without_the_api_server_no_pod_is_failed_and_a_sharer_is_attached_late(
    node, wires, plugin, monkeypatch
):
    async def fail(*arguments):
        raise ApiError(503, "down", request="GET claim")

    claim = await node.create_claim(NAME, devices=["w0"])
    first = await node.run_pod(claims=[claim])
    await node.nri.stop_sandbox(first)
    with monkeypatch.context() as patched:
        patched.setattr(Cluster, "claim", fail)
        await node.run_pod()
        await node.run_pod(claims=[claim], name="second")
        assert not wires.owners()
    await node.wait_until(lambda: wires.owners() == {"w0": "second"})


async def test_a_runtime_that_talks_nonsense_is_dialled_again(node, wires, caplog):
    async def babble(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        await reader.read()
        writer.close()

    await node.nri.stop()
    async with await asyncio.start_unix_server(babble, node.nri.socket):
        plugin = await node.serve(wires, api="dra", wait=False)
        await node.wait_until(lambda: "a frame has" in caplog.text)
    await node.nri.start()
    await plugin.wait_ready()


@pytest.mark.parametrize("way", ["flag", "variable"])
async def test_the_command_is_told_of_the_socket(node, way):
    arguments = node.serve_arguments
    variable = {"NODEPLUG_NRI_SOCKET": node.root / "elsewhere"}
    if way == "variable":
        arguments, variable = [each for each in arguments if "--nri-socket" not in each], {}
    command = [sys.executable, "-m", "nodeplug", "serve", "tests.plugin.nri.conftest:Wires"]
    await node.spawn([*command, "--api=dra", *arguments], env=variable)
    await node.wait_until(lambda: node.nri.plugins == [NAME])


def test_the_stored_attachment_opens_and_is_written_the_same(scratch):
    (scratch / "attachments").mkdir()
    (scratch / "attachments/a.json").write_text(
        json.dumps(json.loads(STORED.read_text()) | {"x": 1})
    )
    store = AttachmentStore(scratch)
    [attachment] = store.read_all()
    assert attachment.sandbox.restore().network_namespace.startswith("/var/run/netns/cni-")
    store.write(attachment)
    assert (scratch / "attachments/f8af5b806fda1605.json").read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize(
    "damage", [(b'"state"', b'"'), (b'"version":1', b'"version":2'), (b"6f1c", b"../")]
)
def test_a_damaged_attachment_is_set_aside_and_reported(scratch, caplog, damage):
    (scratch / "attachments").mkdir()
    (scratch / "attachments/a.json").write_bytes(STORED.read_bytes().replace(*damage))
    assert AttachmentStore(scratch).read_all() == []
    assert (scratch / "attachments/a.damaged").exists() and "check the node's links" in caplog.text
