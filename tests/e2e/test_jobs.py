"""Slow and hung hardware on a real node."""

import time

import pytest

from nodeplug import Timeouts
from tests.e2e.needs import FULL_SIZE
from tests.e2e.slow_support import SCALE, report, slow
from tools.cluster import wait_for
from tools.slow_hardware import PATIENCE, call_failed, phases

PRE_START = Timeouts().pre_start * SCALE
STUCK = Timeouts().stuck * SCALE
NODE_STATUS_PERIOD = 0.5  # the test cluster's
REPORTING_DELAY = 0.5  # from the kubelet's rejecting a pod to a test's seeing it
EIGHT_ONCE = {f"d-{index}": 1 for index in range(8)}

pytestmark = pytest.mark.timeout(600)


def listed(seconds):
    return ", ".join(f"{value:.1f}" for value in sorted(seconds)) + " s"


def pause_until(moment):
    """For the pace of a scenario, not to wait for a state."""
    time.sleep(max(0, moment - time.monotonic()))


@pytest.mark.parametrize("parallel_hooks", [1, 8])
def test_no_pod_is_rejected_behind_the_resets_of_others(cluster, parallel_hooks):
    label = f"arrivals-{parallel_hooks}"
    hardware = slow(cluster, label, "device-plugin", parallel_hooks=parallel_hooks, reset=10)
    hardware.serve()
    began, pods = time.monotonic(), []
    for index in range(8):
        pause_until(began + 2 * index * SCALE)
        pods.append(hardware.start_pod())
    seconds = hardware.wait_running(pods, began)
    report(hardware, f"none rejected; the last pod ran after {max(seconds.values()):.1f} s")
    assert hardware.runs("reset") == EIGHT_ONCE
    assert hardware.runs("prepare") == dict.fromkeys(EIGHT_ONCE, 2)  # again after the reset
    assert (hardware.most_at_once() == 1) == (parallel_hooks == 1)


def test_a_reset_that_outlasts_the_call_runs_once_and_its_pod_starts(cluster):
    hardware = slow(cluster, "long-reset", "device-plugin", devices=1, reset=35)
    hardware.serve()
    pod = hardware.start_pod()
    seconds = hardware.wait_running([pod])
    report(hardware, f"the pod ran after {listed(seconds.values())}")
    assert [entry.event for entry in hardware.journal(hook="reset")] == ["begins", "ends"]
    wait_for(lambda: call_failed(cluster, pod), "the event of the call that gave up")


def test_a_pod_whose_reset_is_slow_outlasts_a_restart_of_the_kubelet(cluster):
    hardware = slow(cluster, "readmitted", "device-plugin", devices=2)
    served = hardware.serve(scale=SCALE * 2)  # so that the hook is not stuck by the restart
    hardware.hold("reset")
    pod = hardware.start_pod()
    served.process.wait_log("1 withheld")
    cluster.wait_allocatable(hardware.resource, 1)  # the one that the pod holds
    before = len(cluster.kubelet.log())
    cluster.kubelet.restart()
    wait_for(lambda: "SyncLoop ADD" in cluster.kubelet.log()[before:], "its admission")
    cluster.run_pod("true")  # admitted after it
    hardware.let_go("reset")
    hardware.wait_running([pod])
    assert list(hardware.runs("reset").values()) == [1]


def start_side_by_side(hardware, pods, devices_each):
    """Seconds until all run. No reset ends before all eight have begun."""
    earlier = len(hardware.journal("begins", "reset"))
    hardware.hold("reset")
    began = time.monotonic()
    names = [hardware.start_pod(count=devices_each) for _ in range(pods)]
    hardware.wait_begun("reset", count=earlier + 8)
    hardware.let_go("reset")
    seconds = max(hardware.wait_running(names, began).values())
    assert len(hardware.journal("ends", "reset")) == earlier + 8
    assert sorted(hardware.devices_of(names[0])) in (
        [sorted(EIGHT_ONCE)] if pods == 1 else [[device] for device in EIGHT_ONCE]
    )
    hardware.remove(*names)
    return seconds


def test_eight_devices_are_reset_at_once_for_eight_pods_or_for_one(cluster):
    hardware = slow(cluster, "side-by-side", "dra", parallel_hooks=8, reset=10)
    hardware.serve()
    eight_pods = start_side_by_side(hardware, pods=8, devices_each=1)
    one_pod = start_side_by_side(hardware, pods=1, devices_each=8)
    report(
        hardware, f"8 pods ran after {eight_pods:.1f} s, one with 8 devices after {one_pod:.1f} s"
    )
    if FULL_SIZE:
        assert eight_pods <= 16
        assert one_pod <= eight_pods + 1  # the kubelet looks at containers once a second


def test_claims_in_a_queue_finish_one_by_one_and_no_hook_runs_twice(cluster):
    hardware = slow(cluster, "queue", "dra", reset=10)
    hardware.serve()
    began = time.monotonic()
    pods = [hardware.start_pod() for _ in range(8)]
    seconds = hardware.wait_running(pods, began)
    first_call = [pod for pod in pods if not call_failed(cluster, pod)]
    report(hardware, f"{len(first_call)} ran after the first call; all: {listed(seconds.values())}")
    assert len(first_call) >= 3
    assert len(first_call) < 8, "the queue was meant to outlast a call"
    assert hardware.runs("reset") == EIGHT_ONCE
    assert hardware.runs("prepare") == {f"{pod}.device": 1 for pod in pods}
    assert [entry.hook for entry in hardware.journal("begins")] == ["reset", "prepare"] * 8
    assert hardware.most_at_once() == 1


def test_requests_that_together_outlast_the_call_start_their_pod(cluster):
    hardware = slow(cluster, "three-parts", "dra", prepare=20)
    hardware.serve()
    pod = hardware.start_pod(requests="abc")
    seconds = hardware.wait_running([pod])
    report(hardware, f"the pod ran after {listed(seconds.values())}")
    assert hardware.runs("prepare") == {f"{pod}.{request}": 1 for request in "abc"}
    assert cluster.exec(pod, "echo $PREPARED_a $PREPARED_b $PREPARED_c") == "yes yes yes\n"
    wait_for(lambda: call_failed(cluster, pod), "the event of the call that gave up")


def hang_one_device(hardware):
    """A pod whose reset never ends, and the journal's entry of that reset."""
    hardware.hold("reset")
    victim = hardware.start_pod()
    hung = hardware.wait_begun("reset")
    hardware.hold(f"reset-{hung.subject}")
    hardware.let_go("reset")
    return victim, hung


def restart_once_stuck(served, hung):
    """As the kubelet would restart its container. Returns the seconds from the hang to the exit."""
    assert served.process.wait(PATIENCE) != 0
    seconds = time.monotonic() - hung.at
    assert seconds >= STUCK - 1
    served.process.start()
    return seconds


def assert_the_other_three_work(hardware, pods, hung):
    hardware.wait_running(pods)
    given = sorted(device for pod in pods for device in hardware.devices_of(pod))
    assert given == sorted({"d-0", "d-1", "d-2", "d-3"} - {hung.subject})
    assert hardware.runs("reset")[hung.subject] == 1, "the new process walked into it again"


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_other_devices_serve_pods_while_one_hangs(cluster, api):
    hardware = slow(cluster, f"hang-{api}", api, devices=4, parallel_hooks=4, reset=10)
    served = hardware.serve()
    victim, hung = hang_one_device(hardware)

    def stuck():
        return time.monotonic() > hung.at + STUCK

    def outcome(pod):
        """Nothing is asked of a pod that meets the restart."""
        phase, failed = phases(cluster)[pod], call_failed(cluster, pod)
        if stuck():
            return "restart"
        assert phase != "Failed" and not failed, cluster.describe_pod(pod)
        return phase == "Succeeded" and phase

    took, since_slow = [], 0
    while not stuck():
        if is_slow := call_failed(cluster, victim) or victim not in phases(cluster):
            cluster.delete("Pod", victim, wait=False)  # as its owner would; the device is then free
        began, pod = time.monotonic(), hardware.start_pod("true")
        if wait_for(lambda pod=pod: outcome(pod), f"pod {pod}", PATIENCE) == "Succeeded":
            took.append(time.monotonic() - began)
            since_slow += is_slow
    exited = restart_once_stuck(served, hung)
    hardware.remove(pod)
    assert since_slow, "no pod was served beside the slow hook"

    if api == "device-plugin":
        hardware.remove(victim)
        served.wait_ready()  # the Node may still show the three of the last process
        cluster.wait_allocatable(hardware.resource, 3)
    assert_the_other_three_work(hardware, [hardware.start_pod() for _ in range(3)], hung)
    report(hardware, f"pods in a row took {listed(took)}; the process ended after {exited:.1f} s")


def test_a_hook_that_hangs_in_the_only_slot_stops_a_deployment_from_failing_pods(cluster):
    hardware = slow(cluster, "only-slot", "device-plugin", devices=4, reset=10)
    served = hardware.serve()
    victim, hung = hang_one_device(hardware)
    labels = {"app": hardware.label}
    pod_spec = cluster.pod_manifest(resources={hardware.resource: 1}, restartPolicy="Always")[
        "spec"
    ]
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": hardware.label},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod_spec},
        },
    }
    failed_at = {}

    def replicas():
        """Those that have not failed. It notes when the others did."""
        pods = cluster.list("Pod", labelSelector=f"app={hardware.label}")
        pods = {pod["metadata"]["name"]: pod["status"] for pod in pods}
        for name, status in pods.items():
            if status["phase"] == "Failed":
                failed_at.setdefault(name, time.monotonic())
        assert len(failed_at) < 50, "pods fail as fast as they are made"
        return {name: status for name, status in pods.items() if name not in failed_at}

    pause_until(hung.at + 10 * SCALE)  # so that an Allocate is in mid-wait when the hook turns slow
    cluster.apply(deployment)
    wait_for(lambda: "Unschedulable" in str(replicas()), "the scheduler to hold a pod back")
    failed_by_then = set(failed_at)
    status, reason = served.probe("/ready")
    assert status == 503
    assert "reset" in reason and hung.subject in reason

    exited = restart_once_stuck(served, hung)
    hardware.remove(victim)
    cluster.patch("Deployment", hardware.label, {"spec": {"replicas": 3}})
    pods = wait_for(lambda: len(now := list(replicas())) == 3 and now, "three replicas")
    assert_the_other_three_work(hardware, pods, hung)
    replicas()
    cluster.delete("Deployment", hardware.label)
    assert set(failed_at) == failed_by_then

    late = [at - (hung.at + PRE_START) for at in failed_at.values()]
    report(
        hardware,
        f"{len(late)} failed, {listed(late)} after the devices were due to be withheld; "
        f"the process ended after {exited:.1f} s; /ready said: {reason}",
    )
    if FULL_SIZE:
        assert max(late, default=0) <= NODE_STATUS_PERIOD + REPORTING_DELAY
