"""A DRA driver that a test steers through the files of the directory $PUPPET, and watches there.

count   how many devices there are; they are discovered in a new order each time
boot    the boot ID
crash   the process kills itself at this step, counted from when the file appeared
hooks   gets a line per hook call, and `scans` one per discovery
"""

import os
import random
import signal
from pathlib import Path

import nodeplug
from nodeplug._lib.host.procfs import PROC

HERE = Path(os.environ["PUPPET"])
steps = 0


def step():
    global steps
    if (crash := HERE / "crash").exists():
        steps += 1
        if steps == int(crash.read_text()):
            crash.rename(HERE / "crashed")
            os.kill(os.getpid(), signal.SIGKILL)


def stepping(change):
    """Make a step of the moments before and after a record or a spec changes."""

    def changed(*paths, **options):
        counts = str(paths[-1]).endswith(".json")
        if counts:
            step()
        change(*paths, **options)
        if counts:
            step()

    return changed


def note(file, line):
    with open(HERE / file, "a") as notes:
        print(line, file=notes)


os.replace, os.unlink = stepping(os.replace), stepping(os.unlink)
PROC.boot_id = (HERE / "boot").read_text


class Puppet(nodeplug.Driver):
    name = HERE.name
    watch = (HERE / "count",)

    def discover(self):
        count = int((HERE / "count").read_text())
        note("scans", count)
        for i in random.sample(range(count), count):
            node = nodeplug.DeviceNode("/dev/zero", f"/dev/puppet{i}")
            yield nodeplug.Device(f"d-{i}", resource="puppet", nodes=[node], capacity={"x": "0.5"})

    def reset(self, device):
        note("hooks", f"reset {device.id}")
        step()

    def prepare(self, allocation):
        note("hooks", f"prepare {allocation.id}")
        step()
        return nodeplug.Edits(env={"BOOT": (HERE / "boot").read_text()})

    def unprepare(self, allocation):
        note("hooks", f"unprepare {allocation.id}")
        step()
