"""One running instance of the program under test."""

import asyncio
import signal
import time
from collections.abc import Callable, Mapping, Sequence

from nodeplug._lib.host.process import Child, Output
from nodeplug.errors import NodeplugError

_KEPT_BYTES = 1024 * 1024
_SHOWN_LINES = 12
_SHOWN_COLUMNS = 400
_PANIC_LINES = 20
_GO_DEATHS = ("panic: ", "fatal error: ")


def cannot_run(name: str, reason: object) -> NodeplugError:
    fix = "name an executable file after `--`, such as ./my-plugin"
    return NodeplugError(f"cannot run {name}: {reason}", fix)


class Program(Child):
    """A child, with the end of what it wrote."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Callable[[bytes], None] | None = None,
    ) -> None:
        self._output = Output(_KEPT_BYTES, log)
        self._started = time.monotonic()
        try:
            super().__init__(command, env=environment, stdout=self._output.writer)
        except OSError as error:
            self._output.close()
            raise cannot_run(command[0], error.strerror) from None

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    @property
    def fate(self) -> str:
        status = self.returncode or 0
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    @property
    def output(self) -> str:
        return self._output.read().decode(errors="backslashreplace")

    def tail(self) -> str:
        lines = self.output.replace("\r\n", "\n").expandtabs().rstrip().split("\n")
        shown = lines[-_SHOWN_LINES:]
        # Go states the cause and the culprit first, and follows them with pages of other stacks.
        if panics := [i for i, line in enumerate(lines) if line.startswith(_GO_DEATHS)]:
            first = min(panics[-1], max(len(lines) - _SHOWN_LINES, 0))
            head, rest = lines[first:][:_PANIC_LINES], lines[first:][_PANIC_LINES:]
            shown = head + (["...", *rest[-_SHOWN_LINES:]] if len(rest) > _SHOWN_LINES else rest)
        return "\n".join(line[:_SHOWN_COLUMNS] for line in shown)

    async def aclose(self) -> None:
        """End it and its children at once. Safe to repeat."""
        try:
            await asyncio.to_thread(self.kill)
        finally:
            self._output.close()
