"""`status` and `doctor --all-nodes`, as processes, on a real API server with a full cluster."""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.tables import duration, mebibytes, table
from nodeplug._lib.kube.client import ApiClient
from nodeplug.kubelet.apiserver.real import RealApiServer
from tools.synthetic_cluster import NAMESPACE, SyntheticCluster

_RUNS = 3
_NODES_PER_WAIT = 10  # so many nodes to each pair of waiting pods
# A child's peak memory starts at its parent's, so a small process stands in between.
_METER = """
import resource, subprocess, sys, time
began = time.monotonic()
subprocess.run(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)
"""


async def _create(client, plural, obj):
    collection = client.collection(obj["apiVersion"], plural, obj["metadata"].get("namespace"))
    made = await collection.create(obj)
    if "status" in obj and plural != "nodes":  # only a node's is taken at creation
        status = made.get("status", {}) | obj["status"]
        await collection.update(made | {"status": status}, subresource="status")
    obj["metadata"]["uid"] = made["metadata"]["uid"]


async def _grow(client, had, nodes):
    cluster = SyntheticCluster()
    if had:
        del cluster.objects["deviceclasses"]
    for index in range(had, nodes):
        cluster.busy_node(f"node-{index}")
        if index % _NODES_PER_WAIT == 0:
            cluster.waiting_pods(index)
    pods = {pod["metadata"]["name"]: pod["metadata"] for pod in cluster.objects["pods"]}
    events = cluster.objects.pop("events", [])

    async def work(queue):
        for plural, obj in queue:
            await _create(client, plural, obj)

    queue = ((plural, obj) for plural, objects in cluster.objects.items() for obj in objects)
    await asyncio.gather(*(work(queue) for _ in range(4)))
    for event in events:
        event["metadata"]["name"] = name = event["involvedObject"]["name"]
        event["involvedObject"]["uid"] = pods[name]["uid"]
        await _create(client, "events", event)


def _measure(kubeconfig, *arguments):
    """The median run's seconds, CPU seconds and peak bytes, and what it printed."""
    command = [sys.executable, "-m", "nodeplug", *arguments, f"--kubeconfig={kubeconfig}"]
    runs = []
    for _ in range(_RUNS):
        done = subprocess.run([sys.executable, "-c", _METER, *command], capture_output=True)
        *complaints, figures = done.stderr.decode().splitlines()
        assert not complaints, complaints
        seconds, cpu, kibibytes = map(float, figures.split())
        runs.append((seconds, cpu, kibibytes * 1024, done.stdout.decode()))
    return sorted(runs)[_RUNS // 2]


def _rows(kubeconfig, nodes):
    """A run counts only if it saw the whole cluster."""
    waits = len(range(0, nodes, _NODES_PER_WAIT))
    *status, output = _measure(kubeconfig, "status")
    assert output.count("\nnode-") == 2 * nodes, output[:2000]
    *doctor, output = _measure(kubeconfig, "doctor", "--all-nodes", "--json")
    findings = json.loads(output)["findings"]
    assert {each["id"] for each in findings} == {"selector-unmet", "devices-held"}, output[-2000:]
    assert sum(len(each["pods"]) for each in findings) == 2 * waits
    return [
        (name, nodes, f"{10 * nodes + 2 * waits:,}", duration(took), duration(cpu), mebibytes(peak))
        for name, (took, cpu, peak) in (("`status`", status), ("`doctor --all-nodes`", doctor))
    ]


async def overview(peers, nodes=500):
    rows, had = [], 0
    with tempfile.TemporaryDirectory(prefix="np") as directory:
        async with RealApiServer(Path(directory, "api")) as api:
            api.write_kubeconfig(kubeconfig := Path(directory, "kubeconfig"))
            async with ApiClient.load(kubeconfig, timeout=60) as client:
                await client.collection("v1", "namespaces").create(
                    {"metadata": {"name": NAMESPACE}}
                )
                for namespace in ("default", "kube-system", NAMESPACE):
                    accounts = client.collection("v1", "serviceaccounts", namespace)
                    await accounts.create({"metadata": {"name": "default"}})
                for size in (nodes // 4, nodes // 2, nodes):
                    await _grow(client, had, size)
                    rows += await asyncio.to_thread(_rows, kubeconfig, had := size)
    header = "Command", "Nodes", "Pods", "Took", "CPU", "Peak RSS"
    return table("A whole cluster, from one machine", header, sorted(rows, key=lambda row: row[:2]))
