"""The driver under test, with a resource under each API.

Each file in mishaps/ befalls the one hook that takes it. A hook always fails while there is a file
in broken/ named HOOK-SUBJECT.
"""

import contextlib
import os
import time
from pathlib import Path

import nodeplug
from nodeplug._lib.kube import client
from tools import hook_journal

ROOT = Path(os.environ["SOAK_ROOT"])
SLOW, STUCK = float(os.environ["SOAK_SLOW"]), float(os.environ["SOAK_STUCK"])

client._SILENT_SECONDS = SLOW  # scaled like the timeouts


def take_a_mishap():
    for path in sorted((ROOT / "mishaps").iterdir()):
        with contextlib.suppress(FileNotFoundError):  # another hook was quicker
            path.unlink()
            return path.suffix[1:]
    return "0"


def work(hook, subject, devices):
    with hook_journal.noted(ROOT, hook, subject, devices):
        mishap = "refuse" if (ROOT / "broken" / f"{hook}-{subject}").exists() else take_a_mishap()
        if mishap == "refuse":
            raise nodeplug.PrepareError("injected")
        if mishap == "crash":
            raise RuntimeError("injected")
        time.sleep(0.01 + int(mishap) / 1000)


class Soak(nodeplug.Driver):
    name = "soak.example"
    watch = (f"{ROOT}/dev/*",)
    parallel_hooks = int(os.environ["SOAK_SLOTS"])
    timeouts = nodeplug.Timeouts(allocate=SLOW, pre_start=SLOW, dra=SLOW, stuck=STUCK)
    unprepare_optional = True

    def discover(self):
        for api in ("device-plugin", "dra"):
            yield nodeplug.Resource(api, api=api)
            for path in ROOT.glob(f"dev/{api}-*"):
                node = nodeplug.DeviceNode(str(path), f"/dev/soak/{path.name}")
                yield nodeplug.Device(path.name, resource=api, nodes=[node])

    def reset(self, device):
        work("reset", device.id, [device])

    def prepare(self, allocation):
        if allocation.api == "dra":
            (ROOT / "prepared" / allocation.id).touch()
        work("prepare", hook_journal.subject_of(allocation), allocation.devices)
        return nodeplug.Edits(env={"SOAK_MINOR": allocation.devices[0].id.rpartition("-")[2]})

    def unprepare(self, allocation):
        work("unprepare", hook_journal.subject_of(allocation), allocation.devices)
        (ROOT / "prepared" / allocation.id).unlink(missing_ok=True)
