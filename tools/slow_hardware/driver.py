"""A driver of slow hardware, set up by the JSON in $SLOW.

Its `directory` has a journal of its hooks, and holds/: a hook does not end while there is a file
there named HOOK, or HOOK-SUBJECT.
"""

import dataclasses
import json
import os
import time
from pathlib import Path

import nodeplug
from tools import hook_journal

SETTINGS = json.loads(os.environ["SLOW"])
HERE = Path(SETTINGS["directory"])
DEFAULT_TIMEOUTS = dataclasses.asdict(nodeplug.Timeouts())


def work(hook, subject, devices):
    with hook_journal.noted(HERE, hook, subject, devices):
        time.sleep(SETTINGS["seconds"].get(hook, 0))
        while any((HERE / "holds" / name).exists() for name in (hook, f"{hook}-{subject}")):
            time.sleep(0.05)


class Slow(nodeplug.Driver):
    name = HERE.name
    parallel_hooks = SETTINGS["parallel_hooks"]
    timeouts = nodeplug.Timeouts(
        **{
            field: DEFAULT_TIMEOUTS[field] * SETTINGS["scale"]
            for field in ("allocate", "pre_start", "dra", "stuck")
        }
    )
    unprepare_optional = True

    def discover(self):
        for index in range(SETTINGS["devices"]):
            node = nodeplug.DeviceNode("/dev/zero", f"/dev/slow/d-{index}")
            yield nodeplug.Device(f"d-{index}", resource="slow", nodes=[node])

    def reset(self, device):
        work("reset", device.id, [device])

    def prepare(self, allocation):
        work("prepare", hook_journal.subject_of(allocation), allocation.devices)
        return nodeplug.Edits(env={f"PREPARED_{allocation.request or 'device'}": "yes"})

    def unprepare(self, allocation):
        work("unprepare", hook_journal.subject_of(allocation), allocation.devices)
