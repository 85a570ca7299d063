"""The rules of whose turn it is, over seeded random arrivals, hook times and cancellations."""

import itertools
import random
from collections import Counter

import pytest

import nodeplug
from nodeplug.plugin.hooks.scheduler import HookScheduler, Kinship, Ticket, Turn

CARD_OF = {"a0": "a", "a1": "a", "a2": "a", "b0": "b", "b1": "b", "c": "c", "d": "d", "e": "e"}
ALLOWANCE = 10


def hardware(devices):
    return frozenset(key for device in devices for key in (device, CARD_OF[device]))


class Job:
    """Holds a claim and then devices, and runs stages of hooks with pauses between them."""

    def __init__(self, ticket, rng):
        self.ticket = ticket
        self.devices = rng.sample(sorted(CARD_OF), rng.choice([1, 1, 1, 2, 4]))
        self.to_hold = [self.devices] if ticket.urgent else [[rng.randrange(12)], self.devices]
        resets = [] if ticket.urgent else [[[device] for device in self.devices]]
        self.stages = [*resets, [self.devices]]
        self.holding, self.asked_for = set(), None
        self.lined_up = self.dropped = False


class World:
    def __init__(self, seed, slots):
        self.rng, self.slots = random.Random(seed), slots
        self.scheduler = HookScheduler(slots)
        self.now, self.jobs, self.began, self.queues = 0.0, {}, {}, {}
        self.seen = Counter()

    def run(self):
        for _ in range(400):
            self.rng.choice([self.arrive, self.cancel, self.wait, *[self.progress] * 9])()
            self.advance()
        for _ in range(20_000):
            if not self.jobs:
                break
            self.progress()
            self.advance()
        assert not self.jobs, "deadlock"
        assert (self.scheduler.queued, self.scheduler.running) == (0, [])

    def arrive(self):
        if len(self.jobs) < 12:
            ticket = self.scheduler.arrive(urgent=self.rng.random() < 0.25)
            self.jobs[ticket] = Job(ticket, self.rng)

    def wait(self):
        self.now += self.rng.choice([0.1, 3, ALLOWANCE])

    def cancel(self):
        """An Allocate is abandoned, or an unprepare overtakes."""
        if self.jobs and self.rng.random() < 0.4:
            self.drop(self.rng.choice(list(self.jobs.values())))

    def drop(self, job):
        job.dropped, job.asked_for = True, None
        self.scheduler.drop(job.ticket)

    def progress(self):
        if not self.jobs:
            return
        job = self.rng.choice(list(self.jobs.values()))
        ticket = job.ticket
        if ticket.running:
            self.scheduler.returned(self.rng.choice(ticket.running))
        elif job.asked_for or ticket.waiting:
            pass
        elif job.dropped or not (job.stages or ticket.expected):
            self.scheduler.leave(ticket)
            del self.jobs[ticket]
            for queue in self.queues.values():
                if job in queue:
                    queue.remove(job)
        elif job.to_hold:
            job.asked_for = job.to_hold.pop(0)
            for key in job.asked_for:
                self.queues.setdefault(key, []).append(job)
            self.scheduler.hold(ticket, job.asked_for)
        elif not job.lined_up:
            job.lined_up = True
            self.scheduler.expect(ticket, hardware(job.devices))
        elif job.stages:
            for devices in job.stages.pop(0):
                self.scheduler.ask(Turn(ticket, hardware(devices), ALLOWANCE, devices=devices))
        else:
            self.scheduler.rest(ticket)

    def advance(self):
        begun = {ticket for ticket in self.jobs if ticket.begun}
        turns = []
        for granted in self.scheduler.advance(self.now):
            if isinstance(granted, Ticket):
                self.held(self.jobs[granted])
            else:
                self.began[granted] = self.now
                turns.append(granted)
        for turn in turns:
            self.check_order(turn, begun)
        self.check_overlap()
        self.check_no_needless_wait()
        self.check_slowness()

    def held(self, job):
        """Nothing is held twice, and it is handed on in order of asking."""
        assert all(self.queues[key][0] is job for key in job.asked_for)
        job.holding.update(job.asked_for)
        job.asked_for = None

    def check_overlap(self):
        """No more hooks run than there are slots, and no two on related hardware."""
        running = self.scheduler.running
        assert len(running) <= self.slots
        for one, other in itertools.combinations(running, 2):
            assert one.hardware.isdisjoint(other.hardware)
            self.seen["side by side in one job"] += one.ticket is other.ticket
        for turn in running:
            assert set(turn.devices) <= self.jobs[turn.ticket].holding
            self.seen["held after its caller left"] += self.jobs[turn.ticket].dropped
        for one, other in itertools.combinations(self.jobs.values(), 2):
            assert one.holding.isdisjoint(other.holding)

    def check_order(self, turn, begun):
        """A dropped job gets nothing; an Allocate passes; others take turns."""
        ticket = turn.ticket
        assert not self.jobs[ticket].dropped
        if self.slots > 1:
            return
        rivals = [t for t in self.jobs if t is not ticket and (t.expected or t.waiting)]
        if ticket.urgent:
            self.seen["passed between hooks"] += any(t in begun for t in rivals)
        else:
            assert not any(t.urgent for t in rivals)
            assert not any(t in begun for t in rivals), "a job was not run to its end"
            assert ticket in begun or all(t.seniority < ticket.seniority for t in rivals)

    def check_no_needless_wait(self):
        """A hook waits only for a slot, or for a job with hardware in common."""
        active = [t for t in self.jobs if t.expected or t.waiting or t.running]
        kept = sum(not (t.running or t.waiting) for t in active)
        for ticket in active:
            others = [t for t in active if t is not ticket]
            for turn in ticket.waiting:
                assert (
                    len(self.scheduler.running) + kept >= self.slots
                    or any(turn.hardware & t.hardware for t in others)
                    or any(turn.hardware & t.hardware for t in ticket.running)
                )
        for job in self.jobs.values():
            if job.asked_for:
                assert any(self.queues[key][0] is not job for key in job.asked_for)

    def check_slowness(self):
        """Only a hook's own time counts, and no Allocate waits for a slow one."""
        slow = [t for t in self.scheduler.running if self.now >= self.began[t] + ALLOWANCE]
        assert self.scheduler.slow(self.now) == slow
        assert self.scheduler.is_jammed(self.now) == (len(slow) == self.slots)
        self.seen["jammed"] += len(slow) == self.slots
        hopeless = self.scheduler.hopeless(self.now)
        for ticket, job in self.jobs.items():
            waits = bool(job.asked_for or ticket.waiting)
            holders = [self.queues[key][0].ticket for key in job.asked_for or ()]
            behind_slow = len(slow) == self.slots or any(
                turn.ticket in holders or turn.hardware & ticket.hardware for turn in slow
            )
            assert (ticket in hopeless) == (ticket.urgent and waits and behind_slow)
        for ticket in hopeless:
            self.seen["hopeless"] += 1
            self.drop(self.jobs[ticket])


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
    turns = [
        Turn(scheduler.arrive(), hardware([device]), ALLOWANCE)
        for device in ("a0", "a1", "a2", "c")
    ]
    for turn in turns:
        scheduler.ask(turn)
    assert scheduler.advance(0) == [turns[0], turns[3]]
    scheduler.returned(turns[0])
    assert scheduler.advance(1) == [], "the first job has not ended, and keeps its card"
    scheduler.leave(turns[0].ticket)
    assert scheduler.advance(1) == [turns[1]]


def test_a_hang_does_not_spread_through_a_job_that_waits_for_it():
    scheduler = HookScheduler(3)
    hung, both, other = (
        Turn(scheduler.arrive(), hardware(devices), ALLOWANCE)
        for devices in (["a0"], ["a1", "b0"], ["b1"])
    )
    for turn in (hung, both, other):
        scheduler.ask(turn)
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
    kinship = Kinship("example.ai")
    kinship.learn([*pair, nodeplug.Device("middle", resource="r", part_of="top")])
    assert bool(kinship.hardware(pair[:1]) & kinship.hardware(pair[1:])) == related
