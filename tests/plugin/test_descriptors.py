"""A plugin that has run out of file descriptors."""

import contextlib
import resource

import pytest

import nodeplug
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.files import ensure_writable
from nodeplug._lib.wire.methods import GET_INFO
from nodeplug.plugin import sockets


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_the_advice_is_about_descriptors_and_not_directories(scratch, monkeypatch):
    monkeypatch.setattr(sockets, "_LISTEN_PAUSES", (0, 0))
    listener = sockets.ServedSocket(
        scratch / "a.sock", [], GET_INFO, Clock(), lambda: None, lambda *_: None
    )
    with no_descriptors():
        with pytest.raises(nodeplug.ServeError) as listening:
            await listener.ensure()
        with pytest.raises(nodeplug.ConfigError) as writing:
            ensure_writable(scratch, "--cdi-directory")
    for error in (listening.value, writing.value):
        assert "ulimit -n" in error.fix
        assert "directory" not in error.fix
