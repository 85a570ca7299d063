"""The invariants, as functions of what was observed."""

import collections
import enum
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

SLOW, STUCK = 2, 4  # the driver's Timeouts, in seconds
LAG = 0.5  # from a hook's end to its record on disk, or to the kubelet's hearing of it
# Of one process since it first served. Pools of threads fill up over time.
ALLOWED_GROWTH = {"threads": 12, "descriptors": 6, "MiB": 12}


class Harm(enum.Enum):
    """What a fault may cost a pod, and how Kubernetes then words that."""

    NO_OFFER = (
        "^OutOf|no healthy devices present|requested number of devices unavailable"
        "|cannot allocate unregistered device|previously allocated devices are no longer healthy"
        "|unknown device '|' is unhealthy: |' is no longer on offer: |' is not free: "
    )
    NO_PLUGIN = (
        f"{NO_OFFER}|code = (Unavailable|Canceled)|unknown Device Plugin|endpoint .* stopped"
        "|no longer served by this instance|the plugin (is stopping|has stopped|restarts)"
    )
    NO_DISK = "No space left on device"
    NO_TURN = "code = DeadlineExceeded"
    FAILED_HOOK = "injected|hook raised RuntimeError"
    # The runtime never tries again to start a container, if its caller has gone in mid-start.
    NO_KUBELET = "^StartError: .*(context canceled|signal: killed)"
    NO_RUNTIME = "^(StartError|Unknown|ContainerStatusUnknown|StartUnseen): "
    NO_NRI = "^NoLink: "


@dataclass
class Excuse:
    harm: Harm
    lanes: tuple[str, ...]
    start: float
    end: float = math.inf
    naming: str = ""  # a device that the refusal must name

    @property
    def is_open(self):
        return self.end == math.inf


class Refusal(NamedTuple):
    """A pod that was rejected, or whose container failed, at some moment in between."""

    pod: str
    lane: str
    text: str  # "Reason: message"
    earliest: float
    latest: float


@dataclass
class Life:
    """A process of the driver."""

    slots: int
    ended: float = math.inf


class Sighting(NamedTuple):
    """A live container, from its process and not from any record."""

    pod: str
    told: int  # the device number of the hardware that its plugin named
    has: int  # that of its node


def excuse_for(refusal, excuses):
    for excuse in excuses:
        meets = excuse.start <= refusal.latest and refusal.earliest <= excuse.end
        fits = re.search(excuse.harm.value, refusal.text) and excuse.naming in refusal.text
        if meets and fits and refusal.lane in excuse.lanes:
            return excuse
    return None


def excuses_of_hooks(journal, lives, now):
    """A hook's own device may cost a pod. Others may only if it is slow, and in the last slot."""
    lanes = ("device-plugin",)  # under DRA the kubelet tries again
    for begun, outcome in _runs(journal):
        life = lives[begun.pid]
        end = outcome.at if outcome else min(life.ended, now)
        if outcome and outcome.event == "fails" and begun.hook == "prepare":
            if begun.subject in begun.devices:
                yield Excuse(Harm.FAILED_HOOK, lanes, begun.at, end + LAG)
        elif end - begun.at > SLOW - 0.1:  # the plugin's stopwatch starts a little sooner
            slow = begun.at + SLOW - 0.1, end + LAG
            if life.slots == 1:
                yield Excuse(Harm.NO_OFFER, lanes, *slow)
                yield Excuse(Harm.NO_TURN, lanes, *slow)
            elif begun.subject.startswith(lanes):
                yield Excuse(Harm.NO_TURN, lanes, *slow, naming=begun.devices[0])
                if begun.hook == "prepare":  # its pod is rejected, so the next gets its device
                    yield Excuse(Harm.NO_OFFER, lanes, *slow, naming="Available: 0")


def _runs(journal):
    """Each hook's first entry, and its last one if it has returned."""
    running = {}
    for entry in journal:
        key = entry.pid, entry.hook, entry.subject
        if entry.event == "begins":
            running[key] = entry
        elif entry.event in ("ends", "fails") and key in running:
            yield running.pop(key), entry
    yield from ((entry, None) for entry in running.values())


def overlaps(journal, lives):
    running = collections.Counter()
    for entry in journal:
        running[entry.pid] += {"begins": 1, "collides": 0}.get(entry.event, -1)
        if entry.event == "collides":
            yield f"{entry.hook} of {entry.subject} met another hook on {entry.devices}"
        elif running[entry.pid] > lives[entry.pid].slots:
            yield f"{entry.hook} of {entry.subject} began without a free slot"


def repeats(journal, lives, excuses):
    """Finished hooks that began again for one tenant, though their end could be recorded."""

    def could_be_lost(entry):
        life = lives[entry.pid]
        disks = (excuse for excuse in excuses if excuse.harm is Harm.NO_DISK)
        if life.ended < entry.at + LAG:
            return True
        return any(disk.start - LAG <= entry.at <= disk.end for disk in disks)

    finished = collections.defaultdict(dict)  # for the present tenant of each device
    for entry in journal:
        done, key = finished[entry.devices[0]], (entry.hook, entry.subject)
        if entry.event == "ends":
            done[key] = entry
        elif entry.event == "begins":
            allocate = entry.hook == "prepare" and entry.subject in entry.devices
            earlier = None if allocate else done.pop(key, None)
            if earlier and not could_be_lost(earlier):
                yield f"{entry.hook} of {entry.subject} ended at {earlier.at:.1f}, and ran again"
            undoing = entry.hook == "unprepare"
            for other in list(done):
                if allocate or undoing != (other[0] == "unprepare"):
                    del done[other]


def trespasses(sightings):
    """Of containers that all ran at one moment."""
    holders = collections.defaultdict(set)
    for pod, told, has in sightings:
        holders[has].add(pod)
        if told != has:
            yield f"pod {pod} has the node {has:#x} instead of its own, {told:#x}"
    for node, pods in holders.items():
        if len(pods) > 1:
            yield f"the node {node:#x} is in two pods: {sorted(pods)}"


def diagnosis(pod, findings):
    """The ID of the first error or warning that names the pod, or None."""
    serious = (finding for finding in findings if finding.severity != "info")
    return next((finding.id for finding in serious if f"default/{pod}" in finding.pods), None)


def wrong_offer(where, offered, plugged, may_lack=0):
    if not offered <= plugged or len(plugged - offered) > may_lack:
        yield f"{where} has {sorted(offered)}, not {sorted(plugged)}"


def leaks(usage, baseline):
    for name, allowed in ALLOWED_GROWTH.items():
        if usage[name] > baseline[name] + allowed:
            yield f"{name} grew from {baseline[name]} to {usage[name]}"


def has_crashed(log):
    """The log has a traceback other than a mishap's. One that a plugin logs is a line of JSON."""
    tracebacks = (line for line in log.splitlines() if "Traceback" in line)
    return any('\\nRuntimeError: injected"' not in line for line in tracebacks)
