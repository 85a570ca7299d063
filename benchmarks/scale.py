"""Whether time and memory grow faster than the job."""

import asyncio
import contextlib

from benchmarks.calls import Claims
from benchmarks.contenders import AGENT, SDK, Job, contenders
from benchmarks.tables import Samples, duration, mebibytes, table

_REST = 0.3


async def _timed(action, times=1):
    samples = Samples()
    for _ in range(times):
        with samples.timing():
            await action()
        await asyncio.sleep(_REST)
    return duration(samples.median)


def _writes(contender):
    return sum(request.is_write for request in contender.kubelet.api.requests)


async def _device_row(contender):
    async def plug_in():
        contender.plug_in()
        await contender.offered()

    started = await _timed(contender.start)
    cpu, writes = contender.cpu_seconds, _writes(contender)
    changed = await _timed(plug_in, times=3)
    return (
        contender.name,
        contender.job.api,
        f"{contender.job.devices:,}",
        started,
        duration(cpu),
        changed,
        f"{(_writes(contender) - writes) / 3:.3g}",
        mebibytes(contender.rss),
    )


async def devices(peers):
    jobs = [Job(devices=count) for count in (50, 500, 5_000, 50_000)]
    jobs += [Job("dra", devices=count) for count in (10, 100, 1_000, 10_000)]
    rows = {AGENT: [], SDK: []}
    for job in jobs:
        for name, own in rows.items():
            async with contenders(peers, [name], job, start=False) as [contender]:
                own.append(await _device_row(contender))
    header = ["Contender", "API", "Devices", "Start, to offered", "CPU for that"]
    header += ["One more, to offered", "API writes for that", "RSS"]
    return table("Many devices", header, rows[AGENT] + rows[SDK])


async def claims(peers):
    counts, probes = (0, 100, 1000), 25
    job = Job("dra", devices=counts[-1] + probes)
    async with contextlib.AsyncExitStack() as stack:
        entered = await stack.enter_async_context(contenders(peers, [SDK] * len(counts), job))
        turns = []
        for held, contender in zip(counts, entered, strict=True):
            own = await stack.enter_async_context(Claims.of(contender))
            for claim in own.all[:held]:
                await own.prepare(claim, Samples())
            turns.append((own, Samples(), Samples()))
        for own, preparing, unpreparing in turns * 6:
            for claim in own.all[-probes:]:
                await own.prepare(claim, preparing)
                with unpreparing.timing():
                    await own.unprepare([claim])
        rows = [
            (f"{held:,}", *(duration(each.median) for each in samples), mebibytes(contender.rss))
            for held, contender, (_, *samples) in zip(counts, entered, turns, strict=True)
        ]
    header = ("Claims prepared already", "Prepare p50", "Unprepare p50", "RSS")
    return table("Many prepared claims (an SDK driver)", header, rows)


async def _resource_row(contender):
    async def restart_kubelet():
        await contender.kubelet.restart()
        await contender.offered()

    started = await _timed(contender.start)
    relisted = await _timed(restart_kubelet, times=3)
    return contender.job.resources, started, relisted, mebibytes(contender.rss)


async def resources(peers):
    rows = []
    for count in (1, 10, 100):
        async with contenders(peers, [AGENT], Job(resources=count), start=False) as [contender]:
            rows.append(await _resource_row(contender))
    header = ("Resources", "Start, to all listed", "Kubelet restart, to all listed", "RSS")
    return table("Many resources (the agent)", header, rows)


async def _burst_row(contender, count):
    def lists():
        return sum(event.kind == "list" for event in contender.kubelet.events)

    def scans():
        return contender.process.output.count("discover was called")

    await asyncio.sleep(_REST)
    lists_before, scans_before, cpu = lists(), scans(), contender.cpu_seconds
    for _ in range(count):
        contender.plug_in()
    took = await _timed(contender.offered)
    spent = duration(contender.cpu_seconds - cpu)
    return f"{count:,}", scans() - scans_before, lists() - lists_before, took, spent


async def burst(peers):
    rows = []
    for count in (10, 100, 1000):
        async with contenders(peers, [SDK], Job()) as [contender]:
            rows.append(await _burst_row(contender, count))
    header = ("New files", "Rescans", "Lists sent", "Last file, to listed", "CPU")
    return table("A burst of file events (an SDK driver)", header, rows)
