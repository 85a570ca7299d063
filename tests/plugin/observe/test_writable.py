"""A plugin that cannot write is not ready."""

import contextlib
import errno
import os
import shutil
import sys

import pytest

from nodeplug._lib.host import events
from nodeplug.plugin.observe import writable
from tests.plugin.dra.support import Lab, Node
from tests.plugin.rig import Listed
from tools.waiting import eventually


@contextlib.contextmanager
def unwritable(directory):
    """Modes do not hold back root, but a file in the directory's place does."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.touch()
    yield
    directory.unlink()


class Wiping(Listed):
    def reset(self, device):
        pass


@pytest.mark.parametrize(
    ("place", "what"), [("cdi_directory", "CDI specs"), ("records", "records")]
)
async def test_dra_is_not_ready_until_it_can_write_again(place, what, caplog):
    async with Node(timeout=10) as node:
        plugin = await node.serve_dra(Lab())
        directory = getattr(node, place)
        with unwritable(directory):
            await node.pass_time_until(lambda: not plugin.status.ready)
            assert (
                f"cannot write {what} to {directory}: Not a directory. Fix: "
                in plugin.status.reason
            )
            await node.advance(60)
        await node.pass_time_until(lambda: plugin.status.ready)
        assert not (await node.prepare(await node.allocate("a"))).error
    assert caplog.text.count("cannot write") == 1


@pytest.mark.parametrize("driver", [Wiping, Listed])
async def test_only_a_device_plugin_that_resets_needs_to_write(rig, driver):
    status = (await rig.serve(driver())).status
    await status.refresh(30)
    [state] = (rig.plugin_directory / "nodeplug").iterdir()
    with unwritable(state):
        await status.refresh(30)
        assert (f"cannot write reset marks to {state}" in status.reason) == (driver is Wiping)
    await status.refresh(30)
    assert status.ready


async def test_a_file_system_that_hangs(rig, monkeypatch):
    status = (await rig.serve(Wiping())).status
    await status.refresh(30)
    gate = rig.gate()
    monkeypatch.setattr(writable, "_HUNG_SECONDS", 0)
    monkeypatch.setattr(writable, "_try_writing", lambda directory: gate.block())
    await status.refresh(0)
    await eventually(lambda: "does not answer" in status.reason)
    gate.open()
    await eventually(lambda: status.ready)


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_probe_makes_and_removes_no_entry(tmp_path):
    from asyncinotify import Inotify, Mask

    with Inotify(sync_timeout=0) as inotify:
        inotify.add_watch(tmp_path, Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB)
        assert writable.why_unwritable("records", [tmp_path, tmp_path / "not/yet"]) is None
        assert inotify.sync_get() is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_probe_does_not_wake_a_driver_that_watches_the_directory(tmp_path):
    (tmp_path / "spec.json").touch()
    source = events._Inotify()
    with contextlib.closing(source):
        source.follow(frozenset([str(tmp_path)]))
        writable.why_unwritable("records", [tmp_path])
        assert not source.changed()


@pytest.mark.parametrize(
    ("free", "flags", "fault"), [(9, 0, None), (0, 0, "No space"), (9, os.ST_RDONLY, "Read-only")]
)
def test_a_file_system_without_nameless_files(tmp_path, monkeypatch, free, flags, fault):
    def refuse(*arguments):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    space = os.statvfs_result((512, 512, 9, free, free, 9, 9, 9, flags, 255))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        patch.setattr(os, "statvfs", lambda path: space)
        problem = writable.why_unwritable("records", [tmp_path])
    assert fault in problem.cause if fault else problem is None
