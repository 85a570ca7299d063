"""Two instances of a driver in a rolling update, on a real node with slow hardware."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL, SIGTERM

import pytest

from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import RpcError
from nodeplug._lib.wire.messages import dra_pb2
from tests.e2e.dra_support import leftovers
from tests.e2e.slow_support import SCALE, report, slow
from tools.cluster import wait_for
from tools.slow_hardware import PATIENCE

pytestmark = pytest.mark.timeout(600)


@contextlib.contextmanager
def pods_coming_and_going(hardware):
    """Yields a function that waits until one more has come and gone."""
    done, finished = threading.Event(), []

    def churn():
        while not done.is_set():
            pod = hardware.start_pod()
            hardware.wait_running([pod])
            hardware.remove(pod)
            finished.append(pod)

    def another():
        count = len(finished)
        wait_for(lambda: finished[count:] or any(lane.done() for lane in lanes), "a pod", PATIENCE)

    with ThreadPoolExecutor() as pool:
        lanes = [pool.submit(churn) for _ in range(2)]
        try:
            yield another
        finally:
            done.set()
            for hold in (hardware.directory / "holds").iterdir():
                hold.unlink()
        for lane in lanes:
            lane.result()
    report(hardware, f"{len(finished)} other pods came and went")
    assert hardware.runs("unprepare").keys() == hardware.runs("prepare").keys()
    assert leftovers(hardware.cluster, hardware.name) == []


def hold_a_prepare(hardware):
    pod = hardware.new_name()
    hardware.hold(f"prepare-{pod}.device")
    hardware.start_pod(name=pod)
    hardware.wait_begun("prepare", f"{pod}.device")
    return pod


def history(hardware, subject, old):
    return [
        f"{'old' if entry.pid == old.process.pid else 'new'} {entry.hook} {entry.event}"
        for entry in hardware.journal(subject=subject)
    ]


async def assert_unprepare_waits(socket, claim):
    reference = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
    request = dra_pb2.NodeUnprepareResourcesRequest(claims=[reference])
    async with RpcClient(socket) as client:
        with pytest.raises(RpcError, match="DeadlineExceeded"):
            await client.call(methods.UNPREPARE["v1.DRAPlugin"], request, timeout=10 * SCALE)


@pytest.mark.parametrize("ending", ["returns", "is-terminated"])
def test_an_update_does_not_unprepare_beside_the_old_instances_prepare(cluster, ending):
    def sockets():
        return set(cluster.kubelet_root.glob("plugins_registry/update-*.sock"))

    hardware = slow(cluster, f"update-{ending}", "dra", prepare=1)
    old = hardware.serve(scale=1)  # its prepare is to end in time, on any machine
    old_sockets = sockets()
    with pods_coming_and_going(hardware) as another_pod:
        pod = hold_a_prepare(hardware)
        hardware.serve()
        [socket] = sockets() - old_sockets
        claim = cluster.get("ResourceClaim", pod)
        cluster.delete("Pod", pod, wait=False)
        # The kubelet waits for its prepare call before it unprepares, so call ahead of it.
        asyncio.run(assert_unprepare_waits(socket, claim))
        if ending == "returns":
            hardware.let_go(f"prepare-{pod}.device")
        else:
            old.process.stop(SIGTERM)
        hardware.remove(pod)
        another_pod()
        if ending == "returns":
            assert old.process.stop() == 0
    assert history(hardware, f"{pod}.device", old) == [
        "old prepare begins",
        *["old prepare ends"] * (ending == "returns"),
        "new unprepare begins",
        "new unprepare ends",
    ]


def test_an_instance_carries_on_from_the_records_of_one_that_was_killed(cluster):
    hardware = slow(cluster, "killed", "dra")
    first = hardware.serve(scale=1)
    whole, half = hardware.start_pod(), hardware.new_name()
    hardware.wait_running([whole])
    hardware.hold(f"prepare-{half}.b")
    hardware.start_pod(name=half, requests="ab")
    hardware.wait_begun("prepare", f"{half}.b")
    first.process.stop(SIGKILL)
    hardware.let_go(f"prepare-{half}.b")
    [spec] = cluster.cdi_directory.glob(f"*{hardware.name}*")
    written = spec.read_text()
    spec.unlink()

    second = hardware.serve(scale=1)
    wait_for(spec.exists, "the spec to be restored from the record")
    assert spec.read_text() == written
    hardware.wait_running([half])
    assert cluster.exec(half, "echo $PREPARED_a $PREPARED_b") == "yes yes\n"
    hardware.remove(whole, half)

    undone = ["new unprepare begins", "new unprepare ends"]
    begun = "old prepare begins"
    again = ["new prepare begins", "new prepare ends"]
    ended = "old prepare ends"
    assert history(hardware, f"{whole}.device", first) == [begun, ended, *undone]
    assert history(hardware, f"{half}.b", first) == [begun, *again, *undone]
    assert list(hardware.runs("reset").values()) == [1, 1, 1]
    assert "damaged" not in second.process.log()
    assert leftovers(cluster, hardware.name) == []
