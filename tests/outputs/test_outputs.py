"""The JSON keys, log keys, metrics and event kinds that programs read are those in pinned.txt."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from nodeplug.harness import Harness
from nodeplug.kubelet import PodError
from tests.doctor import fake_cluster
from tests.doctor.fake_node import FakeNode
from tests.outputs import driver
from tests.outside import FACTS, NODEPLUG, SECONDS, document, free_address, scrape
from tests.plugin.nri.conftest import Wires

pytestmark = pytest.mark.usefixtures("clean_environment")

DRIVER = driver.__file__
ENTRY = "{name: zero, groups: [{paths: [{path: /dev/zero}]}]}"
MANIFEST = f"--manifest={Path(__file__).with_name('pod.yaml')}"
LINES = Path(__file__).with_name("pinned.txt").read_text().splitlines()
PINNED = {line for line in LINES if line and not line.startswith("#")}

# The keys inside these are the user's or Kubernetes', not ours.
_MAPS = ("env", "annotations", "attributes", "capacity", "devices", "request", "response")


def _keys(head, *values):
    for value in values:
        if isinstance(value, list):
            yield from _keys(f"{head}[]", *value)
        elif isinstance(value, dict):
            for key, inner in value.items():
                yield f"{head}.{key}"
                if not (key in _MAPS and isinstance(inner, dict)):
                    yield from _keys(f"{head}.{key}", inner)


def documents():
    tries = (document("try", driver.__name__, pod) for pod in ("--resource=foo", MANIFEST))
    yield from _keys("json try ", *tries)
    scans = (document("scan", target) for target in (driver.__name__, f"--device={ENTRY}"))
    yield from _keys("json scan ", *scans)
    doctors = (document("doctor", source) for source in (f"--from={FACTS}", "--log=-"))
    yield from _keys("json doctor ", *doctors)
    yield from _keys("json status ", _status())
    listed = document("check", "--list")
    yield from _keys("json check --list ", listed)
    only = f"--only={listed['checks'][0]['id']}"
    checked = [
        document("check", only, versions, "--isolate=none", "--", "false", "{root}")
        for versions in ("--kubernetes=1.34", "--kubernetes=1.33,1.34")
    ]
    assert [set(run) for run in checked[1]["runs"]] == [set(checked[0])] * 2
    yield from _keys("json check ", checked[0], checked[1] | {"runs": None})
    yield from _keys("json kubelet ", *(lines := _console()))
    answers = ("ready", "container", "error", "note")  # the other kinds are events
    yield from (f"json kubelet kind {line['kind']}" for line in lines if line["kind"] in answers)


def _status():
    cluster = fake_cluster.busy(1)
    cluster.waiting_pods(0)
    with tempfile.TemporaryDirectory() as directory, FakeNode(Path(directory)) as node:
        node.api(fake_cluster.answers(cluster, forbidden=["deviceclasses"]))
        return document("status", f"--kubeconfig={node.kubeconfig}")


def _console():
    lines = []

    def read_until(kind, count=1):
        while sum(line["kind"] == kind for line in lines) < count:
            lines.append(json.loads(kubelet.stdout.readline()))

    with contextlib.ExitStack() as stack:

        def start(*arguments, **pipes):
            process = stack.enter_context(subprocess.Popen([*NODEPLUG, *arguments], **pipes))
            stack.callback(process.terminate)
            return process

        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="np", dir="/tmp"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        kubelet = start("kubelet", "--json", f"--kubelet-root={root}", **pipes)
        read_until("ready")
        places = {"plugin-directory": "device-plugins", "cdi-directory": "cdi"}
        places |= {"kubelet-root": "", "kubeconfig": "kubeconfig"}
        flags = [f"--{flag}={root}/{name}" for flag, name in places.items()]
        start("serve", DRIVER, "--node-name=node-1", *flags, stdout=subprocess.DEVNULL)
        read_until("list", 2)
        commands = ("pod example.ai/foo", "pod example.ai/bad", "nonsense", "help")
        print(*commands, sep="\n", file=kubelet.stdin, flush=True)
        read_until("note")
    return lines


async def serving():
    """The metrics and logs of a driver and of the agent, after pods have come and gone."""
    own = free_address()
    async with Harness(timeout=SECONDS) as kubelet:
        serve = [*NODEPLUG, "serve", *kubelet.serve_arguments]
        plugin = await kubelet.spawn([*serve, DRIVER, f"--listen={own}"])
        await kubelet.wait_for_driver()
        agents = free_address()
        agent = await kubelet.spawn([*serve, f"--device={ENTRY}", f"--listen={agents}"])
        claim = await kubelet.create_claim("example.ai")
        await kubelet.delete_pod(await kubelet.run_pod({"example.ai/foo": 1}, claims=[claim]))
        with contextlib.suppress(PodError):
            await kubelet.run_pod({"example.ai/bad": 1})
        await kubelet.run_pod({"devic.es/zero": 1})
        lines = [*_metrics(await scrape(own)), *_metrics(await scrape(agents))]
        await kubelet.serve(Wires(), api="dra", listen=(networks := free_address()))
        lines += _metrics(await scrape(networks))
    output = (plugin.output + agent.output).splitlines()
    return [*lines, *_keys("json log ", *(json.loads(o) for o in output if o.startswith("{")))]


def _metrics(text):
    for family in text_string_to_metric_families(text):
        if not family.name.startswith(("python_", "process_")):  # the library's own
            name = family.name + "_total" * (family.type == "counter")
            yield f"metric {name} {family.type}"
            yield from (f"metric {name} label {key}" for s in family.samples for key in s.labels)


async def events():
    """A plugin comes, serves, comes back and leaves for good. Then a kubelet refuses it."""
    async with Harness(timeout=SECONDS) as kubelet:
        served = await kubelet.serve(driver.Sample())
        await kubelet.run_pod({"example.ai/foo": 1})
        await kubelet.wait_for_event("health")
        for comes_back in (True, False):
            mark = kubelet.mark()
            await served.stop()
            await kubelet.wait_for_event("deregistered", "example.ai", after=mark)
            await kubelet.wait_for_event("wipe-queued", after=mark)
            if comes_back:
                await served.start()
        await kubelet.wait_until(lambda: not any(r.connected for r in kubelet.resources.values()))
        await kubelet.advance(600)
        await kubelet.wait_for_event("dropped", after=mark)
        await kubelet.wait_for_event("wiped", after=mark)
        await kubelet.serve(Wires(), api="dra")
    async with Harness(timeout=SECONDS, dra=False) as refusing:
        await refusing.serve(driver.Sample(), wait=False)
        await refusing.wait_for_event("refused")
    return [f"event {event.kind}" for event in kubelet.events + refusing.events]


def pinned(*heads):
    return {line for line in PINNED if line.startswith(heads)}


def test_the_keys_of_json_output():
    assert set(documents()) == PINNED - pinned("json log ", "metric ", "event ")


async def test_metrics_and_the_keys_of_logs():
    assert set(await serving()) == pinned("json log ", "metric ")


async def test_the_kinds_of_events():
    assert set(await events()) == pinned("event ")
