import asyncio
import contextlib
import os
import threading

import pytest

from nodeplug._lib.host import events
from tools.waiting import eventually


@pytest.fixture(params=["inotify", "poll"])
async def watch(request, monkeypatch):
    """Gives `changes(action)`, which does something and fails unless an event follows."""
    monkeypatch.setattr(events, "_POLL_SECONDS", 0.005)
    seen = asyncio.Event()

    async def changes(action):
        seen.clear()
        action()
        await asyncio.wait_for(seen.wait(), 30)

    with contextlib.closing(events.FileEvents(seen.set, poll=request.param == "poll")) as source:
        yield lambda *patterns: (source.watch(patterns), changes)[1]


async def test_a_file_in_directories_that_do_not_exist_yet(watch, tmp_path):
    file = tmp_path / "serial/by-id/usb-1"
    changes = watch(tmp_path / "serial/by-id/usb-*")
    for _ in range(2):
        await changes(lambda: file.parent.mkdir(parents=True))
        await changes(lambda: file.symlink_to("/dev/null"))
        await changes(file.unlink)
        await changes(lambda: (file.parent.rmdir(), file.parent.parent.rmdir()))


async def test_a_directory_means_its_entries(watch, tmp_path):
    changes = watch(tmp_path)
    await changes((tmp_path / "a").touch)
    await changes(lambda: (tmp_path / "a").write_text("new"))


async def test_a_configmap_swap(watch, tmp_path):
    def publish(version):
        (tmp_path / version).mkdir()
        (tmp_path / version / "config").write_text(version)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").rename(tmp_path / "..data")

    publish("v1")
    (tmp_path / "config").symlink_to("..data/config")
    changes = watch(tmp_path / "config")
    await changes(lambda: publish("v2"))
    await changes(lambda: (tmp_path / "v2/config").write_text("edited"))


async def test_a_link_loop_is_survived(watch, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    await watch(tmp_path / "loop/x")((tmp_path / "loop").unlink)


async def test_other_files_cause_no_event(tmp_path):
    calls, barrier = [], asyncio.Event()
    with (
        contextlib.closing(events.FileEvents(lambda: calls.append(1))) as quiet,
        contextlib.closing(events.FileEvents(barrier.set)) as loud,
    ):
        assert quiet.watch([tmp_path / "tty*"])
        assert not quiet.watch([tmp_path / "tty*"])
        loud.watch([tmp_path])
        (tmp_path / "video0").touch()
        await barrier.wait()
    assert calls == []


async def test_the_working_directory_may_be_gone(watch, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    await watch(tmp_path / "a")((tmp_path / "a").touch)


@pytest.mark.parametrize("poll", [False, True])
async def test_no_directory_is_read_on_the_loop(tmp_path, monkeypatch, poll):
    readers, seen = set(), asyncio.Event()
    monkeypatch.setattr(events, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(
        events, "entries", lambda path: readers.add(threading.current_thread()) or os.listdir(path)
    )
    with contextlib.closing(events.FileEvents(seen.set, poll=poll)) as source:
        source.watch([tmp_path / "tty*"])
        (tmp_path / "tty0").symlink_to("/dev/null")
        await asyncio.wait_for(seen.wait(), 30)
    assert readers
    assert threading.current_thread() not in readers


async def test_what_is_made_during_a_walk_is_not_missed(watch, tmp_path, monkeypatch):
    """However often that happens in a row."""
    missing = [tmp_path.joinpath(*"abcdef"[:depth]) for depth in range(1, 7)]
    plan = events._plan

    def overtaken(patterns):
        planned = plan(patterns)
        if patterns and missing:
            missing.pop(0).mkdir()
        return planned

    monkeypatch.setattr(events, "_plan", overtaken)
    changes = watch(tmp_path / "a/b/c/d/e/f/*")
    await eventually(lambda: not missing and (tmp_path / "a/b/c/d/e/f").exists())
    await changes((tmp_path / "a/b/c/d/e/f/new").touch)


async def test_dropping_a_pattern_loses_no_change_of_another(watch, tmp_path):
    changes = watch(tmp_path / "a", tmp_path / "b")
    await changes(lambda: ((tmp_path / "a").touch(), watch(tmp_path / "a")))
