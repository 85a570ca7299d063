"""One running instance of the program under test."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Mapping, Sequence

from nodeplug.check import processes
from nodeplug.model.errors import NodeplugError

_KEPT_BYTES = 64 * 1024
_SHOWN_LINES = 12
_SHOWN_COLUMNS = 400
_DEATH_SECONDS = 2  # a process in a hardware call can outlast SIGKILL


class Program:
    """A process group, with the end of what it wrote."""

    def __init__(self, process: asyncio.subprocess.Process, pipe: int) -> None:
        self._process = process
        self._pipe: int | None = pipe
        self._output = bytearray()
        self._started = time.monotonic()
        os.set_blocking(pipe, False)
        asyncio.get_running_loop().add_reader(pipe, self._read)

    @classmethod
    async def start(cls, command: Sequence[str], environment: Mapping[str, str]) -> "Program":
        # Our own pipe: with asyncio's, an exit goes unseen while a child holds the other end.
        reading, writing = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                process_group=0,
            )
        except OSError as error:
            os.close(reading)
            raise NodeplugError(
                f"cannot run {command[0]}: {error.strerror}",
                "name an executable file after `--`, such as ./my-plugin",
            ) from None
        finally:
            os.close(writing)
        return cls(process, reading)

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    @property
    def gone(self) -> bool:
        """It has exited, and so have its children: the command may be only a wrapper."""
        return not self.running and not processes.family(self._process.pid)

    @property
    def fate(self) -> str:
        status = self._process.returncode or 0
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    @property
    def output(self) -> str:
        self._read()
        return self._output.decode(errors="backslashreplace")

    def tail(self) -> str:
        lines = self.output.replace("\r\n", "\n").expandtabs().rstrip().split("\n")
        shown = lines[-_SHOWN_LINES:]
        # Go states the cause of a panic first, and follows it with pages of stack.
        if panics := [line for line in lines[:-_SHOWN_LINES] if line.startswith("panic: ")]:
            shown = [panics[-1], "...", *shown]
        return "\n".join(line[:_SHOWN_COLUMNS] for line in shown)

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    async def kill(self) -> None:
        """End it and its children at once. Safe to repeat."""
        if self._pipe is None:
            return
        processes.kill_family(self._process.pid)
        self.signal(signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DEATH_SECONDS):
                await self._process.wait()
                while not self.gone:
                    await asyncio.sleep(0.005)
        self._read()
        asyncio.get_running_loop().remove_reader(self._pipe)
        os.close(self._pipe)
        self._pipe = None

    def _read(self) -> None:
        if self._pipe is None:
            return
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._pipe, _KEPT_BYTES):
                self._output += data
                del self._output[:-_KEPT_BYTES]
            else:
                asyncio.get_running_loop().remove_reader(self._pipe)
