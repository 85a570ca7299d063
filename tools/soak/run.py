"""One soak: a fault, the invariants, the next fault."""

import collections
import contextlib
import math
import time
from random import Random

from nodeplug.doctor.collectors import CollectOptions, collect
from nodeplug.doctor.diagnose import diagnose
from nodeplug.doctor.rules.node import STUCK_SECONDS
from tools.cluster import wait_for
from tools.soak import verdicts
from tools.soak.convergence import PATIENCE, divergences, leftovers, wait_until_no
from tools.soak.faults import ROUND, wait_for_mishaps
from tools.soak.node import Node
from tools.soak.traffic import LANES, Traffic, state_of


class Soak:
    """The seed fixes the faults and their details. How they meet the pods is up to timing."""

    def __init__(self, cluster, seed):
        self.random = Random(seed)
        self.chance = Random(seed)  # for choices among what timing has brought about
        self.node = Node(cluster, slots=1 if seed % 2 else 8)
        self.traffic = Traffic(cluster, self.node.agent, Random(seed))
        self.faults = collections.Counter()
        self.refused = collections.Counter()
        self.diagnosed = {}
        self._baselines, self._apis = {}, {}

    def run(self, faults, seconds=math.inf):
        """Raises AssertionError or TimeoutError at the first broken invariant.

        After `seconds` it begins no further fault.
        """
        deadline = time.monotonic() + seconds
        with contextlib.closing(self.node):
            wait_until_no(divergences, self.node, "the plugins to start")
            with self.traffic:
                for first in range(0, len(faults), ROUND):
                    if time.monotonic() < deadline:
                        self._round(faults[first : first + ROUND], deadline)

    def retire(self, instance):
        """Of a process that has ended."""
        self._read_log(instance)
        if instance.process.pid in self.node.driver.lives:
            self.node.driver.note_the_end_of(instance)

    def summary(self):
        hooks = sum(entry.event == "begins" for entry in self.node.driver.journal())
        return (
            f"{self.faults.total()} faults and {hooks} hooks\n"
            f"     pods served: {dict(self.traffic.served)}\n"
            f"     refused, as a fault explains: {dict(self.refused)}\n"
            f"     stuck, as the doctor says: {dict(collections.Counter(self.diagnosed.values()))}"
        )

    def _round(self, faults, deadline):
        self.traffic.flowing = True
        self._serve_pods()
        for fault in faults:
            if (started := time.monotonic()) > deadline:
                break
            print(f"{self.faults.total() + 1:4} {fault.__name__:22}", end="", flush=True)
            fault(self)
            wait_until_no(divergences, self.node, f"convergence after {fault.__name__}")
            self._check()
            self.faults[fault.__name__] += 1
            print(f"{time.monotonic() - started:5.1f} s  {time.strftime('%X')}", flush=True)
        self._serve_pods()
        wait_for_mishaps(self)
        self.traffic.flowing = False
        self._wait(lambda: not self.traffic.tenants, "every pod to end")
        wait_until_no(leftovers, self.node, "every claim to be unprepared")
        self._check()
        print(f"     drained after {self.summary()}", flush=True)

    def _serve_pods(self):
        served, before = self.traffic.served, self.traffic.served.copy()
        self._wait(lambda: all(served[lane] > before[lane] for lane in LANES), "a pod in each lane")

    def _wait(self, probe, what):
        def reached():
            self._check()
            time.sleep(0.3)
            return probe()

        wait_for(reached, what, PATIENCE, explain=lambda: "\n".join(leftovers(self.node)))

    def _check(self):
        node, driver = self.node, self.node.driver
        assert_none(self.traffic.violations)
        assert_none(verdicts.overlaps(driver.journal(), driver.lives))
        assert_none(verdicts.repeats(driver.journal(), driver.lives, node.excuses))
        node.end_excuses()
        self._explain_refusals()
        self._ask_the_doctor()
        for plugin in node.plugins:
            self._read_log(plugin.instance)
            self._wait_for_no_leak(plugin)

    def _read_log(self, instance):
        assert not verdicts.has_crashed(instance.process.log()), instance.process.tail()

    def _wait_for_no_leak(self, plugin):
        apis = self._apis.setdefault(plugin.instance, set())
        if plugin is self.node.agent:  # it imports what an API needs when it first serves that
            apis.add(plugin.settings["api"])
            if "dra" in apis:  # while its sticks are held, nothing else shows that it has started
                plugin.instance.process.wait_log("registered with the kubelet as DRA driver")
        baseline = self._baselines.setdefault((plugin.instance, len(apis)), plugin.instance.usage())

        def leaks(_):
            found = verdicts.leaks(plugin.instance.usage(), baseline)
            return (f"{each}; it has {plugin.instance.open_files()}" for each in found)

        wait_until_no(leaks, self.node, f"{plugin.name} to shrink")

    def _explain_refusals(self):
        node, driver = self.node, self.node.driver
        while self.traffic.refusals:
            refusal = self.traffic.refusals.popleft()
            of_hooks = verdicts.excuses_of_hooks(driver.journal(), driver.lives, time.monotonic())
            excuse = verdicts.excuse_for(refusal, [*of_hooks, *node.excuses])
            assert excuse, f"no fault explains {refusal}; {node.cluster.describe_pod(refusal.pod)}"
            self.refused[f"{refusal.lane} {excuse.harm.name}"] += 1
            with open(node.cluster.logs / "refusals.log", "a") as log:
                print(time.strftime("%X"), excuse.harm.name, refusal.pod, refusal.text, file=log)

    def _ask_the_doctor(self):
        """A pod that stays stuck for good, and was not stranded, breaks the run at the drain."""
        cluster = self.node.cluster
        stuck = self.traffic.unchanged_for(STUCK_SECONDS + 3)  # past its grace period too
        if not (stuck := {pod: stuck[pod] for pod in stuck.keys() - self.diagnosed.keys()}):
            return
        facts = collect(CollectOptions(kubeconfig=cluster.kubeconfig, node_name=cluster.node))
        findings = diagnose(facts).findings
        for pod, state in stuck.items():
            found = cluster.get("Pod", pod)
            if not found or state_of(found) != state:
                continue  # it has moved on meanwhile
            self.diagnosed[pod] = cause = verdicts.diagnosis(pod, findings)
            assert cause, f"the doctor overlooks {cluster.describe_pod(pod)}\nin {findings}"
            if pod.startswith("stranded"):
                cluster.delete("Pod", pod, wait=False)
                for path in self.node.driver.root.glob(f"broken/*-{pod}.*"):
                    path.unlink()


def assert_none(problems):
    for problem in problems:
        raise AssertionError(problem)
