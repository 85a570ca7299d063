import asyncio
import sys
import threading

import pytest

import nodeplug
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.errors import RpcError
from nodeplug.kubelet import PodError
from tests.plugin.rig import NAME, Listed, allocate
from tools.waiting import eventually

ONE = {NAME: 1}


async def rejection(rig):
    with pytest.raises(PodError) as caught:
        await rig.run_pod(ONE)
    return caught.value.pod.message


async def test_a_hung_hook_is_answered_for_keeps_its_slot_and_gives_it_back(rig):
    gate = rig.gate()

    class Hangs(Listed):
        def prepare(self, allocation):
            gate.block()

    await rig.serve(Hangs())
    first = asyncio.create_task(rejection(rig))
    await gate.reached.wait()
    rig.clock.advance(10)
    assert "the prepare hook timed out after 10" in await first
    with pytest.raises(RpcError, match=r"queued, while the prepare hook has run for 1\S* s on a"):
        await rig.call(methods.ALLOCATE, allocate(["b"]))
    assert (await rig.run_pod()).phase == "Running"

    await rig.healthy_are([])
    gate.open()
    await rig.healthy_are(["a", "b"])
    rig.clock.advance(1000)
    assert (await rig.run_pod(ONE)).phase == "Running"


@pytest.mark.parametrize("hook", ["discover", "prepare"])
async def test_a_hook_that_stays_stuck_ends_serving(rig, hook):
    gate, driver = rig.gate(), Listed()
    await rig.serve(driver)
    setattr(driver, hook, lambda *arguments: gate.block())
    if hook == "discover":  # no other hook may be running when the clock jumps
        driver.rescan()
    else:
        await rig.create_pod(ONE)
    await gate.reached.wait()
    rig.clock.advance(120)
    error = await rig.failure()
    assert isinstance(error, nodeplug.ServeError)
    assert f"the {hook} hook has hung for 1" in error.cause
    assert rig.sockets() == []


class BlocksItsLoop(Listed):
    def __init__(self, gate):
        super().__init__()
        self.gate, self.loops, self.called = gate, [], threading.Event()

    async def start(self):
        self.loops.append(asyncio.get_running_loop())

    async def discover(self):
        if self.loops[1:] == [None]:
            self.gate.block()
        return self.found

    def prepare(self, allocation):
        self.called.set()
        return self._prepare()

    async def _prepare(self):
        self.loops.append(asyncio.get_running_loop())


async def test_a_hook_that_waits_for_a_blocked_loop_times_out_and_runs_on_no_other(rig):
    driver = BlocksItsLoop(rig.gate())
    await rig.serve(driver)
    driver.loops.append(None)
    driver.rescan()
    await driver.gate.reached.wait()
    refusal = asyncio.create_task(rejection(rig))
    await eventually(driver.called.is_set)
    rig.clock.advance(10)
    assert "the prepare hook timed out after 10" in await refusal
    await rig.healthy_are([])
    assert driver.loops[2:] == []

    driver.gate.open()
    await rig.healthy_are(["a", "b"])
    assert driver.loops[2:] == driver.loops[:1]
    assert (await rig.run_pod(ONE)).phase == "Running"


async def test_where_hooks_run_and_in_what_order(rig):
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
    await rig.run_pod(ONE)
    await plugin.stop()
    assert calls == ["start", "discover", "prepare, daemon=True", "stop, sockets=[]"]
    assert len(loops - {asyncio.get_running_loop()}) == len(loops) == 1


def raises(error):
    raise error


async def exits(allocation):
    sys.exit(3)


@pytest.mark.parametrize(
    ("prepare", "message", "traceback"),
    [
        (lambda a: raises(KeyError("x")), "the prepare hook raised KeyError. Fix", True),
        (lambda a: raises(StopIteration()), "raised StopIteration", True),
        (exits, "raised SystemExit", True),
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
    assert (await rig.run_pod(ONE)).phase == "Running"


async def test_a_temporary_error_is_retried_with_the_same_allocation(rig):
    ids = []

    class Busy(Listed):
        def prepare(self, allocation):
            ids.append(allocation.id)
            if len(ids) < 2:
                raise nodeplug.TemporaryError("busy")

    await rig.serve(Busy())
    await rig.run_pod(ONE)
    await rig.run_pod(ONE)
    assert ids[0] == ids[1] != ids[2]


async def test_a_temporary_error_is_reported_at_the_deadline(rig):
    class Busy(Listed):
        def prepare(self, allocation):
            raise nodeplug.TemporaryError("the firmware is loading")

    Busy.timeouts = nodeplug.Timeouts(allocate=2)
    await rig.serve(Busy())
    assert "the firmware is loading" in await rejection(rig)


async def test_a_failed_start_is_a_serve_error_and_stop_is_not_run(rig):
    class Fails(Listed):
        def start(self):
            raise OSError("no library")

        def stop(self):
            stopped.append(True)

    stopped = []
    error = await rig.failure_of(Fails())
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


async def test_hooks_that_never_overlap_stay_on_one_thread(rig):
    """Libraries such as sqlite3 and CUDA bind what `start` opens to its thread."""
    threads = []
    driver = Listed()
    driver.start = driver.prepare = driver.reset = driver.stop = lambda *_: threads.append(
        threading.current_thread()
    )
    plugin = await rig.serve(driver)
    await asyncio.gather(rig.run_pod(ONE), rig.run_pod(ONE))
    await plugin.stop()
    assert (len(threads), len(set(threads))) == (8, 1)


def cancel_other_tasks(loop):
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


@pytest.mark.parametrize(
    "upset", [cancel_other_tasks, lambda loop: loop.stop(), lambda loop: loop.call_soon(sys.exit)]
)
async def test_the_loop_of_async_hooks_outlives_what_they_do_to_it(rig, upset):
    loops = []

    class Upsets(Listed):
        async def prepare(self, allocation):
            loops.append(asyncio.get_running_loop())
            upset(loops[-1])

    plugin = await rig.serve(Upsets())
    for _ in range(2):
        assert (await rig.run_pod(ONE)).phase == "Running"
    assert loops[0] is loops[1]
    await plugin.stop()
    await eventually(loops[0].is_closed)
