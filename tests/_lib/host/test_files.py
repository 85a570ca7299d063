import asyncio
import os
import subprocess

import pytest

from nodeplug import ConfigError
from nodeplug._lib.host import files
from nodeplug._lib.host.clock import SkippingClock
from nodeplug._lib.host.locks import FileLock


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, monkeypatch):
    path = tmp_path / "state"
    files.write_atomically(path, b"old")
    assert path.stat().st_mode & 0o777 == 0o600

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        files.write_atomically(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_an_unusable_directory_names_its_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cannot write to .*Not a directory.*--some-flag"):
        files.ensure_writable(tmp_path / "file/below", "--some-flag")


def test_links_resolve_inside_the_host_root(tmp_path):
    (tmp_path / "dev/serial").mkdir(parents=True)
    (tmp_path / "dev/serial/relative").symlink_to("../ttyUSB0")
    (tmp_path / "dev/absolute").symlink_to("/dev/serial/relative")
    (tmp_path / "dev/escape").symlink_to("../../../etc")
    (tmp_path / "dev/loop").symlink_to("loop")
    assert files.resolve(tmp_path, "/dev/absolute") == "/dev/ttyUSB0"
    assert files.resolve(tmp_path, "/dev/escape/x") == "/etc/x"
    with pytest.raises(OSError, match="symbolic links"):
        files.resolve(tmp_path, "/dev/loop")


async def test_a_lock_has_one_holder(tmp_path):
    first, second = FileLock(tmp_path / "lock"), FileLock(tmp_path / "lock")
    async with first:
        assert not second.try_acquire()
        waiting = asyncio.create_task(second.acquire())
    await waiting
    assert not first.try_acquire()
    second.release()


def test_a_child_that_shares_the_descriptor_does_not_keep_the_lock(tmp_path):
    first, second = FileLock(tmp_path / "lock"), FileLock(tmp_path / "lock")
    assert first.try_acquire()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[first._descriptor]):
        first.release()
        assert second.try_acquire()
    second.release()


async def test_skipping_fires_only_the_timers_that_are_due():
    clock, fired, last = SkippingClock(), [], asyncio.Event()
    clock.call_later(2000, lambda: (fired.append(2000), last.set()))
    clock.call_later(1000, lambda: fired.append(1000))
    clock.call_later(1500, lambda: fired.append("cancelled"))()
    cancel = clock.call_later(9000, lambda: fired.append(9000))
    clock.advance(3000)
    await last.wait()
    cancel()
    assert fired == [1000, 2000]


async def test_a_timeout_follows_the_clock():
    clock = SkippingClock()
    with pytest.raises(TimeoutError):
        async with clock.timeout(1000):
            clock.advance(1000)
            await asyncio.Event().wait()
