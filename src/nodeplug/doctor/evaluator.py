"""Evaluate tenants' selectors within limits of time and memory.

The CEL library cannot be interrupted, and 3 KB of selector can build a string of a gigabyte. So
whatever can loop or grow runs in a child process, which is this module.
"""

import contextlib
import functools
import json
import math
import re
import resource
import select
import subprocess
import sys
import time
from typing import Any

from nodeplug._lib.host.process import Child
from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.selectors import library

_MEMORY_MIB = 256
_START_SECONDS = 30
_LONGEST_PLAIN = 1024
_LOOPS_OR_GROWS = re.compile(
    r"\b(?:all|exists\w*|map|filter|bind|opt\w*Map|replace|join|split|format|matches)\b"
)


class TooCostly(Exception):
    """The text says which limit was met."""


def is_plain(expression: str) -> bool:
    """Whether its length bounds its cost."""
    return len(expression) <= _LONGEST_PLAIN and not _LOOPS_OR_GROWS.search(expression)


class Evaluator:
    """Stands in for `kube.cel`. Any call may raise TooCostly."""

    def __init__(self) -> None:
        self.closed = False
        self._deadline = self._seconds = math.inf
        self._child: Child | None = None

    def allow(self, seconds: float) -> None:
        """For all calls from now on, together."""
        self._deadline, self._seconds = time.monotonic() + seconds, seconds

    def check_time(self) -> None:
        if self.closed or time.monotonic() >= self._deadline:
            raise TooCostly(f"it takes over {self._seconds:g} s, which a longer --timeout raises")

    def close(self) -> None:
        """From any thread. The one that evaluates then calls `end_child`."""
        self.closed = True
        if child := self._child:
            child.kill()

    def end_child(self) -> None:
        child, self._child = self._child, None
        if child and child.stdin and child.stdout:
            child.kill()
            with contextlib.suppress(BrokenPipeError), child.stdin, child.stdout:
                pass

    def compile_program(self, expression: str) -> Any:
        cel = library()
        self.check_time()
        if is_plain(expression):
            return cel.compile_program(expression)
        self._ask(expression)
        return expression

    def evaluate(self, program: Any, driver: str, device: Object) -> bool:
        self.check_time()
        if isinstance(program, str):
            return self._ask(program, driver, device)
        return bool(library().evaluate(program, driver, device))

    def _ask(self, *question: object) -> bool:
        child = self._child or self._start()
        assert child.stdin
        with contextlib.suppress(BrokenPipeError):  # then no answer comes either
            child.stdin.write(json.dumps(question).encode() + b"\n")
            child.stdin.flush()
        if not (line := _line_from(child, self._deadline - time.monotonic())):
            self.end_child()
            self.check_time()
            raise TooCostly(f"a selector needs over {_MEMORY_MIB} MiB, or ends its evaluator")
        if isinstance(answer := json.loads(line), str):
            raise ValueError(answer)
        return bool(answer)

    def _start(self) -> Child:
        began, pipe = time.monotonic(), subprocess.PIPE
        command = [sys.executable, "-P", "-m", __name__]
        self._child = child = Child(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        if not _line_from(child, _START_SECONDS):
            self.end_child()
            raise TooCostly("the process that evaluates such selectors did not start")
        self._deadline += time.monotonic() - began
        return child


def _line_from(child: Child, seconds: float) -> bytes:
    """Empty if it has ended, or is too slow."""
    assert child.stdout
    poll = select.poll()
    poll.register(child.stdout, select.POLLIN)
    return child.stdout.readline() if poll.poll(min(max(seconds, 0), 86400) * 1000 + 1) else b""


def _serve() -> None:
    cel = library()
    cel.compile_program("true")
    compiled = functools.lru_cache(maxsize=16)(cel.compile_program)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # it is lower already, or this is macOS
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_MIB << 20,) * 2)
    print("ready", flush=True)
    for line in sys.stdin:
        expression, *device = json.loads(line)
        try:
            program = compiled(expression)
            answer: bool | str = not device or cel.evaluate(program, *device)
        except ValueError as error:
            answer = str(error)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
