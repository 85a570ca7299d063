import threading
from pathlib import Path

import pytest

import nodeplug
from nodeplug.cli.target import load_driver
from tools.waiting import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/accelerator.py"
NAME = "accel.example.com"

pytestmark = pytest.mark.kubelet(gates={"DRAPartitionableDevices": True}, timeout=60)


def serve(kubelet, *options):
    return kubelet.serve(
        load_driver(str(EXAMPLE), ["wipe_seconds=0", "whole=true", *options]), api="dra"
    )


def run(kubelet, *devices):
    return kubelet.run_pod(claims=[kubelet.create_claim(NAME, devices=devices)])


def conditions(kubelet):
    return {
        (entry["device"], each["type"], each["status"], each["reason"])
        for claim in kubelet.api.list("ResourceClaim")
        for entry in claim["status"].get("devices", ())
        for each in entry["conditions"]
    }


def names(kubelet):
    return [d["name"] for each in kubelet.slices(NAME) for d in each["spec"].get("devices", ())]


def published(kubelet):
    return len(names(kubelet))


def test_a_dry_run_destroys_no_partition(kubelet):
    served = serve(kubelet)
    served.driver.hardware.create("card-0")
    served.stop()
    served = kubelet.serve(load_driver(str(EXAMPLE)), api="dra", dry_run=True)
    assert served.driver.hardware.partitions() == {"card-0"}


def test_it_is_under_200_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 200


def test_a_partition_lives_as_long_as_its_pod_which_gets_the_libraries(kubelet):
    hardware = serve(kubelet, "toolkit=/usr/bin/accel-ctk").driver.hardware
    pod = run(kubelet, "card-0-half-1")
    assert hardware.partitions() == {"card-0-half-1"}
    args = ["accel-ctk", "update-ldcache", "/opt/accel/lib"]
    assert pod.hooks == [nodeplug.Hook("createContainer", "/usr/bin/accel-ctk", args=args)]
    assert pod.groups == [node.gid for node in pod.nodes] == [44]
    assert Path(pod.mounts[0].host_path, "libaccel.so").exists()
    kubelet.delete_pod(pod)
    assert hardware.partitions() == set()


def test_cards_are_wiped_side_by_side(kubelet):
    hardware, together = serve(kubelet, "cards=3").driver.hardware, threading.Barrier(3)
    arrivals = []
    hardware.wipe = lambda partition: arrivals.append(together.wait(30))
    run(kubelet, "card-0", "card-1", "card-2")
    assert sorted(arrivals) == [0, 1, 2]


def test_a_new_instance_ends_with_exactly_the_held_partitions(kubelet):
    plugin = serve(kubelet)
    run(kubelet, "card-0-half-0", "card-0-half-1")
    plugin.stop()
    plugin.driver.hardware.destroy("card-0-half-1")
    plugin.driver.hardware.create("card-1")
    plugin.start()
    assert plugin.driver.hardware.partitions() == {"card-0-half-0", "card-0-half-1"}
    wait_for(
        lambda: ("card-0-half-1", "Ready", "True", "Recreated") in conditions(kubelet), "the status"
    )


def test_a_fault_reaches_the_claim_and_the_slices_and_so_does_the_repair(kubelet):
    fault = serve(kubelet).driver.hardware.directory / "card-0.fault"
    run(kubelet, "card-0-half-0")  # for which the whole card is kept back
    for change, healthy, offered in [(fault.touch, "False", 3), (fault.unlink, "True", 5)]:
        change()
        wanted = ("card-0-half-0", "Healthy", healthy, "Monitored")
        wait_for(lambda wanted=wanted: wanted in conditions(kubelet), "the condition")
        wait_for(lambda count=offered: published(kubelet) == count, "the slices")


@pytest.mark.kubelet(gates={}, timeout=60)
@pytest.mark.parametrize("order", [("card-0", "card-0-half-0"), ("card-0-half-0", "card-0")])
def test_without_counters_a_card_in_use_is_not_wiped(kubelet, order):
    plugin, wiped = serve(kubelet), []
    plugin.driver.hardware.wipe = wiped.append
    run(kubelet, order[0])
    wait_for(lambda: order[1] not in names(kubelet), "the other to be kept back")
    plugin.restart()
    assert wiped == list(plugin.driver.hardware.partitions()) == [order[0]]
