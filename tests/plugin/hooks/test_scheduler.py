"""The rules of whose turn it is, over seeded random arrivals, hook times and cancellations."""

import itertools
import random
from collections import Counter

import pytest

import nodeplug
from nodeplug.plugin.hooks.scheduler import ConflictKeys, HookScheduler, QueueEntry, Slot

CARD_OF = {"a0": "a", "a1": "a", "a2": "a", "b0": "b", "b1": "b", "c": "c", "d": "d", "e": "e"}
ALLOWANCE = 10


def conflict_keys(devices):
    return frozenset(key for device in devices for key in (device, CARD_OF[device]))


class Operation:
    """Holds a claim and then devices, and runs stages of hooks with pauses between them."""

    def __init__(self, entry, rng):
        self.entry = entry
        self.devices = rng.sample(sorted(CARD_OF), rng.choice([1, 1, 1, 2, 4]))
        self.to_hold = [self.devices] if entry.urgent else [[rng.randrange(12)], self.devices]
        resets = [] if entry.urgent else [[[device] for device in self.devices]]
        self.stages = [*resets, [self.devices]]
        self.holding, self.asked_for = set(), None
        self.lined_up = self.dropped = False


class World:
    def __init__(self, seed, slots):
        self.rng, self.slots = random.Random(seed), slots
        self.scheduler = HookScheduler(slots)
        self.now, self.operations, self.began, self.queues = 0.0, {}, {}, {}
        self.seen = Counter()

    def run(self):
        for _ in range(400):
            self.rng.choice([self.arrive, self.cancel, self.wait, *[self.progress] * 9])()
            self.advance()
        for _ in range(20_000):
            if not self.operations:
                break
            self.progress()
            self.advance()
        assert not self.operations, "deadlock"
        assert (self.scheduler.queued, self.scheduler.running) == (0, [])

    def arrive(self):
        if len(self.operations) < 12:
            entry = self.scheduler.arrive(urgent=self.rng.random() < 0.25)
            self.operations[entry] = Operation(entry, self.rng)

    def wait(self):
        self.now += self.rng.choice([0.1, 3, ALLOWANCE])

    def cancel(self):
        """An Allocate is abandoned, or an unprepare overtakes."""
        if self.operations and self.rng.random() < 0.4:
            self.drop(self.rng.choice(list(self.operations.values())))

    def drop(self, operation):
        operation.dropped, operation.asked_for = True, None
        self.scheduler.drop(operation.entry)

    def progress(self):
        if not self.operations:
            return
        operation = self.rng.choice(list(self.operations.values()))
        entry = operation.entry
        if entry.running:
            self.scheduler.returned(self.rng.choice(entry.running))
        elif operation.asked_for or entry.waiting:
            pass
        elif operation.dropped or not (operation.stages or entry.expected):
            self.scheduler.leave(entry)
            del self.operations[entry]
            for queue in self.queues.values():
                if operation in queue:
                    queue.remove(operation)
        elif operation.to_hold:
            operation.asked_for = operation.to_hold.pop(0)
            for key in operation.asked_for:
                self.queues.setdefault(key, []).append(operation)
            self.scheduler.hold(entry, operation.asked_for)
        elif not operation.lined_up:
            operation.lined_up = True
            self.scheduler.expect(entry, conflict_keys(operation.devices))
        elif operation.stages:
            for devices in operation.stages.pop(0):
                self.scheduler.ask(Slot(entry, conflict_keys(devices), ALLOWANCE, devices=devices))
        else:
            self.scheduler.rest(entry)

    def advance(self):
        begun = {entry for entry in self.operations if entry.begun}
        slots = []
        for granted in self.scheduler.advance(self.now):
            if isinstance(granted, QueueEntry):
                self.held(self.operations[granted])
            else:
                self.began[granted] = self.now
                slots.append(granted)
        for slot in slots:
            self.check_order(slot, begun)
        self.check_overlap()
        self.check_no_needless_wait()
        self.check_slowness()

    def held(self, operation):
        """Nothing is held twice, and it is handed on in order of asking."""
        assert all(self.queues[key][0] is operation for key in operation.asked_for)
        operation.holding.update(operation.asked_for)
        operation.asked_for = None

    def check_overlap(self):
        """No more hooks run than there are slots, and no two on related hardware."""
        running = self.scheduler.running
        assert len(running) <= self.slots
        for one, other in itertools.combinations(running, 2):
            assert one.conflict_keys.isdisjoint(other.conflict_keys)
            self.seen["side by side in one job"] += one.entry is other.entry
        for slot in running:
            assert set(slot.devices) <= self.operations[slot.entry].holding
            self.seen["held after its caller left"] += self.operations[slot.entry].dropped
        for one, other in itertools.combinations(self.operations.values(), 2):
            assert one.holding.isdisjoint(other.holding)

    def check_order(self, slot, begun):
        """A dropped job gets nothing; an Allocate passes; others take turns."""
        entry = slot.entry
        assert not self.operations[entry].dropped
        if self.slots > 1:
            return
        rivals = [t for t in self.operations if t is not entry and (t.expected or t.waiting)]
        if entry.urgent:
            self.seen["passed between hooks"] += any(t in begun for t in rivals)
        else:
            assert not any(t.urgent for t in rivals)
            assert not any(t in begun for t in rivals), "a job was not run to its end"
            assert entry in begun or all(t.seniority < entry.seniority for t in rivals)

    def check_no_needless_wait(self):
        """A hook waits only for a slot, or for a job with hardware in common."""
        active = [t for t in self.operations if t.expected or t.waiting or t.running]
        kept = sum(not (t.running or t.waiting) for t in active)
        for entry in active:
            others = [t for t in active if t is not entry]
            for slot in entry.waiting:
                assert (
                    len(self.scheduler.running) + kept >= self.slots
                    or any(slot.conflict_keys & t.conflict_keys for t in others)
                    or any(slot.conflict_keys & t.conflict_keys for t in entry.running)
                )
        for operation in self.operations.values():
            if operation.asked_for:
                assert any(self.queues[key][0] is not operation for key in operation.asked_for)

    def check_slowness(self):
        """Only a hook's own time counts, and no Allocate waits for a slow one."""
        slow = [t for t in self.scheduler.running if self.now >= self.began[t] + ALLOWANCE]
        assert self.scheduler.slow(self.now) == slow
        assert self.scheduler.is_saturated(self.now) == (len(slow) == self.slots)
        self.seen["jammed"] += len(slow) == self.slots
        blocked = self.scheduler.blocked(self.now)
        for entry, operation in self.operations.items():
            waits = bool(operation.asked_for or entry.waiting)
            holders = [self.queues[key][0].entry for key in operation.asked_for or ()]
            behind_slow = len(slow) == self.slots or any(
                slot.entry in holders or slot.conflict_keys & entry.conflict_keys for slot in slow
            )
            assert (entry in blocked) == (entry.urgent and waits and behind_slow)
        for entry in blocked:
            self.seen["hopeless"] += 1
            self.drop(self.operations[entry])


@pytest.mark.parametrize("slots", [1, 2, 3, 8])
def test_the_rules_hold_in_any_interleaving(slots):
    seen = Counter()
    for seed in range(60):
        world = World(seed, slots)
        try:
            world.run()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        seen += world.seen
    expected = {"held after its caller left", "hopeless"}
    expected |= {"passed between hooks", "jammed"} if slots == 1 else {"side by side in one job"}
    assert expected <= set(+seen), "the worlds never reached these"


def test_jobs_that_wait_for_one_card_leave_the_slots_to_others():
    scheduler = HookScheduler(2)
    slots = [
        Slot(scheduler.arrive(), conflict_keys([device]), ALLOWANCE)
        for device in ("a0", "a1", "a2", "c")
    ]
    for slot in slots:
        scheduler.ask(slot)
    assert scheduler.advance(0) == [slots[0], slots[3]]
    scheduler.returned(slots[0])
    assert scheduler.advance(1) == [], "the first job has not ended, and keeps its card"
    scheduler.leave(slots[0].entry)
    assert scheduler.advance(1) == [slots[1]]


def test_a_hang_does_not_spread_through_a_job_that_waits_for_it():
    scheduler = HookScheduler(3)
    hung, both, other = (
        Slot(scheduler.arrive(), conflict_keys(devices), ALLOWANCE)
        for devices in (["a0"], ["a1", "b0"], ["b1"])
    )
    for slot in (hung, both, other):
        scheduler.ask(slot)
    assert scheduler.advance(0) == [hung]
    assert scheduler.advance(ALLOWANCE) == [other]


def uses(*sets):
    return {"consumesCounters": [{"counterSet": name, "counters": {}} for name in sets]}


@pytest.mark.parametrize(
    ("one", "other", "related"),
    [
        ({"id": "0"}, {"id": "0"}, True),
        ({"id": "0"}, {"id": "0", "resource": "example.ai/r"}, True),
        ({"id": "0"}, {"id": "0", "resource": "other"}, False),
        ({"id": "c0"}, {"id": "half", "resource": "other", "part_of": "c0"}, True),
        ({"id": "x", "part_of": "bus"}, {"id": "y", "part_of": "bus"}, True),
        ({"id": "x", "part_of": "c0"}, {"id": "y", "part_of": "c1"}, False),
        ({"id": "top"}, {"id": "quarter", "part_of": "middle"}, True),
        ({"id": "x", "part_of": "y"}, {"id": "y", "part_of": "x"}, True),
        ({"id": "x", "dra": uses("m", "n")}, {"id": "y", "dra": uses("n")}, True),
        ({"id": "x", "dra": uses("m")}, {"id": "y", "dra": uses("n")}, False),
        ({"id": "x", "dra": {"consumesCounters": 3}}, {"id": "y", "dra": uses()}, False),
    ],
)
def test_what_devices_have_in_common(one, other, related):
    pair = [nodeplug.Device(**{"resource": "r", **fields}) for fields in (one, other)]
    conflicts = ConflictKeys("example.ai")
    conflicts.learn([*pair, nodeplug.Device("middle", resource="r", part_of="top")])
    assert bool(conflicts.conflict_keys(pair[:1]) & conflicts.conflict_keys(pair[1:])) == related
