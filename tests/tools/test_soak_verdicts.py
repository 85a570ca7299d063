"""Each invariant of the soak can fail, and does not for what is allowed."""

import collections
import json
from random import Random
from types import SimpleNamespace

import pytest

from nodeplug.doctor.report import Finding
from tools import hook_journal
from tools.soak import faults, verdicts
from tools.soak.traffic import outcome_of
from tools.soak.verdicts import SLOW, Excuse, Harm, Life, Refusal, Sighting

MINE, OTHER = "device-plugin-10", "device-plugin-11"
UNAVAILABLE = "UnexpectedAdmissionError: requested number of devices unavailable for soak"
NO_TURN = "UnexpectedAdmissionError: rpc error: code = DeadlineExceeded desc = waited"


def run(hook, subject, at, seconds=0.1, *, end="ends", pid=1, device=None):
    """The entries of one hook. Without an `end` it never returns."""
    begun = hook_journal.Entry("begins", hook, subject, at, pid, [device or subject])
    return [begun, *[begun._replace(event=end, at=at + seconds)] * bool(end)]


def steps(*hooks, device="dra-20"):
    """One a second, as "HOOK" or "HOOK SUBJECT"."""
    words = [(*hook.split(), device)[:2] for hook in hooks]
    return [entry for at, both in enumerate(words) for entry in run(*both, at, device=device)]


def test_a_node_in_two_pods_is_seen_whatever_the_pods_were_told():
    assert not any(verdicts.trespasses([Sighting("p", 1, 1), Sighting("q", 2, 2)]))
    assert list(verdicts.trespasses([Sighting("p", 1, 1), Sighting("q", 2, 1)])) == [
        "pod q has the node 0x1 instead of its own, 0x2",
        "the node 0x1 is in two pods: ['p', 'q']",
    ]


def test_hooks_that_meet_on_a_device_or_exceed_the_slots(tmp_path):
    def overlaps(second, slots):
        (tmp_path / "journal").write_text("")
        with (
            hook_journal.noted(tmp_path, "reset", "a", [SimpleNamespace(id="a")]),
            hook_journal.noted(tmp_path, "prepare", "c.r", [SimpleNamespace(id=second)]),
        ):
            pass
        lives = collections.defaultdict(lambda: Life(slots))
        return list(verdicts.overlaps(hook_journal.read(tmp_path), lives))

    assert overlaps("b", slots=8) == []
    assert overlaps("a", slots=8) == ["prepare of c.r met another hook on ['a']"]
    assert overlaps("b", slots=1) == ["prepare of c.r began without a free slot"]


@pytest.mark.parametrize(
    ("hooks", "repeated"),
    [
        (["reset", "prepare c", "unprepare c"] * 2, []),
        (["reset", "unprepare c", "reset", "prepare d"], []),
        (["prepare", "prepare", "reset", "prepare", "reset"], []),  # each Allocate has a new tenant
        (["prepare", "reset", "reset"], ["reset"]),
        (["reset", "prepare c", "reset", "prepare c"], ["reset", "prepare"]),
        (["reset", "prepare c", "unprepare c", "unprepare c"], ["unprepare"]),
    ],
)
def test_a_finished_hook_that_runs_again(hooks, repeated):
    found = verdicts.repeats(steps(*hooks), {1: Life(1)}, [])
    assert [text.split()[0] for text in found] == repeated


def test_only_a_lost_record_lets_a_hook_run_again():
    def repeats(life, *excuses, end="ends"):
        journal = run("reset", MINE, 10, end=end) + run("reset", MINE, 20, pid=2)
        return any(verdicts.repeats(journal, {1: life, 2: Life(1)}, excuses))

    assert repeats(Life(1, ended=15))
    assert repeats(Life(1), Excuse(Harm.NO_DISK, (), 14, 15), Excuse(Harm.NO_PLUGIN, (), 9, 21))
    assert not repeats(Life(1, ended=10.2))
    assert not repeats(Life(1), Excuse(Harm.NO_DISK, (), 9, 11))
    assert not repeats(Life(1), end="fails")


@pytest.mark.parametrize(
    ("change", "explained"),
    [
        ({}, True),
        ({"earliest": 12.1, "latest": 13}, False),
        ({"earliest": 9, "latest": 9.9}, False),
        ({"lane": "agent"}, False),
        ({"text": "StartError: failed to create containerd task: no such device"}, False),
        ({"text": "NoDevice:  (exit code 42)"}, False),
    ],
)
def test_a_fault_explains_a_refusal_only_at_its_time_in_its_lane_and_words(change, explained):
    refusal = Refusal("p", "device-plugin", UNAVAILABLE, 11, 11.5)._replace(**change)
    harms = [Harm.NO_PLUGIN, Harm.NO_KUBELET, Harm.NO_DISK]
    excuses = [Excuse(harm, ("device-plugin",), 10, 12) for harm in harms]
    assert bool(verdicts.excuse_for(refusal, excuses)) == explained


@pytest.mark.parametrize(
    ("slots", "hook", "text", "explained"),
    [
        (1, run("reset", OTHER, 0, SLOW + 1), NO_TURN, True),
        (1, run("unprepare", "c.r", 0, end=None, device="dra-20"), UNAVAILABLE, True),
        (1, run("reset", OTHER, 1, SLOW - 0.5), NO_TURN, False),
        (8, run("reset", OTHER, 0, SLOW + 1), NO_TURN, False),
        (8, run("reset", OTHER, 0, SLOW + 1), UNAVAILABLE, False),
        (8, run("prepare", MINE, 0, SLOW + 1), f"{NO_TURN} on {MINE}", True),
        (8, run("prepare", MINE, 0, SLOW + 1), f"{UNAVAILABLE}. Available: 0", True),
        (8, run("prepare", MINE, 1, SLOW - 0.5), f"{UNAVAILABLE}. Available: 0", False),
        (8, run("reset", OTHER, 0, SLOW + 1), f"{UNAVAILABLE}. Available: 0", False),
        (1, run("prepare", MINE, SLOW, end="fails"), "Unexpected: injected", True),
        (1, run("prepare", "c.r", SLOW, end="fails", device="dra-20"), "Unex: injected", False),
    ],
)
def test_only_a_slow_hook_in_the_last_slot_costs_others_pods(slots, hook, text, explained):
    excuses = verdicts.excuses_of_hooks(hook, {1: Life(slots)}, now=SLOW + 1)
    refusal = Refusal("p", "device-plugin", text, 1, SLOW + 0.5)
    assert bool(verdicts.excuse_for(refusal, excuses)) == explained


def test_each_failure_of_a_pod_is_a_refusal():
    def ended(code, **more):
        return {"terminated": {"exitCode": code, **more}}

    assert outcome_of({"phase": "Running"}, {"state": {"running": {}}}) is None
    assert outcome_of({"phase": "Succeeded"}, {"state": ended(0)}) == "served"
    assert outcome_of({"phase": "Failed", "reason": "OutOfx", "message": "m"}, {}) == "OutOfx: m"
    unstarted = {"state": ended(128, reason="StartError", message="m")}
    assert outcome_of({"phase": "Failed"}, unstarted) == "StartError: m (exit code 128)"
    restarted = {"restartCount": 1, "lastState": ended(42), "state": {"running": {}}}
    assert outcome_of({"phase": "Running"}, restarted).startswith("NoDevice")
    for year, reason in [(1970, "StartUnseen"), (2026, "Error")]:
        killed = {"state": ended(143, reason="Error", startedAt=f"{year}-01-01T00:00:00Z")}
        assert outcome_of({"phase": "Failed"}, killed).startswith(f"{reason}:")


def test_a_stuck_pod_needs_a_finding_of_its_own():
    findings = [
        Finding("a", "error", "", [], "", pods=["default/named"]),
        Finding("b", "info", "", [], "", pods=["default/noted"]),
    ]
    assert verdicts.diagnosis("named", findings) == "a"
    assert verdicts.diagnosis("noted", findings) is verdicts.diagnosis("other", findings) is None


def test_offers_leaks_and_tracebacks():
    assert any(verdicts.wrong_offer("x", {"a"}, {"a", "b"}))
    assert any(verdicts.wrong_offer("x", {"a", "c"}, {"a", "b"}, may_lack=2))
    assert not any(verdicts.wrong_offer("x", {"a"}, {"a", "b"}, may_lack=1))
    before = {"threads": 5, "descriptors": 20, "MiB": 50}
    assert list(verdicts.leaks(before | {"descriptors": 30}, before)) == [
        "descriptors grew from 20 to 30"
    ]
    traceback = "Traceback (most recent call last):\nRuntimeError: injected"
    injected = json.dumps({"traceback": traceback}) + "\n"
    assert not verdicts.has_crashed(injected)
    assert verdicts.has_crashed(injected + traceback)
    assert verdicts.has_crashed(injected + injected.replace("RuntimeError", "KeyError"))


def test_each_round_has_every_fault():
    chosen = faults.schedule(2 * faults.ROUND, Random(1))
    for first in (0, faults.ROUND):
        assert chosen[first] is faults.strand_pods
        assert set(chosen[first : first + faults.ROUND]) == set(faults.EVERY_FAULT)
