"""Log levels and JSON lines, as generic-device-plugin has them, and logging that never waits."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import pkgutil
import threading
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from pathlib import Path

from nodeplug._lib.host.backlog import Backlog, never_blocks
from nodeplug.errors import ConfigError

LEVELS = {
    "all": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "none": logging.CRITICAL + 1,
}

_BACKLOG_RECORDS = 2000
_LAST_WORDS_SECONDS = 1
_LIBRARIES = ("asyncio", "grpc._cython.cygrpc")  # these log on the serving loop too
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def level_number(name: str) -> int:
    try:
        return LEVELS[name.lower().replace("warning", "warn")]
    except KeyError:
        raise ConfigError(
            f"there is no log level {name!r}", f"use one of {', '.join(LEVELS)}"
        ) from None


class JsonFormatter(logging.Formatter):
    """One ASCII line a record. What was passed as `extra` becomes further keys."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "ts": datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "level": "warn" if record.levelno == logging.WARNING else record.levelname.lower(),
            "caller": f"{record.filename}:{record.lineno}",
            "msg": record.getMessage(),
        }
        line |= {key: value for key, value in vars(record).items() if key not in _BUILT_IN}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str, separators=(",", ":"))


@contextlib.asynccontextmanager
async def handlers_on_a_thread() -> AsyncIterator[None]:
    """While this lasts, our records reach the program's handlers, which may block, on a thread.

    It is done with filters, so that the program's own set-up of logging stays as it is.
    """
    pid = os.getpid()

    def divert(record: logging.LogRecord) -> bool:
        logger = logging.getLogger(record.name)
        if _is_prompt(logger) or os.getpid() != pid:
            return True
        if threading.current_thread() is _backlog(pid).thread:
            return True
        _backlog(pid).add(lambda: logger.handle(record))
        return False

    names = [*_LIBRARIES, *_modules("nodeplug", Path(__file__).parents[2])]
    loggers = list(map(logging.getLogger, names))
    backlog = _backlog(pid)
    for logger in loggers:
        logger.filters.insert(0, divert)
    try:
        yield
    finally:
        try:
            await asyncio.to_thread(backlog.drain, _LAST_WORDS_SECONDS)
        finally:
            for logger in loggers:
                logger.removeFilter(divert)


@functools.cache
def _backlog(pid: int) -> Backlog:
    """One for each process: a fork has none of its parent's threads."""
    return Backlog("the log handlers", _BACKLOG_RECORDS)


def _is_prompt(logger: logging.Logger | None) -> bool:
    """Handlers that all write to an outlet are called at once, so lines keep their order."""
    handlers: list[logging.Handler] = []
    while logger:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    return bool(handlers) and all(
        type(each) is logging.StreamHandler and never_blocks(each.stream) for each in handlers
    )


def _modules(package: str, directory: Path) -> Iterator[str]:
    """Also those not imported yet, since a logger's filters do not apply to its children."""
    for module in pkgutil.iter_modules([str(directory)]):
        yield f"{package}.{module.name}"
        if module.ispkg:
            yield from _modules(f"{package}.{module.name}", directory / module.name)
