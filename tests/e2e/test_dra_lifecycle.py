"""Registration, slices and claims through refusals, restarts, crashes and updates."""

import asyncio
import contextlib
import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

import pytest

from nodeplug._lib.kube.client import ApiClient
from tests.e2e.dra_support import ROOT, Puppet, hurry, leftovers, start_pod_without_health
from tools.cluster import Served, wait_for
from tools.cluster.workloads import devices_in

PREPARE_STEPS = 10  # around three writes of the record and one of the spec, and in two hooks
UNPREPARE_STEPS = 7


def pool_size(slices):
    """The number of devices, if the slices are one complete pool with nothing left over."""
    pools = {
        (s["spec"]["pool"]["generation"], s["spec"]["pool"]["resourceSliceCount"]) for s in slices
    }
    names = [device["name"] for device in devices_in(slices)]
    complete = [count for _, count in pools] == [len(slices)] and len(set(names)) == len(names)
    return len(names) if complete else None


def phase(cluster, pod):
    return cluster.get("Pod", pod)["status"]["phase"]


@pytest.mark.cluster("1.29", "1.32-dra-off")
def test_a_kubelet_without_the_gate_is_explained_once(cluster):
    served = Served(cluster, ROOT / "examples/foo.py")
    wait_for(lambda: cluster.kubelet.log().count("no handler registered") >= 4, "refusals")
    status, reason = served.probe("/ready")
    assert status == 503
    assert "no handler registered for plugin type: DRAPlugin" in reason
    assert "DynamicResourceAllocation" in reason.partition("refused")[2].partition("Fix:")[2]
    assert served.probe("/health")[0] == 200
    if cluster.profile.minor < 32:
        wait_for(lambda: "needs Kubernetes 1.32 or newer" in served.probe("/ready")[1], "the cause")
        assert served.process.log().count("needs Kubernetes 1.32 or newer") == 1
    else:
        wait_for(lambda: not cluster.slices(), "the slices to be withdrawn")
    assert served.process.log().count("the kubelet refused") == 1


def test_a_killed_driver_keeps_its_slices_for_30_seconds(cluster):
    late, prompt = Puppet(cluster, "late.example.com"), Puppet(cluster, "prompt.example.com")
    servers = [puppet.serve() for puppet in (prompt, late)]
    for served in servers:
        served.wait_ready()
    uids = prompt.uids()
    servers[0].process.stop(SIGKILL)
    killed = time.monotonic()  # after the other, whose wipe would so come first
    servers[1].process.stop(SIGKILL)
    wait_for(lambda: time.monotonic() > killed + 10, "a third of the delay")
    servers[0].process.start()
    wait_for(lambda: not late.slices(), "the wipe")
    print(f"wiped after {time.monotonic() - killed:.1f} s")
    assert time.monotonic() - killed > 29
    assert prompt.uids() == uids
    cluster.claim("late", late.name)
    waiting = cluster.start_pod("true", claims=["late"])
    servers[1].process.start()
    cluster.wait_pod(waiting, "Succeeded")
    assert "FailedPrepare" not in str(cluster.events(waiting))
    assert pool_size(late.slices()) == 1
    assert len(list((cluster.kubelet_root / "plugins_registry").glob("*.sock"))) == 2


@pytest.mark.cluster("1.32", "1.34")
async def test_slices_return_after_a_kubelet_restart(cluster):
    puppet = Puppet(cluster)
    puppet.serve().wait_ready()
    async with ApiClient.load(cluster.kubeconfig) as client, asyncio.timeout(100):
        slices = client.collection(cluster.dra_api, "resourceslices")
        events = slices.watch((await slices.list()).version)
        async with contextlib.aclosing(events):
            for _ in range(3):
                restart = asyncio.create_task(asyncio.to_thread(cluster.kubelet.restart))
                seen = {}
                while "ADDED" not in seen:
                    kind, _ = await anext(events)
                    seen[kind] = time.monotonic()
                print(f"restored {1000 * (seen['ADDED'] - seen['DELETED']):.0f} ms after the wipe")
                await restart
    assert pool_size(puppet.slices()) == 1
    cluster.wait_schedulable()


def test_slices_follow_the_devices_through_an_api_server_restart(cluster):
    puppet = Puppet(cluster, count=2)
    served = puppet.serve().wait_ready()
    cluster.apiserver.stop(SIGKILL)
    wait_for(lambda: "cannot reach" in served.probe("/ready")[1], "the outage to show")
    assert served.probe("/health")[0] == 200
    puppet.put("count", 3)
    cluster.apiserver.start()
    wait_for(lambda: pool_size(puppet.slices()) == 3, "the change")
    served.wait_ready()
    cluster.delete("ResourceSlice", puppet.slices()[0]["metadata"]["name"])
    wait_for(lambda: pool_size(puppet.slices()) == 3, "the slice to return")


def test_pools_grow_and_shrink_and_rescans_write_nothing(cluster):
    puppet = Puppet(cluster, count=129)
    served = puppet.serve().wait_ready()
    assert (pool_size(puppet.slices()), len(puppet.slices())) == (129, 2)
    puppet.put("count", 1000)
    wait_for(lambda: pool_size(puppet.slices()) == 1000, "1,000 devices")
    before = puppet.slices()
    assert len(before) == 8
    assert {s["metadata"]["ownerReferences"][0]["uid"] for s in before} == {
        cluster.get("Node", cluster.node)["metadata"]["uid"]
    }
    selector = {"cel": {"expression": f'device.attributes["{puppet.name}"].id == "d-999"'}}
    cluster.claim("last", puppet.name, selectors=[selector])
    assert cluster.run_pod("echo /dev/puppet*", claims=["last"]) == "/dev/puppet999\n"

    served.process.restart()  # so that it compares with what the API server made of our slices
    served.wait_ready()
    for _ in range(50):
        scans = len(puppet.lines("scans"))
        puppet.put("count", 1000)
        wait_for(lambda scans=scans: len(puppet.lines("scans")) > scans, "a rescan")
    assert "nodeplug_slice_writes_total{" not in served.probe("/metrics")[1]
    assert puppet.slices() == before

    puppet.put("count", 5)
    wait_for(lambda: pool_size(puppet.slices()) == 5, "5 devices")
    assert len(puppet.slices()) == 1


@pytest.mark.timeout(300)
def test_a_crash_at_any_step_loses_no_claim_and_leaks_none(cluster):
    def crash_at(step):
        puppet = Puppet(cluster, f"crash-{step}.example.com")
        served = puppet.serve().wait_ready()
        cluster.claim(f"c{step}", puppet.name)

        def revive():
            assert served.process.wait() == -SIGKILL
            served.process.start()
            served.wait_ready()

        puppet.put("crash", step)
        pod = cluster.start_pod(name=f"crash-{step}", claims=[f"c{step}"])
        revive()
        hurry(cluster, pod, lambda: phase(cluster, pod) == "Running", "the pod to start")
        assert cluster.exec(pod, "echo $BOOT /dev/puppet*") == "first /dev/puppet0\n"
        if step <= UNPREPARE_STEPS:
            puppet.put("crash", step)
            cluster.delete("Pod", pod, wait=False)
            revive()
        cluster.delete("Pod", pod)
        assert leftovers(cluster, puppet.name) == []
        served.process.stop()
        return " ".join(puppet.hooks())

    with ThreadPoolExecutor(5) as pool:
        histories = list(pool.map(crash_at, range(1, PREPARE_STEPS + 1)))
    for history in histories:
        order = [hook for hook, _ in itertools.groupby(history.split())]
        assert order == ["reset", "prepare", "unprepare"]
    # A hook repeats exactly if the crash came between it and the record of its success.
    assert [h.count("reset") for h in histories] == [1, 1, 2, 2, 1, 1, 1, 1, 1, 1]
    assert [h.count(" prepare") for h in histories] == [1, 1, 1, 1, 1, 2, 2, 1, 1, 1]
    # A claim that the kubelet still has is owed an `unprepare`, also once its record has gone.
    assert [h.count("unprepare") for h in histories] == [1, 1, 1, 1, 2, 2, 2, 1, 1, 1]


def test_a_reboot_prepares_again(cluster):
    puppet = Puppet(cluster)
    served = puppet.serve().wait_ready()
    cluster.claim("kept", puppet.name)
    pod = start_pod_without_health(cluster, "kept", restartPolicy="Always")
    cluster.wait_pod(pod)

    served.process.stop(SIGKILL)
    cluster.kubelet.stop(SIGKILL)
    tasks = ["ctr", "--namespace=k8s.io", "tasks"]
    for task in subprocess.check_output([*tasks, "list", "--quiet"], text=True).split():
        subprocess.run([*tasks, "kill", "--signal=KILL", task], check=False)
    for spec in cluster.cdi_directory.iterdir():
        spec.unlink()
    puppet.put("boot", "second")
    served.process.start()
    cluster.kubelet.start()

    def restarted():
        (container,) = cluster.get("Pod", pod)["status"]["containerStatuses"]
        return container["restartCount"] and "running" in container["state"]

    hurry(cluster, pod, restarted, "the container to run again")
    assert cluster.exec(pod, "echo $BOOT /dev/puppet*") == "second /dev/puppet0\n"
    cluster.delete("Pod", pod)
    assert puppet.hooks() == ["reset", "prepare", "prepare", "unprepare"]
    assert leftovers(cluster, puppet.name) == []


@pytest.mark.cluster("1.33", "1.34")
def test_a_rolling_update_fails_no_pod_and_deletes_no_slice(cluster):
    puppet = Puppet(cluster, count=4)
    old = puppet.serve().wait_ready()
    uids = puppet.uids()
    cluster.claim("long", puppet.name)
    long_lived = cluster.start_pod(claims=["long"])
    cluster.wait_pod(long_lived)
    done, finished = threading.Event(), []

    def churn(lane):
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            name = f"rolling-{lane}-{number}"
            cluster.claim(name, puppet.name)
            assert cluster.run_pod("echo $BOOT", name=name, claims=[name]) == "first\n"
            finished.append(name)

    def another_pod():
        count = len(finished)
        wait_for(lambda: len(finished) > count, "another pod")

    with ThreadPoolExecutor() as pool:
        lanes = [pool.submit(churn, lane) for lane in range(3)]
        try:
            for _ in range(2):
                new = puppet.serve().wait_ready()
                another_pod()
                assert old.process.stop() == 0
                old = new
                another_pod()
        finally:
            done.set()
        for lane in lanes:
            lane.result()
    cluster.delete("Pod", long_lived)
    print(f"{len(finished)} pods came and went")
    assert [e for pod in finished for e in cluster.events(pod) if "FailedPrepare" in e] == []
    assert puppet.uids() == uids
    assert leftovers(cluster, puppet.name) == []
    assert puppet.hooks().count("prepare") == puppet.hooks().count("unprepare") == len(finished) + 1


@pytest.mark.cluster("1.32")
def test_the_remaining_instance_registers_again_with_kubelet_1_32(cluster):
    puppet = Puppet(cluster)
    old = puppet.serve().wait_ready()
    new = puppet.serve().wait_ready()
    old.process.stop()
    wait_for(lambda: new.process.log().count("registered with") == 2, "a second registration")
    cluster.claim("after", puppet.name)
    assert cluster.run_pod("echo $BOOT", claims=["after"]) == "first\n"


@pytest.mark.cluster("1.33")
def test_the_older_instance_serves_when_the_newer_is_killed(cluster):
    puppet = Puppet(cluster)
    puppet.serve().wait_ready()
    puppet.serve().wait_ready().process.stop(SIGKILL)
    wait_for(lambda: len(list(cluster.kubelet_root.glob("plugins_registry/*"))) == 1, "its removal")
    cluster.claim("after", puppet.name)
    pod = cluster.start_pod(claims=["after"])
    hurry(cluster, pod, lambda: phase(cluster, pod) == "Running", "the pod to start")
