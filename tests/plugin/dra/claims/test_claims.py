"""Preparing and unpreparing, over the wire."""

import asyncio
import errno
import logging
import os
import stat
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

import nodeplug
from nodeplug._lib.cdi.registry import Registry
from nodeplug._lib.host import files
from nodeplug.kubelet import Container, Request
from tests.plugin.dra.support import NAME, Lab, Static, device, opaque, result


def resolved(node, answer):
    names = [name for each in answer.devices for name in each.cdi_device_ids]
    return Registry.load([node.cdi_directory]).resolve(names, host_root=None)


def renamed(claim, **metadata):
    return {**claim, "metadata": {**claim["metadata"], **metadata}}


@pytest.mark.parametrize(
    "node", [{"kubernetes": f"1.{m}"} for m in (32, 33, 34, 38)], indirect=True
)
async def test_a_pod_gets_its_devices_and_leaves_nothing(node):
    lab = Lab()
    await node.serve_dra(lab)
    pod = await node.run_pod(claims=[await node.create_claim(NAME, count=2)])
    assert pod.env == {"GOT": "a,b"}
    assert [n.container_path for n in pod.nodes] == ["/dev/a", "/dev/b"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in node.leftovers()] == [0o600, 0o600]
    await node.delete_pod(pod)
    assert lab.calls == ["reset a", "reset b", "prepare a,b", "unprepare a,b"]
    assert lab.allocations[0] == lab.allocations[1]
    assert lab.allocations[0].claim["apiVersion"] == "resource.k8s.io/v1"
    assert "exactly" in lab.allocations[0].claim["spec"]["devices"]["requests"][0]
    assert node.leftovers() == []


async def test_a_container_gets_only_its_own_request(node):
    await node.serve_dra(Lab())
    claim = await node.create_claim(Request(NAME, name="x"), Request(NAME, name="y"))
    pod = await node.run_pod(containers=[Container(n, claims=[(claim, n)]) for n in "xy"])
    assert [pod.containers[n].env for n in "xy"] == [{"GOT": "a"}, {"GOT": "b"}]
    assert [len(pod.containers[n].nodes) for n in "xy"] == [1, 1]


async def test_one_bad_claim_does_not_fail_the_rest(node):
    lab = Lab(device("a"), device("b"), device("sick", healthy=False, reason="on fire"))
    await node.serve_dra(lab)
    good = await node.allocate(result("a", "r/sub"), result("z", "other", driver="other.io"))
    unallocated = await node.api.create("ResourceClaim", {"metadata": {"name": "new"}, "spec": {}})
    bad = {
        "no device ghost": await node.allocate("ghost"),
        "unhealthy: on fire": await node.allocate("sick"),
        "of the pool node-2": await node.allocate(result("b", pool="node-2")),
        f"no device of {NAME}": await node.allocate(result("b", driver="other.io")),
        "which takes none": await node.allocate("b", config=[opaque({})]),
        "not allocated": unallocated,
        "replaced": renamed(good, uid="older"),
        "not found": renamed(good, uid="lost", name="lost"),
        "not a claim's UID": renamed(good, uid="../../escape"),
        "namespace and name": renamed(good, uid="odd", name="../nodes"),
    }
    first, *others = await node.prepare(good, *bad.values())
    assert (first.error, [list(d.request_names) for d in first.devices]) == ("", [["r"]])
    for cause, answer in zip(bad, others, strict=True):
        assert cause in answer.error and "Fix: " in answer.error and not answer.devices
    assert lab.calls == ["reset a", "prepare a"]
    assert len(node.leftovers()) == 2
    assert (await node.unprepare(bad["not found"])).error == ""
    assert "not a claim's UID" in (await node.unprepare(bad["not a claim's UID"])).error


async def test_a_repeat_only_restores_the_spec_even_without_the_api_server(node):
    lab = Lab()
    await node.serve_dra(lab)
    claim = await node.allocate("a")
    first, second = await asyncio.gather(node.prepare(claim), node.prepare(claim))
    (spec,) = node.cdi_directory.iterdir()
    spec.write_text("{")
    await node.api.stop()
    assert first == second == await node.prepare(claim)
    assert resolved(node, first).env == ["GOT=a"]
    assert (await node.unprepare(claim)).error == ""
    assert lab.calls == ["reset a", "prepare a", "unprepare a"]


async def test_a_reboot_prepares_again_and_wipes_nothing(node):
    lab = Lab()
    await node.serve_dra(lab)
    pod = await node.run_pod(claims=[await node.create_claim(NAME)])
    await node.reboot()
    assert (await node.wait_for_pod(pod)).env == {"GOT": "a"}
    assert lab.calls == ["reset a", "prepare a", "prepare a"]
    assert lab.allocations[0].id == lab.allocations[1].id


async def test_passing_faults_are_retried_inside_the_call(node):
    lab = Lab()
    lab.faults["prepare"] = [nodeplug.TemporaryError("warming up")]
    await node.serve_dra(lab)
    claim = await node.allocate("a")
    await node.api.stop()
    call = asyncio.create_task(node.prepare(claim))
    assert not (await asyncio.wait([call], timeout=0.05))[0]
    await node.api.start()
    assert (await call).error == ""
    assert lab.calls == ["reset a", "prepare a", "prepare a"]


async def test_a_hanging_hook_is_answered_for_by_the_deadline(node):
    lab, release = Lab(), threading.Event()
    lab.faults["prepare"] = [release.wait]
    lab.timeouts = nodeplug.Timeouts()
    await node.serve_dra(lab)
    call = asyncio.create_task(node.prepare(await node.allocate("a")))
    await node.wait_until(lambda: "prepare a" in lab.calls)
    await node.advance(41)
    assert "timed out" in (await call).error
    release.set()


async def test_unprepare_follows_a_failed_prepare_and_an_unplug(node):
    lab = Lab()
    lab.faults = {"prepare": [nodeplug.PrepareError("")], "unprepare": [RuntimeError("busy")]}
    plugin = await node.serve_dra(lab)
    claim = await node.allocate("a")
    assert (await node.prepare(claim)).error
    lab.found = [device("b")]
    await plugin.restart()
    assert "raised RuntimeError" in (await node.unprepare(claim)).error
    assert len(node.leftovers()) == 1
    assert (await node.unprepare(claim)).error == ""
    assert lab.allocations[-1].devices == (device("a"),)
    assert node.leftovers() == []


async def test_a_prepare_after_half_an_unprepare_runs_the_hook(node):
    lab = Lab()
    lab.faults["unprepare"] = [nodeplug.PrepareError("half done")]
    await node.serve_dra(lab)
    claim = await node.allocate("a")
    await node.prepare(claim)
    await node.unprepare(claim)
    assert resolved(node, await node.prepare(claim)).env == ["GOT=a"]
    assert lab.calls == ["reset a", "prepare a", "unprepare a", "prepare a"]


async def test_a_claim_that_was_allocated_anew_gives_up_its_old_devices(node):
    lab = Lab()
    await node.serve_dra(lab)
    claim = await node.allocate("a")
    await node.prepare(claim)
    claim = await node.api.update_status("ResourceClaim", {**claim, "status": {}})
    claim["status"] = {"allocation": {"devices": {"results": [result("b")]}}}
    await node.api.update_status("ResourceClaim", claim)
    assert resolved(node, await node.prepare(claim)).env == ["GOT=b"]
    assert lab.calls[2:] == ["unprepare a", "reset b", "prepare b"]


async def test_of_claims_that_race_for_a_device_one_wins(node):
    await node.serve_dra(Lab())
    claims = [await node.allocate("a") for _ in range(3)]
    answers = await node.prepare(*claims)
    assert sorted("is held by" in answer.error for answer in answers) == [False, True, True]
    await node.unprepare(*claims)
    assert (await node.prepare(claims[2])).error == ""


async def test_shares_of_a_device_reset_it_once_it_is_clean(node):
    lab = Lab(device("a", capacity={"m": 8}, dra={"allowMultipleAllocations": True}))
    lab.faults["reset"] = [nodeplug.PrepareError("stuck")]
    await node.serve_dra(lab)
    first, second = [await node.allocate(result("a")) for _ in range(2)]
    assert "stuck" in (await node.prepare(first)).error
    assert [(await node.prepare(claim)).error for claim in (second, first)] == ["", ""]
    assert lab.calls == ["reset a", "reset a", "prepare a", "prepare a"]
    await node.unprepare(first, second)
    await node.prepare(first)
    assert lab.calls[-2:] == ["reset a", "prepare a"]


async def test_admin_access_runs_no_hook_and_holds_nothing(node):
    lab = Lab()
    await node.serve_dra(lab)
    admin = await node.create_claim(NAME, devices=["a"], admin_access=True)
    pod = await node.run_pod(claims=[admin])
    assert ([n.container_path for n in pod.nodes], pod.env) == (["/dev/a"], {})
    assert (await node.prepare(await node.allocate("a"))).error == ""
    await node.delete_pod(pod)
    assert lab.calls == ["reset a", "prepare a"]


async def test_configuration_is_by_source_and_request_and_never_logged(node, caplog):
    @dataclass
    class Tuning:
        level: int = 0
        key: str = ""

        def __post_init__(self):
            threads.append(threading.current_thread())
            if self.level < 0:
                raise ValueError(f"{self.key} is too low")

    caplog.set_level(logging.DEBUG, "nodeplug")
    lab, threads = Lab(), []
    lab.Config = Tuning
    plugin = await node.serve_dra(lab)
    config = [
        opaque({"level": 1}, "FromClass", ["x"]),
        opaque({"level": 2, "key": "hunter2"}),
        opaque({"level": 3}, requests=["y/sub"]),
        opaque({"anything": 1}, driver="other.io"),
    ]
    claim = await node.allocate(result("a", "x"), result("b", "y/sub"), config=config)
    await node.prepare(claim)
    assert threading.current_thread() not in threads
    assert [(a.request, a.class_config, a.config) for a in lab.allocations] == [
        ("x", Tuning(1), Tuning(2, "hunter2")),
        ("y", None, Tuning(3, "hunter2")),
    ]
    low = await node.allocate("a", config=[opaque({"level": -1, "key": "hunter2"})])
    assert "too low" in (await node.prepare(low)).error
    lab.Config = None  # as after an upgrade
    await plugin.restart()
    assert (await node.unprepare(claim)).error == ""
    assert "hunter2" not in caplog.text


async def test_edits_that_dra_cannot_express_are_refused(node):
    lab = Lab()
    await node.serve_dra(lab)
    claim = await node.allocate("a")
    for cause, fields in {
        "annotations": {"annotations": {"k": "v"}},
        "invalid CDI device name": {"cdi_devices": ["gpu0"]},
        "not a device of the allocation": {"status": {"b": {}}},
        "unknown field `colour`": {"status": {"a": {"colour": 1}}},
        "too large": {"status": {"a": {"data": {"x": "x" * 10240}}}},
    }.items():
        lab.edits = lambda _, fields=fields: nodeplug.Edits(**fields)
        assert cause in (await node.prepare(claim)).error


async def test_status_is_written_once_beside_that_of_others(node):
    lab = Lab()
    ready = {"type": "Ready", "status": "True", "reason": "Done"}
    lab.edits = lambda _: nodeplug.Edits(status={"a": {"data": {"k": 1}, "conditions": [ready]}})
    await node.serve_dra(lab)
    claim = await node.allocate("a", result("z", "other", driver="other.io"))
    theirs = {"driver": "other.io", "pool": "node-1", "device": "z", "data": {"theirs": 1}}
    claim["status"]["devices"] = [theirs]
    loop = asyncio.get_running_loop()
    update = node.api.update_status("ResourceClaim", claim)
    lab.faults["prepare"] = [lambda: asyncio.run_coroutine_threadsafe(update, loop).result()]
    await node.prepare(claim)
    await node.prepare(claim)
    stored = await node.api.get("ResourceClaim", claim["metadata"]["name"])
    assert [entry["data"] for entry in stored["status"]["devices"]] == [{"theirs": 1}, {"k": 1}]
    assert [r.code for r in node.api.requests if r.path.endswith("/status")] == [200]


async def test_links_are_resolved_and_directories_expanded(node, tmp_path):
    (tmp_path / "dev/dri/by-path").mkdir(parents=True)
    (tmp_path / "dev/empty").mkdir()
    for name in ("tty0", "dri/card0", "dri/by-path/render"):
        os.mkfifo(tmp_path / "dev" / name)
    (tmp_path / "dev/dri/README").touch()
    (tmp_path / "dev/dri/elsewhere").symlink_to("../tty0")
    (tmp_path / "dev/zigbee").symlink_to("/dev/tty0")
    nodes = [nodeplug.DeviceNode("/dev/zigbee", gid=20), nodeplug.DeviceNode("/dev/dri", "/gpu")]
    mounts = [nodeplug.Mount("/opt/lib", read_only=True)]
    empty = device("b", nodes=[nodeplug.DeviceNode("/dev/empty")])
    driver = Static(device("a", nodes=nodes, mounts=mounts), empty, device("bare", nodes=[]))
    await node.serve_dra(driver, host_root=tmp_path)
    full, hollow, bare = await node.prepare(*[await node.allocate(d.id) for d in driver.found])
    edits = resolved(node, full)
    assert [(n.host_path, n.path, n.gid) for n in edits.device_nodes] == [
        ("/dev/tty0", "/dev/zigbee", 20),
        ("/dev/dri/by-path/render", "/gpu/by-path/render", None),
        ("/dev/dri/card0", "/gpu/card0", None),
    ]
    assert edits.mounts[0].options == ["rbind", "rprivate", "ro"]
    assert "holds no device node" in hollow.error
    assert (bare.error, list(bare.devices[0].cdi_device_ids)) == ("", [])
    assert len(list(node.cdi_directory.iterdir())) == 1


async def test_a_full_disk_runs_no_prepare_and_lets_pods_end(node, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    lab = Lab()
    await node.serve_dra(lab)
    old, new = await node.allocate("a"), await node.allocate("b")
    await node.prepare(old)
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", full)
        assert "No space left on device" in (await node.prepare(new)).error
        assert (await node.unprepare(old)).error == ""
    assert lab.calls == ["reset a", "prepare a", "unprepare a"]
    assert node.leftovers() == []
    assert (await node.prepare(new)).error == ""


async def test_no_record_is_changed_on_the_serving_loop(node, monkeypatch):
    """Changing a file can wait for the disk's journal, even without a sync."""
    changes = []

    def watch(name):
        original = getattr(os, name)

        def watched(target, *arguments, **options):
            if isinstance(target, int) or Path(target).parent.name == "claims":
                changes.append((name, threading.current_thread() is threading.main_thread()))
            return original(target, *arguments, **options)

        monkeypatch.setattr(os, name, watched)

    await node.serve_dra(Lab())
    claim = await node.allocate("a")
    watch("pwrite"), watch("replace"), watch("unlink")
    assert (await node.prepare(claim)).error == (await node.unprepare(claim)).error == ""
    assert set(changes) == {("pwrite", False), ("replace", False), ("unlink", False)}


async def test_a_config_that_raises_logs_no_value_and_keeps_no_pod_from_ending(node, caplog):
    speeds = {"fast": 1}

    @dataclass
    class Mode:
        mode: str

        def __post_init__(self):
            self.speed = speeds[self.mode]

    lab = Lab()
    lab.Config = Mode
    await node.serve_dra(lab)
    bad = await node.allocate("a", config=[opaque({"mode": "s3cret"})])
    assert "Config raised KeyError" in (await node.prepare(bad)).error
    assert "s3cret" not in caplog.text
    good = await node.allocate("a", config=[opaque({"mode": "fast"})])
    assert (await node.prepare(good)).error == ""
    speeds.clear()
    assert (await node.unprepare(good)).error == ""
    assert node.leftovers() == []


async def test_a_spec_that_cannot_be_removed_keeps_no_pod_from_ending(node, caplog):
    lab = Lab()
    await node.serve_dra(lab)
    claim = await node.allocate("a")
    await node.prepare(claim)
    (spec,) = node.cdi_directory.iterdir()
    with pytest.MonkeyPatch.context() as patch:
        unlink = type(spec).unlink

        def read_only(path, **options):
            if path.parent == node.cdi_directory:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            unlink(path, **options)

        patch.setattr(type(spec), "unlink", read_only)
        assert (await node.unprepare(claim)).error == ""
    assert (lab.calls[-1], list(node.records.iterdir())) == ("unprepare a", [])
    assert f"cannot remove {spec}: Read-only file system" in caplog.text
