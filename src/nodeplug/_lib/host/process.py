"""Child processes, which take what they have started with them and never outlive this one."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

from nodeplug._lib.host.procfs import PROC

_DEATH_SECONDS = 2  # a process in a hardware call can outlast SIGKILL
_PIPE_BYTES = 1 << 20  # the most that a pipe holds

# Its input closes when this process ends, even by SIGKILL. Linux's own death signal would reach no
# grandchild, and comes as soon as the thread that started the child has ended.
_GUARD = """import os, site, sys
os.read(0, 1)
try:
    site.main(); sys.path.insert(0, sys.argv[2])
    from nodeplug._lib.host.process import kill_family
    kill_family(int(sys.argv[1]))
finally:
    os.killpg(int(sys.argv[1]), 9)
"""


class Child:
    """A running command in a session of its own. Raises OSError if it cannot be started.

    The streams are given as to `subprocess.Popen`. Unless `guarded` is false, it is killed when
    this process ends. Always call `kill`, even after it has exited: its children may not have.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdin: int = subprocess.DEVNULL,
        stdout: int | IO[Any] | None = None,
        stderr: int | IO[Any] | None = subprocess.STDOUT,
        guarded: bool = True,
    ) -> None:
        self._process = process = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        self.pid, self.stdin, self.stdout = process.pid, process.stdin, process.stdout
        self._killed = False
        self._killing = threading.Lock()
        self._exit = Future[int]()
        self._exit.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._reaper = threading.Thread(
            target=lambda: self._exit.set_result(process.wait()), name="nodeplug child", daemon=True
        )
        self._reaper.start()
        self._guard = None
        try:
            self._guard = _start_guard(self.pid) if guarded else None
        except OSError:
            self.kill()
            raise

    @property
    def returncode(self) -> int | None:
        """Negative after a signal, and None while it runs."""
        return self._process.returncode

    @property
    def running(self) -> bool:
        return self.returncode is None

    @property
    def gone(self) -> bool:
        """It has exited, and so have its children: the command may be only a wrapper."""
        return not self.running and not PROC.family(self.pid)

    def wait(self, seconds: float | None = None) -> int | None:
        """Block until it exits, or the time is up. Returns `returncode`."""
        self._reaper.join(seconds)
        return self.returncode

    async def exited(self, seconds: float | None = None) -> int | None:
        """`wait`, for a coroutine."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.wrap_future(self._exit)
        return self.returncode

    def signal(self, number: int) -> None:
        """Signal its process group."""
        if not self._killed:  # after that, its ID may be another's
            _send(-self.pid, number)

    def kill(self) -> None:
        """End it and its descendants, and block for the moment that this takes. Safe to repeat."""
        with self._killing:
            if self._killed:
                return
            kill_family(self.pid)
            self.signal(signal.SIGKILL)  # where there is no /proc
            self._killed = True
            if self._guard:
                with self._guard:
                    self._guard.kill()
            self.wait(_DEATH_SECONDS)


class Output:
    """A pipe whose end is kept, however much is written. The running loop reads it.

    Give `writer` to a Child. With asyncio's pipes, an exit goes unseen while a grandchild lives.
    """

    def __init__(self, kept_bytes: int, copy: Callable[[bytes], None] | None = None) -> None:
        """`copy` gets all of it, piece by piece."""
        self._copy = copy
        self._kept_bytes = kept_bytes
        self._data = bytearray()
        self._loop = asyncio.get_running_loop()
        reader, self.writer = os.pipe()
        os.set_blocking(reader, False)
        self._reader = open(reader, "rb", buffering=0)  # noqa: SIM115
        self._loop.add_reader(reader, self._drain)

    def read(self) -> bytes:
        """All that is kept, even after `close`."""
        self._drain()
        return bytes(self._data)

    def close(self) -> None:
        if not self._reader.closed:
            self._drain()
            self._loop.remove_reader(self._reader)
            self._reader.close()
            os.close(self.writer)

    def _drain(self) -> None:
        if not self._reader.closed:
            self._data += (piece := self._reader.read(_PIPE_BYTES) or b"")
            if piece and self._copy:
                self._copy(piece)
            del self._data[: -self._kept_bytes]


def kill_family(leader: int) -> None:
    """Kill `Procfs.family`, but for the caller, and wait until their sockets have closed."""
    doomed: set[int] = set()
    while fresh := PROC.family(leader) - doomed - {os.getpid()}:
        doomed |= fresh
        for pid in fresh:
            _send(pid, signal.SIGSTOP)  # so that none forks away
    for pid in doomed:
        _send(pid, signal.SIGKILL)
    deadline = time.monotonic() + _DEATH_SECONDS
    while any(map(PROC.is_alive, doomed)) and time.monotonic() < deadline:
        time.sleep(0.001)


def _start_guard(leader: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _GUARD, str(leader), Path(__file__).parents[3]],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that a signal to our whole group spares it
    )


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
