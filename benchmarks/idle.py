"""What a plugin costs while nothing happens, which is nearly always."""

import asyncio
import http.client

from benchmarks.contenders import AGENT, FLOOR, GENERIC, GO, SDK, Job, contenders
from benchmarks.tables import duration, mebibytes, table

_SETTLE_SECONDS = 5
_SECONDS = 30


def scrape(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/metrics")
    assert b"# TYPE" in connection.getresponse().read()
    connection.close()


def cost(contender):
    """Returns a function that gives the row for the time since this call."""
    requests = contender.kubelet.api.requests
    wake_ups, cpu, seen = contender.wake_ups, contender.cpu_seconds, len(requests)

    def row():
        woken = {id_: count - wake_ups.get(id_, 0) for id_, count in contender.wake_ups.items()}
        made, job = list(requests)[seen:], contender.job
        return (
            contender.name,
            "dra, by kubeconfig" if job.api == "dra" and not job.in_pod else job.api,
            mebibytes(contender.rss),
            duration(max(contender.cpu_seconds - cpu, 0)),
            woken[contender.process.pid],
            sum(woken.values()),
            f"{len(made)} ({sum(request.is_write for request in made)})",
        )

    return row


async def idle(peers):
    async with (
        contenders(peers, [AGENT, SDK, FLOOR, GO, *peers.generic], Job()) as device_plugins,
        contenders(peers, [AGENT, SDK, GO], Job("dra", in_pod=True)) as drivers,
        contenders(peers, [AGENT, GO], Job("dra")) as with_kubeconfig,
    ):
        everyone = device_plugins + drivers + with_kubeconfig
        await asyncio.sleep(_SETTLE_SECONDS)
        for contender in everyone:
            if contender.name in (AGENT, GENERIC):
                await asyncio.to_thread(scrape, contender.port)
        await asyncio.sleep(1)
        rows = list(map(cost, everyone))
        await asyncio.sleep(_SECONDS)
        header = ["Contender", "API", "RSS", "CPU", "Main thread wake-ups", "All wake-ups"]
        header.append("API requests (writes)")
        return table(f"Idle for {_SECONDS} s", header, [row() for row in rows])
