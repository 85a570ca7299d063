"""How soon a plugin notices a change and the cluster knows of it."""

import asyncio

from benchmarks.contenders import AGENT, GENERIC, GO, SDK, Job, contenders
from benchmarks.tables import Samples, latency_table

_REST = 0.05  # between samples, so that each starts from idle


async def _alternate(entered, measure, counts, rounds):
    """Each round gives each contender its turn, of counts[name] samples or else of 5."""
    samples = {contender.name: Samples() for contender in entered}
    for round_ in range(rounds):
        for contender in entered:
            for _ in range(counts.get(contender.name, 5)):
                await asyncio.sleep(_REST)
                await measure(contender, samples[contender.name], (round_ + 0.5) / rounds)
    return samples


async def hot_plug(peers):
    loop, last_scan = asyncio.get_running_loop(), None

    async def measure(contender, samples, phase):
        nonlocal last_scan
        if contender.name == GENERIC:
            # It scans every 5 s. Spread the samples evenly over that period, as chance would.
            await asyncio.sleep((last_scan + 5 * phase - loop.time()) % 5)
        with samples.timing():
            contender.plug_in()
            await contender.offered()
        if contender.name == GENERIC:
            last_scan = loop.time()

    async with contenders(peers, [AGENT, *peers.generic], Job()) as entered:
        last_scan = loop.time()
        samples = await _alternate(entered, measure, {GENERIC: 1}, rounds=5)
    return latency_table("Device plugged in, to listed", samples, base=AGENT)


async def kubelet_restart(peers):
    async def measure(contender, samples, phase):
        await contender.kubelet.stop()
        await asyncio.sleep(phase if contender.name == GENERIC else _REST)  # it looks each second
        with samples.timing():
            await contender.kubelet.start()
            await contender.offered()

    async with contenders(peers, [AGENT, GO, *peers.generic], Job()) as entered:
        samples = await _alternate(entered, measure, {GENERIC: 1}, rounds=3)
    return latency_table("New kubelet.sock, to listed", samples, base=AGENT)


async def wipe(peers):
    async def measure(contender, samples, phase):
        await contender.kubelet.wait_for_driver()
        with samples.timing():
            await contender.kubelet.api.delete_collection("ResourceSlice")
            await contender.offered()

    async with contenders(peers, [AGENT, GO], Job("dra")) as entered:
        # For a minute the Go library believes in a slice that it wrote. A new process wrote none.
        await entered[1].process.restart()
        await asyncio.sleep(2)
        samples = await _alternate(entered, measure, {AGENT: 20, GO: 1}, rounds=1)
    return latency_table("Slices wiped, to restored", samples, base=AGENT)


async def start(peers):
    async def measure(contender, samples, phase):
        with samples.timing():
            await contender.start()
        await contender.process.stop()
        await contender.kubelet.api.delete_collection("ResourceSlice")

    names = [AGENT, SDK, GO]
    async with contenders(peers, names, Job("dra"), start=False) as entered:
        samples = await _alternate(entered, measure, dict.fromkeys(names, 1), rounds=5)
    return latency_table("Start, to first slice", samples, base=GO)
