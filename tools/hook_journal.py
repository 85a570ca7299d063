"""A file in which a driver under test notes each of its hooks, in whatever process that runs."""

import contextlib
import fcntl
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

PYTHONPATH = str(Path(__file__).parents[1])  # with which a driver finds this module


class Entry(NamedTuple):
    event: str  # begins, ends, fails, or collides with another hook on one of its devices
    hook: str
    subject: str  # CLAIM.REQUEST, but the device for a reset and under the device plugin API
    at: float
    pid: int
    devices: list[str]


def subject_of(allocation):
    if allocation.claim:
        return f"{allocation.claim['metadata']['name']}.{allocation.request}"
    return allocation.devices[0].id


@contextlib.contextmanager
def noted(directory, hook, subject, devices):
    ids = [device.id for device in devices]

    def note(event):
        entry = Entry(event, hook, subject, time.monotonic(), os.getpid(), ids)
        with open(directory / "journal", "a") as journal:
            journal.write(json.dumps(entry) + "\n")

    with contextlib.ExitStack() as stack:
        for id_ in ids:  # a lock, so that a hook counts as running until its process dies
            lock = stack.enter_context(open(directory / f"{id_}.lock", "a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                note("collides")
        note("begins")
        try:
            yield
        except Exception:
            note("fails")
            raise
        note("ends")


def read(directory, skip=0):
    lines = (directory / "journal").read_text().split("\n")[skip:-1]
    return [Entry(*json.loads(line)) for line in lines]
