"""The files that a run writes."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from nodeplug._text import printable
from nodeplug.check.report import Begun, Progress, Written
from nodeplug.errors import ConfigError


@contextlib.contextmanager
def appending(path: Path | None, flag: str) -> Iterator[BinaryIO | None]:
    """A bad path shows before the run. An earlier report stays until there is a new one."""
    with contextlib.ExitStack() as stack:
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab", buffering=0)) if path else None
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}", f"change {flag}") from None
        yield file


def empty(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # a pipe or a device has nothing to replace
        file.truncate(0)


def write(file: BinaryIO, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise ConfigError(f"cannot write {file.name}: {error.strerror}", "make room") from None


@contextlib.contextmanager
def log_to(path: Path | None) -> Iterator[Callable[[Progress], None]]:
    """Writes all that the program does, between a line before and a line after each check."""
    with appending(path, "--log") as file:
        in_line = False

        def note(progress: Progress) -> None:
            nonlocal in_line
            if not file:
                return
            if isinstance(progress, Written):
                data = progress.data
            else:
                said = (
                    "begins"
                    if isinstance(progress, Begun)
                    else f"{progress.status}: {progress.detail}"
                )
                data = b"\n" * in_line + f"--- nodeplug: {progress.id} {printable(said)}\n".encode()
            write(file, data)
            in_line = not data.endswith(b"\n")

        if file:
            empty(file)
        yield note
