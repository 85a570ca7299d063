"""Log levels and JSON lines, with generic-device-plugin's names and keys."""

import json
import logging
from datetime import UTC, datetime

from nodeplug.model.errors import ConfigError

LEVELS = {
    "all": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "none": logging.CRITICAL + 1,
}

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
