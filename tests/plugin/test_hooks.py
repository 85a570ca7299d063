import asyncio
import sys
import threading

import pytest

import nodeplug
from nodeplug.kubelet import PodError
from nodeplug.plugin import lanes
from tests.plugin.rig import NAME, Listed, devices, eventually

ONE = {NAME: 1}


async def rejection(rig):
    with pytest.raises(PodError) as caught:
        await rig.kubelet.run_pod(ONE)
    return caught.value.pod.message


async def test_a_hung_hook_is_answered_for_keeps_its_lane_and_gives_it_back(rig):
    gate = rig.gate()

    class Hangs(Listed):
        def prepare(self, allocation):
            gate.block()

    plugin = await rig.serve(Hangs())
    first = asyncio.create_task(rejection(rig))
    await gate.reached.wait()
    rig.clock.advance(10)
    assert "the prepare hook timed out after" in await first
    assert "an earlier prepare timed out and still hangs" in await rejection(rig)
    assert (await rig.kubelet.run_pod()).phase == "Running"

    gate.open()
    await eventually(lambda: not plugin.context.hooks._others._late)
    rig.clock.advance(1000)
    assert (await rig.kubelet.run_pod(ONE)).phase == "Running"


@pytest.mark.parametrize("hook", ["discover", "prepare"])
async def test_a_hook_that_stays_stuck_ends_serving(rig, hook):
    gate, driver = rig.gate(), Listed()
    plugin = await rig.serve(driver)
    setattr(driver, hook, lambda *arguments: gate.block())
    driver.rescan()
    await rig.kubelet.create_pod(ONE)
    await gate.reached.wait()
    rig.clock.advance(120)
    error = await rig.failure(plugin)
    assert isinstance(error, nodeplug.ServeError)
    assert f"the {hook} hook has hung for 1" in error.cause
    assert rig.sockets() == []


async def test_waiting_for_the_lane_counts_against_the_deadline(rig):
    gate = rig.gate()
    lane = lanes.Lane(rig.clock, 9000, pytest.fail)
    running = asyncio.create_task(lane.run("reset", gate.block, rig.clock.now() + 2000))
    queued = asyncio.create_task(lane.run("prepare", pytest.fail, rig.clock.now() + 1000))
    patient = asyncio.create_task(lane.run("prepare", pytest.fail, rig.clock.now() + 8000))
    await gate.reached.wait()
    rig.clock.advance(1000)
    with pytest.raises(lanes.HookTimeout, match="waiting behind other hooks"):
        await queued
    running.cancel()  # the caller hangs up, and the hook runs on
    rig.clock.advance(1000)
    with pytest.raises(lanes.HookTimeout, match="earlier reset"):
        await patient
    lane.close()


async def test_an_async_discover_that_blocks_its_loop_does_not_stop_prepare(rig, monkeypatch):
    monkeypatch.setattr(lanes, "_BLOCKED_SECONDS", 0.05)
    gate = rig.gate()

    class Blocks(Listed):
        async def discover(self):
            if not self.found:
                gate.block()
            for device in self.found:
                yield device

        async def prepare(self, allocation):
            return nodeplug.Edits(env={"A": "b"})

    driver = Blocks()
    await rig.serve(driver)
    driver.change([])
    await gate.reached.wait()
    assert (await rig.kubelet.run_pod(ONE)).env == {"A": "b"}


async def test_where_hooks_run_and_in_what_order(rig, monkeypatch):
    monkeypatch.setattr(lanes, "_BLOCKED_SECONDS", 60)
    calls, loops = [], set()

    class Mixed(Listed):
        async def start(self):
            calls.append("start")
            loops.add(asyncio.get_running_loop())

        async def discover(self):
            calls.append("discover")
            loops.add(asyncio.get_running_loop())
            return self.found

        def prepare(self, allocation):
            calls.append(f"prepare, daemon={threading.current_thread().daemon}")

        async def stop(self):
            calls.append(f"stop, sockets={rig.sockets()}")
            loops.add(asyncio.get_running_loop())

    plugin = await rig.serve(Mixed())
    await rig.kubelet.run_pod(ONE)
    await rig.stop(plugin)
    assert calls == ["start", "discover", "prepare, daemon=True", "stop, sockets=[]"]
    assert len(loops - {asyncio.get_running_loop()}) == len(loops) == 1


def raises(error):
    raise error


async def exits(allocation):
    sys.exit(3)


@pytest.mark.parametrize(
    ("prepare", "message", "traceback"),
    [
        (lambda a: raises(KeyError("x")), "the prepare hook raised KeyError: 'x'", True),
        (lambda a: raises(StopIteration()), "raised StopIteration", True),
        (exits, "raised SystemExit: 3", True),
        (lambda a: raises(nodeplug.PrepareError("busy", "wait")), "busy. Fix: wait", False),
        (lambda a: raises(nodeplug.PrepareError(OSError("busy"))), f"{NAME}: busy", False),
        (lambda a: {"env": {}}, "returned a dict. Fix: return nodeplug.Edits", False),
        (lambda a: nodeplug.Edits(env={"A": 1}), "Edits.env['A'] is of type int", False),
        (lambda a: nodeplug.Edits(status={"a": {}}), "cannot express Edits.status", False),
        (lambda a: nodeplug.Edits(nodes=[nodeplug.DeviceNode("/a", uid=1)]), "owner or", False),
    ],
)
async def test_a_bad_prepare_fails_one_pod(rig, caplog, prepare, message, traceback):
    driver = Listed()
    await rig.serve(driver)
    driver.prepare = prepare
    assert message in await rejection(rig)
    assert any(record.exc_info for record in caplog.records) == traceback
    del driver.prepare
    assert (await rig.kubelet.run_pod(ONE)).phase == "Running"


async def test_a_temporary_error_is_retried_with_the_same_allocation(rig):
    ids = []

    class Busy(Listed):
        def prepare(self, allocation):
            ids.append(allocation.id)
            if len(ids) < 2:
                raise nodeplug.TemporaryError("busy")

    await rig.serve(Busy())
    await rig.kubelet.run_pod(ONE)
    await rig.kubelet.run_pod(ONE)
    assert ids[0] == ids[1] != ids[2]


async def test_a_temporary_error_is_reported_at_the_deadline(rig):
    class Busy(Listed):
        def prepare(self, allocation):
            raise nodeplug.TemporaryError("the firmware is loading")

    plugin = await rig.serve(Busy())
    allocation = nodeplug.Allocation("id", "device-plugin", devices("a"))
    with pytest.raises(nodeplug.PrepareError):
        await plugin.context.hooks.prepare(allocation, rig.clock.now() + 0.2)


async def test_a_failed_start_is_a_serve_error_and_stop_is_not_run(rig):
    class Fails(Listed):
        def start(self):
            raise OSError("no library")

        def stop(self):
            stopped.append(True)

    stopped = []
    error = await rig.failure(rig.start(Fails()))
    assert (type(error), type(error.__cause__), stopped) == (nodeplug.ServeError, OSError, [])


async def test_a_temporary_error_in_start_is_retried(rig):
    faults = [nodeplug.TemporaryError("the firmware is loading")]

    class Slow(Listed):
        def start(self):
            if faults:
                raise faults.pop()

    await rig.serve(Slow())
    assert faults == []


async def test_a_hook_that_yields_does_not_pass_for_one_that_ran(rig):
    class Yields(Listed):
        def reset(self, device):
            yield

    await rig.serve(Yields())
    assert "the reset hook is a generator" in await rejection(rig)


async def test_work_without_time_left_is_not_begun(rig):
    lane, calls = lanes.Lane(rig.clock, 9000, pytest.fail), []
    with pytest.raises(lanes.HookTimeout, match="no time left"):
        await lane.run("prepare", lambda: calls.append("late"), rig.clock.now())
    await lane.run("prepare", lambda: calls.append("in time"), rig.clock.now() + 60)
    assert calls == ["in time"]
    lane.close()


def cancel_other_tasks(loop):
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


@pytest.mark.parametrize(
    "upset", [cancel_other_tasks, lambda loop: loop.stop(), lambda loop: loop.call_soon(sys.exit)]
)
async def test_the_loop_of_async_hooks_outlives_what_they_do_to_it(rig, monkeypatch, upset):
    monkeypatch.setattr(lanes, "_BLOCKED_SECONDS", 60)
    loops = []

    class Upsets(Listed):
        async def prepare(self, allocation):
            loops.append(asyncio.get_running_loop())
            upset(loops[-1])

    plugin = await rig.serve(Upsets())
    for _ in range(2):
        assert (await rig.kubelet.run_pod(ONE)).phase == "Running"
    assert loops[0] is loops[1]
    await rig.stop(plugin)
    await eventually(loops[0].is_closed)
