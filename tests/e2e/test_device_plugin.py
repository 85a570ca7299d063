"""The SDK's device plugin API, judged by real kubelets."""

import ctypes
import os
import signal
import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tools.cluster import wait_for

FOO = str(Path(__file__).parents[2] / "examples/foo.py")
ALL = ("1.21", "1.25", "1.34")

HANGING = """
import pathlib, time
import nodeplug

class Hanging(nodeplug.Driver):
    name = "example.ai"
    interval = 0.1
    timeouts = nodeplug.Timeouts(allocate=3)
    scans = 0

    {discover}def discover(self):
        self.scans += 1
        if self.scans > 1 and "{hook}" == "discover":
            print("hanging", flush=True)
            time.sleep(3600)
        return [nodeplug.Device("a", resource="{resource}")]

    def prepare(self, allocation):
        if "{hook}" == "prepare":
            print("hanging", flush=True)
            time.sleep(3600)
        return nodeplug.Edits(env={{"GOT": allocation.devices[0].id}})
"""

FULL = """
import pathlib
import nodeplug

HERE = pathlib.Path(__file__).parent

class Full(nodeplug.Driver):
    name = "example.ai"
    watch = [HERE / "sick", HERE / "extra"]

    def discover(self):
        for i in range(3):
            healthy = not (i == 0 and (HERE / "sick").exists())
            yield nodeplug.Device(f"d{i}", resource="full", numa=0, healthy=healthy)
        if (HERE / "extra").exists():
            yield nodeplug.Device("x", resource="extra")

    def prefer(self, available, required, count):
        return available[-count:]

    def reset(self, device):
        with open(HERE / "shared/resets", "a") as file:
            print(device.id, file=file)

    def prepare(self, allocation):
        return nodeplug.Edits(
            env={"GOT": allocation.devices[0].id},
            mounts=[nodeplug.Mount(HERE / "shared", "/shared", read_only=True)],
            cdi_devices=["example.ai/extra=one"],
        )
"""


def write_driver(cluster, name, source):
    path = cluster.scratch / f"{name}.py"
    path.write_text(source)
    return str(path)


def http_status(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def registrations(plugin):
    return plugin.log().count("registered example.ai/foo with the kubelet")


def serve_foo(cluster, *flags):
    plugin = cluster.serve(FOO, *flags)
    wait_for(lambda: registrations(plugin), "registration")
    cluster.wait_allocatable("example.ai/foo", 8)
    return plugin


def assert_pod_gets_foo(cluster):
    script = 'test -c "/dev/foo${FOO#foo-}"; echo $FOO'
    assert cluster.run_pod(script, resources={"example.ai/foo": 1}).startswith("foo-")


def sockets(cluster):
    return sorted(cluster.plugin_directory.glob("foo-*.sock"))


@pytest.mark.cluster(*ALL)
def test_the_example_driver_serves_a_pod_and_exits_cleanly(cluster):
    plugin = serve_foo(cluster)
    output = cluster.run_pod("echo $FOO; ls /dev/foo*", resources={"example.ai/foo": 2})
    ids, *nodes = output.split()
    assert nodes == sorted(f"/dev/{id_.replace('-', '')}" for id_ in ids.split(","))
    assert len(nodes) == 2
    assert plugin.stop() == 0
    assert sockets(cluster) == []


@pytest.mark.cluster("1.34")
def test_pods_get_devices_while_discover_hangs(cluster):
    for kind, prefix in (("plain", ""), ("async", "async ")):
        source = HANGING.format(discover=prefix, hook="discover", resource=kind)
        cluster.serve(write_driver(cluster, f"{kind}_hang", source)).wait_log("hanging")
    for kind in ("plain", "async"):
        cluster.wait_allocatable(f"example.ai/{kind}", 1)
        assert cluster.run_pod("echo $GOT", resources={f"example.ai/{kind}": 1}) == "a\n"


@pytest.mark.cluster("1.21", "1.34")
def test_a_hanging_prepare_fails_its_own_pod_only(cluster):
    source = HANGING.format(discover="", hook="prepare", resource="slow")
    plugin = cluster.serve(write_driver(cluster, "slow", source))
    cluster.wait_allocatable("example.ai/slow", 1)
    victim = cluster.start_pod("true", resources={"example.ai/slow": 1})
    plugin.wait_log("hanging")
    assert cluster.run_pod("echo fine") == "fine\n"
    message = cluster.wait_pod(victim, "Failed")["status"]["message"]
    assert "example.ai/slow: the prepare hook timed out" in message
    assert plugin.stop() == 0


@pytest.mark.cluster("1.34")
@pytest.mark.timeout(300)
def test_twenty_kubelet_restarts_lose_nothing(cluster):
    plugin = serve_foo(cluster)
    holder = cluster.start_pod(resources={"example.ai/foo": 7})
    cluster.wait_pod(holder, "Running")
    held = cluster.exec(holder, "echo $FOO").strip().split(",")
    for restart in range(20):
        before = registrations(plugin)
        cluster.kubelet.restart(signal.SIGKILL if restart % 2 else signal.SIGTERM)
        wait_for(lambda: registrations(plugin) > before, "a new registration")  # noqa: B023
    last = cluster.run_pod("echo $FOO", resources={"example.ai/foo": 1}).strip()
    assert sorted([*held, last]) == [f"foo-{i}" for i in range(8)]
    assert cluster.get("Pod", holder)["status"]["phase"] == "Running"
    assert len(sockets(cluster)) == 1


@pytest.mark.cluster("1.21", "1.25")
def test_older_kubelets_can_restart(cluster):
    plugin = serve_foo(cluster)
    cluster.kubelet.restart(signal.SIGKILL)
    wait_for(lambda: registrations(plugin) > 1, "a new registration")
    assert_pod_gets_foo(cluster)


@pytest.mark.cluster("1.25", "1.34")
def test_either_of_two_instances_can_stop(cluster):
    first = serve_foo(cluster)
    second = cluster.serve(FOO)
    second.wait_log("standing by")
    assert second.stop() == 0
    assert_pod_gets_foo(cluster)

    third = cluster.serve(FOO)
    third.wait_log("standing by")
    assert first.stop() == 0
    wait_for(lambda: registrations(third), "the successor's registration")
    assert_pod_gets_foo(cluster)


@pytest.mark.cluster("1.34")
def test_a_deleted_socket_and_a_dead_listener_are_repaired(cluster):
    plugin = serve_foo(cluster, "--listen", "127.0.0.1:18080")
    [path] = sockets(cluster)
    path.unlink()
    wait_for(path.exists, "a new socket")
    assert_pod_gets_foo(cluster)

    shut_down_listeners(plugin.pid)
    wait_for(lambda: plugin.log().count("listening again") == 2, "the second repair")
    assert (http_status(18080, "/health"), http_status(18080, "/ready")) == (200, 200)
    assert_pod_gets_foo(cluster)
    cluster.kubelet.restart()
    wait_for(lambda: registrations(plugin) > 1, "a new registration")
    assert_pod_gets_foo(cluster)


def shut_down_listeners(pid):
    """Break a child's listening Unix sockets under it, leaving their files."""
    pidfd_getfd = 438
    libc, process = ctypes.CDLL(None, use_errno=True), os.pidfd_open(pid)
    broken = 0
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        if (
            entry.is_socket()
            and (copy := libc.syscall(pidfd_getfd, process, int(entry.name), 0)) > 0
        ):
            with socket.socket(fileno=copy) as theirs:
                listening = theirs.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listening and theirs.family == socket.AF_UNIX:
                    theirs.shutdown(socket.SHUT_RDWR)
                    broken += 1
    os.close(process)
    assert broken


@pytest.mark.cluster("1.34")
def test_preference_reset_mounts_cdi_health_and_changing_resources(cluster):
    (cluster.scratch / "shared").mkdir()
    (cluster.cdi_directory / "extra.json").write_text(
        '{"cdiVersion": "0.3.0", "kind": "example.ai/extra",'
        ' "devices": [{"name": "one", "containerEdits": {"env": ["FROM_CDI=yes"]}}]}'
    )
    cluster.serve(write_driver(cluster, "full", FULL))
    cluster.wait_allocatable("example.ai/full", 3)
    script = "echo $GOT $FROM_CDI; cat /shared/resets; ! touch /shared/x 2>/dev/null"
    assert cluster.run_pod(script, resources={"example.ai/full": 1}) == "d2 yes\nd2\n"

    for name in ("sick", "extra"):
        (cluster.scratch / name).touch()
    cluster.wait_allocatable("example.ai/full", 2)
    cluster.wait_allocatable("example.ai/extra", 1)
    for name in ("sick", "extra"):
        (cluster.scratch / name).unlink()
    cluster.wait_allocatable("example.ai/full", 3)

    def capacity():
        return cluster.get("Node", cluster.node)["status"]["capacity"]["example.ai/extra"]

    wait_for(lambda: capacity() == "0", "the withdrawn resource's capacity to be 0")
