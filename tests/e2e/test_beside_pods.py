"""`scan`, `try` and `check` on a node where a pod has a device. No flag names the kubelet."""

import subprocess

import pytest

from tests.cli.support import NODEPLUG, words
from tools.cluster import Served

PARTS = """
import pathlib, nodeplug

PARTITION = pathlib.Path(__file__).with_name("partition")

class Parts(nodeplug.Driver):
    name = "parts.example.com"

    def start(self):
        if not self.plugin.allocations():
            PARTITION.unlink(missing_ok=True)

    def discover(self):
        yield nodeplug.Device("a", resource="part", env={"PART": "a"})

    def prepare(self, allocation):
        PARTITION.write_text(allocation.holder)
"""


def tool(*arguments):
    done = subprocess.run([NODEPLUG, *arguments], capture_output=True, text=True)
    return done.returncode, words(done.stderr)


@pytest.mark.cluster("1.34", "1.34-moved-root")
def test_the_tools_leave_a_running_pod_its_partition(cluster):
    (driver := cluster.scratch / "parts.py").write_text(PARTS)
    Served(cluster, driver).wait_ready()
    cluster.device_class("part", "parts.example.com")
    cluster.claim("mine", "part")
    pod = cluster.start_pod(claims=["mine"])
    cluster.wait_pod(pod)
    holder = (partition := driver.with_name("partition")).read_text()

    assert tool("scan", driver, "--api=dra") == (0, "")
    status, said = tool("try", driver)
    assert (status, "in use on this machine, by claim default/mine" in said) == (1, True), said
    status, said = tool("check", "--", NODEPLUG, "serve", driver)
    assert (status, "this machine has a kubelet" in said) == (1, True), said
    assert partition.read_text() == holder

    (empty := cluster.scratch / "empty").mkdir()
    faked = ["check", f"--dev={empty}", f"--sys={empty}", "--", "touch"]
    markers = [cluster.scratch / "ran", cluster.kubelet_root / "marker"]
    tool(*faked, *markers)
    assert [marker.exists() for marker in markers] == [True, False]

    cluster.delete("Pod", pod)
    assert tool("try", driver)[0] == 0
