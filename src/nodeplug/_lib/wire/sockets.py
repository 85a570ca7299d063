"""Unix sockets as files: their limits, and who listens on them. None of this blocks."""

import enum
import os
import socket
import stat
import struct
import sys
from pathlib import Path
from urllib.parse import quote

from nodeplug.errors import ConfigError

MAX_PATH_BYTES = 107 if sys.platform == "linux" else 103


class State(enum.Enum):
    MISSING = "missing"  # nothing there, or not a socket
    DEAD = "dead"  # a socket file without a listener
    LISTENING = "listening"  # it accepts connections; it may still not answer
    UNKNOWN = "unknown"  # not ours to connect to


def check_path(path: Path) -> None:
    if (length := len(os.fsencode(path))) > MAX_PATH_BYTES:
        raise ConfigError(
            f"the socket path {path} has {length} bytes, and the limit is {MAX_PATH_BYTES}",
            "use a shorter directory",
        )


def target(path: Path) -> str:
    """The socket's address as gRPC spells it."""
    return "unix:" + quote(os.fsencode(path.absolute()))


def identity(path: Path) -> tuple[int, int, int] | None:
    """Tells a socket from a later one at the same path. None if no socket is there."""
    try:
        info = path.stat()
    except (OSError, ValueError):
        return None
    # Inode numbers are reused at once. The modification time is that of the bind.
    return (info.st_dev, info.st_ino, info.st_mtime_ns) if stat.S_ISSOCK(info.st_mode) else None


def probe(path: Path) -> State:
    """Connect and hang up, sending nothing."""
    if identity(path) is None:
        return State.MISSING
    try:
        _connect(path).close()
    except FileNotFoundError:
        return State.MISSING
    except ConnectionRefusedError:
        return State.DEAD
    except BlockingIOError:  # the backlog is full
        pass
    except OSError:
        return State.UNKNOWN
    return State.LISTENING


def listener_pid(path: Path) -> int | None:
    """The process that listens, if this PID namespace can see it."""
    if sys.platform != "linux":
        return None
    try:
        with _connect(path) as connection:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except OSError:
        return None
    return int(struct.unpack("3i", credentials)[0]) or None


def bound_address(path: Path) -> str:
    """It differs from the path for a socket that was renamed, or bound inside a container."""
    try:
        with _connect(path) as connection:
            return os.fsdecode(connection.getpeername())
    except OSError:
        return ""


def _connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(os.fsencode(path))
    except OSError:
        connection.close()
        raise
    return connection
