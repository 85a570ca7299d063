"""Queued and overlapping hooks under both APIs, over the wire."""

import asyncio
import random
import threading

import pytest

import nodeplug
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from tests.plugin.dra.support import device, result
from tests.plugin.hooks.lab import THING, Slow, both_apis
from tools.waiting import eventually


async def queue_behind_a(lab, driver):
    """Tenants of a, b and c, in that order, and their calls. The reset of a is running."""
    tenants, calls = [await lab.admit(d) for d in "abc"], []
    for number, tenant in enumerate(tenants):
        calls.append(lab.start_tenant(tenant))
        await driver.reaches("reset a")
        await lab.queued(number)
    return tenants, calls


@both_apis
async def test_a_retry_joins_the_job_and_a_late_success_counts(lab, api):
    driver = await lab.with_driver(Slow(held=["reset a"]), api)
    tenant = await lab.admit("a")
    first = lab.start_tenant(tenant)
    await driver.reaches("reset a")
    await lab.skip(lab.allowance + 1)
    assert f"the reset hook has run for {lab.allowance + 1}" in await first
    assert " s on a. Fix: wait" in await first
    retry = lab.start_tenant(tenant)
    await lab.on_offer("")
    driver.finish()
    assert await retry == await lab.start_tenant(tenant) == ""
    assert driver.began == ["prepare a"] * (api != "dra") + ["reset a", "prepare a"]
    assert lab.metric('nodeplug_hook_calls_total{hook="reset",outcome="timeout"}') == 1


@both_apis
async def test_queued_jobs_go_on_without_their_callers_and_are_not_slow(lab, api):
    driver = await lab.with_driver(Slow(held=[f"reset {d}" for d in "abc"]), api)
    tenants, calls = await queue_behind_a(lab, driver)
    assert lab.metric('nodeplug_running_hooks{hook="reset"}') == 1
    for name in "abc":
        await driver.reaches(f"reset {name}")
        if name == "b":
            assert await calls[0] == ""
        await lab.skip(lab.allowance * 0.6)
        if name == "b":
            assert "it is queued, while the reset hook" in await calls[2]
        assert lab.served.status.ready
        driver.finish(f"reset {name}")
    assert [await lab.start_tenant(tenant) for tenant in tenants] == [""] * 3
    each_to_its_end = [f"{hook} {d}" for d in "abc" for hook in ("reset", "prepare")]
    allocated_first = [f"prepare {d}" for d in "abc" if api != "dra"]
    assert driver.began == allocated_first + each_to_its_end
    assert lab.metric('nodeplug_hook_calls_total{hook="reset",outcome="ok"}') == 3
    buckets = [
        f'nodeplug_hook_duration_seconds_bucket{{hook="reset",le="{s}.0"}}' for s in (10, 40)
    ]
    assert list(map(lab.metric, buckets)) == [0, 3]


async def test_an_allocate_waits_for_a_running_hook_and_goes_before_the_next(lab):
    driver = Slow(held=["reset a", "reset b", "prepare c"])
    await lab.with_driver(driver, "device-plugin")
    start = lab.start_tenant(await lab.admit("a", "b"))
    await driver.reaches("reset a")
    admission = asyncio.create_task(lab.admit("c"))
    await lab.queued(1)
    await lab.skip(15)  # more than Timeouts.allocate
    driver.finish("reset a")
    await driver.reaches("prepare c")
    await lab.skip(5)
    driver.finish()
    await admission
    assert await start == ""
    assert driver.began[1:] == ["reset a", "prepare c", "reset b", "prepare a,b"]


async def test_an_abandoned_allocate_never_runs(lab):
    driver = await lab.with_driver(Slow(held=["reset a"]), "device-plugin")
    start = lab.start_tenant(await lab.admit("a"))
    await driver.reaches("reset a")
    admission = asyncio.create_task(lab.admit("b"))
    await lab.queued(1)
    admission.cancel()
    await lab.queued(0)
    driver.finish()
    await start
    await lab.admit("c")
    assert driver.began == ["prepare a", "reset a", "prepare a", "prepare c"]


async def test_an_allocate_does_not_wait_for_the_last_tenants_queued_reset(lab):
    driver = await lab.with_driver(Slow(held=["reset a", "reset b"]), "device-plugin")
    _, calls = await queue_behind_a(lab, driver)
    admission = asyncio.create_task(lab.admit("c"))
    assert "allocated anew" in await calls[2]
    await lab.queued(2)
    driver.finish("reset a")
    tenant = await admission
    driver.finish()
    assert await lab.start_tenant(tenant) == ""
    assert driver.began[3:6] == ["reset a", "prepare c", "prepare a"]
    assert driver.began[6:] == ["reset b", "prepare b", "reset c", "prepare c"]


async def test_prefer_is_skipped_without_a_free_slot(lab):
    driver = Slow(held=["reset a"])
    driver.prefer = lambda available, required, count: available[::-1]
    await lab.with_driver(driver, "device-plugin")
    wish = {"available_deviceIDs": ["b", "c"], "allocation_size": 1}

    async def preferred():
        request = pb.PreferredAllocationRequest(container_requests=[wish])
        reply = await lab.call(methods.GET_PREFERRED_ALLOCATION, request)
        return list(reply.container_responses[0].deviceIDs)

    start = lab.start_tenant(await lab.admit("a"))
    await driver.reaches("reset a")
    assert await preferred() == []
    driver.finish()
    await start
    assert await preferred() == ["c"]


@both_apis
async def test_hooks_overlap_only_on_unrelated_devices(lab, api):
    found = [device(name, part_of="card" if name in "ac" else None) for name in "abcde"]
    driver = await lab.with_driver(Slow(found, [f"reset {d}" for d in "abcde"], 3), api)
    tenants = [await lab.admit(*ids) for ids in ("ab", "c", "d", "e")]
    calls = [lab.start_tenant(tenants[0])]
    await driver.reaches("reset a", "reset b")
    calls += map(lab.start_tenant, tenants[1:3])
    await driver.reaches("reset d")
    calls.append(lab.start_tenant(tenants[3]))
    await lab.queued(2)
    driver.finish("reset d")
    await driver.reaches("reset e")
    assert "reset c" not in driver.began
    driver.finish()
    assert await asyncio.gather(*calls) == [""] * 4


@both_apis
@pytest.mark.parametrize("part", ["appears", "vanishes"])
async def test_a_whole_and_its_part_keep_apart_while_the_part_comes_or_goes(lab, api, part):
    whole, both = [device("a")], [device("a"), device("b", part_of="a")]
    first, second, before, after = ("a", "b", whole, both)
    if part == "vanishes":
        first, second, before, after = ("b", "a", both, whole)
    driver = await lab.with_driver(Slow(before, [f"reset {first}"], 4), api)
    calls = [lab.start_tenant(await lab.admit(first))]
    await driver.reaches(f"reset {first}")
    driver.found = after
    driver.rescan()
    ids_after = [each.id for each in after]
    await eventually(lambda: [*lab.served.snapshot.resources[THING].devices] == ids_after)

    async def admit_and_start():
        return await lab.start_tenant(await lab.admit(second))

    calls.append(asyncio.create_task(admit_and_start()))
    await eventually(lambda: lab.metric("nodeplug_queued_jobs") or calls[1].done())
    assert not [call for call in driver.began if call.endswith(second)]
    driver.finish()
    errors = await asyncio.gather(*calls)
    if api == "dra":  # the first is still held, and wiping the second would wipe that too
        assert f"device {second} is not free" in errors.pop()
    assert set(errors) == {""}


async def test_each_request_is_prepared_once_whatever_happens_to_the_others(lab):
    driver = await lab.with_driver(Slow(), "dra")
    driver.failing = {"prepare c"}
    claim = await lab.allocate(*(result(name, name) for name in "abc"))
    assert "prepare c failed" in (await lab.prepare(claim)).error
    await lab.served.restart()
    driver.failing.clear()
    answer = await lab.prepare(claim)
    assert [len(d.cdi_device_ids) for d in answer.devices] == [1, 1, 1]
    (spec,) = lab.cdi_directory.glob("*.json")
    assert all(f"GOT_{name}=" in spec.read_text() for name in "abc")
    assert driver.began[3:] == ["prepare a", "prepare b", "prepare c", "prepare c"]


@pytest.mark.parametrize("between", ["reboot", "half an unprepare"])
async def test_progress_is_forgotten_once_it_may_be_undone(lab, between):
    driver = await lab.with_driver(Slow(), "dra")
    driver.failing = {"prepare b", "unprepare a"}
    claim = await lab.allocate(result("a", "a"), result("b", "b"))
    assert (await lab.prepare(claim)).error
    await (lab.reboot() if between == "reboot" else lab.unprepare(claim))
    driver.failing.clear()
    assert (await lab.prepare(claim)).error == ""
    assert (driver.began.count("prepare a"), driver.began.count("reset a")) == (2, 1)


async def test_an_unprepare_overtakes_a_queued_prepare_and_waits_for_a_running_one(lab):
    driver = await lab.with_driver(Slow(held=["prepare a"]), "dra")
    running, queued = await lab.admit("a"), await lab.admit("b")
    calls = [lab.start_tenant(running)]
    await driver.reaches("prepare a")
    calls.append(lab.start_tenant(queued))
    await lab.queued(1)
    assert (await lab.unprepare(queued)).error == ""
    assert "is being unprepared" in await calls[1]
    ending = asyncio.create_task(lab.unprepare(running))
    await lab.queued(1)
    driver.finish()
    assert (await ending).error == ""
    await calls[0]
    assert driver.began == driver.ended == ["reset a", "prepare a", "unprepare a"]
    assert lab.leftovers() == []


@pytest.mark.parametrize("stopped", [False, True])
async def test_a_second_instance_keeps_off_until_the_authors_code_has_returned(lab, stopped):
    old = await lab.with_driver(Slow(held=["prepare a"]), "dra")
    leaving, claim = lab.served, await lab.admit("a")
    call = lab.start_tenant(claim)
    await old.reaches("prepare a")
    await lab.skip(41)
    assert "timed out" in await call
    new = await lab.with_driver(Slow(), "dra")
    await eventually(lambda: len(lab.sockets()) == 2)
    if stopped:  # in a process that lives on, and its thread with it
        stopping = asyncio.create_task(leaving.stop())
        await lab.pass_time_until(stopping.done, step=1)
    ending = asyncio.create_task(lab.unprepare(claim))
    operations, subject = (
        lab.served._plugin.context.hooks.operations,
        ("claim", claim["metadata"]["uid"]),
    )
    await eventually(
        lambda: any(operation.kind.value == "unprepare" for operation in operations.about(subject))
    )
    await lab.skip(41)
    assert "another instance of the driver is at work" in (await ending).error
    assert new.began == []
    old.finish()
    assert (await lab.unprepare(claim)).error == ""
    assert (new.began, lab.leftovers()) == (["unprepare a"], [])


async def test_a_second_device_plugin_stands_by_while_a_reset_runs(lab):
    old = await lab.with_driver(Slow(held=["reset a"]), "device-plugin")
    leaving, tenant = lab.served, await lab.admit("a")
    call = lab.start_tenant(tenant)
    await old.reaches("reset a")
    call.cancel()
    lab.drivers_in_use.append(new := Slow())
    lab.served = await lab.serve(new, wait=False)
    stopping = asyncio.create_task(leaving.stop())
    await lab.wait_until(lambda: not lab.resources[THING].connected)
    await lab.wait_until(lambda: "standing by" in lab.served.status.reason)
    old.finish()
    await stopping
    await lab.served.wait_ready()
    assert await lab.start_tenant(tenant) == ""
    assert new.began == ["prepare a"], "the old instance recorded its reset before it left"


@both_apis
async def test_a_job_uses_the_device_as_it_is_when_its_turn_comes(lab, api):
    driver = await lab.with_driver(Slow("abc", held=["reset a"]), api)
    wiped = []
    reset, driver.reset = driver.reset, lambda d: (wiped.append(d.nodes[0].host_path), reset(d))
    _, calls = await queue_behind_a(lab, driver)
    driver.found = [device("a"), device("b", nodes=[nodeplug.DeviceNode("/dev/zero")])]
    driver.rescan()
    await lab.on_offer("ab")
    driver.finish()
    assert [bool(error) for error in await asyncio.gather(*calls)] == [False, False, True]
    assert wiped == ["/dev/null", "/dev/zero"]


async def test_a_hook_that_is_tried_again_leaves_its_slot_to_others(lab):
    driver, ready = Slow(), threading.Event()

    def reset(device):
        driver.work("reset", [device])
        if device.id == "a" and not ready.is_set():
            raise nodeplug.TemporaryError("the firmware is loading")

    driver.reset = reset
    await lab.with_driver(driver, "dra")
    call = lab.start_tenant(await lab.admit("a"))
    await driver.reaches("reset a")
    assert await lab.start_tenant(await lab.admit("b")) == ""
    ready.set()
    assert await call == ""


async def test_a_failure_that_nobody_waits_for_is_logged(lab, caplog):
    driver = await lab.with_driver(Slow(held=["reset a"]), "dra")
    driver.failing = {"reset a"}
    call = lab.start_tenant(await lab.admit("a"))
    await driver.reaches("reset a")
    await lab.skip(41)
    await call
    driver.finish()
    await eventually(lambda: "reset a failed" in caplog.text)


@pytest.mark.parametrize("value", [0, -1, 2.0, True, None, "8"])
async def test_parallel_hooks_is_a_whole_number(lab, value):
    with pytest.raises(nodeplug.DriverError, match="parallel_hooks is"):
        await lab.serve(Slow(parallel_hooks=value))


async def test_a_pod_is_not_rejected_for_another_devices_wipe(lab):
    driver = await lab.with_driver(Slow("ab", held=["reset a"]), "device-plugin")
    first = await lab.create_pod({THING: 1})
    await driver.reaches("reset a")
    second = asyncio.create_task(lab.run_pod({THING: 1}))
    await lab.queued(1)
    await lab.skip(12)
    driver.finish()
    assert (await second).phase == (await lab.wait_for_pod(first)).phase == "Running"


class Watched(Slow):
    """Every hook waits for the test, and notes what runs beside it."""

    timeouts = nodeplug.Timeouts(stuck=1e9)

    def __init__(self, slots):
        found = [device(name, part_of="card" if name in "ab" else None) for name in "abcde"]
        super().__init__(found, parallel_hooks=slots)
        self.running, self.faults, self.free = {}, [], False
        self._lock = threading.Lock()

    def work(self, hook, devices):
        gate, parts = threading.Event(), {d.part_of or d.id for d in devices}
        with self._lock:
            if len(self.running) >= self.parallel_hooks or any(map(parts.__and__, self.parts())):
                self.faults.append(f"{hook} on {parts} beside {self.parts()}")
            self.running[gate] = parts
            self.began += [(hook, d.id) for d in devices]
        if not self.free:
            gate.wait()
        with self._lock:
            del self.running[gate]

    def parts(self):
        return list(self.running.values())

    def gates_now(self):
        with self._lock:
            return list(self.running)

    def finish(self):
        self.free = True
        for gate in self.gates_now():
            gate.set()


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("seed", range(4))
async def test_no_hook_overlaps_or_repeats_whatever_its_callers_do(lab, seed, slots):
    rng, driver = random.Random(seed), await lab.with_driver(Watched(slots), "dra")
    claims = [await lab.allocate(*(result(d, d) for d in ids)) for ids in ("a", "bc", "de")]
    calls = []
    for _ in range(60):
        action = rng.choice(["call", "call", "hang up", "deadline", "return", "return"])
        if action == "call":
            calls.append(lab.start_tenant(rng.choice(claims)))
        elif action == "hang up" and calls:
            rng.choice(calls).cancel()
        elif action == "deadline":
            await lab.skip(rng.choice([15, 41]))
        elif gates := driver.gates_now():
            rng.choice(gates).set()
        await lab.api.get("Node", "node-1")  # lets the others move
    driver.finish()
    assert [answer.error for answer in await lab.prepare(*claims)] == [""] * 3
    await asyncio.gather(*calls, return_exceptions=True)
    assert driver.faults == []
    assert sorted(driver.began) == [(hook, d) for hook in ("prepare", "reset") for d in "abcde"]
