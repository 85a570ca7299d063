"""What the node must come to once a fault is over. Each function yields what is not so yet."""

import collections
import os

from tools.cluster import wait_for
from tools.soak.verdicts import wrong_offer

PATIENCE = 90  # seconds; the kubelet backs off from a restarted API server for up to a minute


def wait_until_no(problems, node, what):
    wait_for(lambda: not any(problems(node)), what, PATIENCE, explain=lambda: list(problems(node)))


def divergences(node, *, withheld=(), sticks_held=2, disk_full=False):
    """The cheapest come first. A device that is withheld stays listed while it is held."""
    for process in (plugin.instance.process for plugin in node.plugins):
        assert process.running, f"a plugin exited; {process.tail()}"
    sockets, specs = node.sockets(), node.specs()
    yield from (f"nothing listens on {path}" for path, pid in sockets.items() if pid is None)
    listeners = collections.Counter(sockets.values())
    for plugin, count in [(node.driver, 2), (node.network, 1)]:
        if listeners[plugin.instance.process.pid] != count:
            yield f"{plugin.name} should have {count} of {list(sockets)}"
    if lost := node.prepared_claims() - specs.keys():
        yield f"prepared claims lack their CDI specs: {lost}"
    if gone := [path for path in node.promised_sticks() if not os.path.exists(path)]:
        yield f"a holder would still get {gone}, which another stick may take"
    yield from _wrong_offers(node, {*withheld} - node.held(withheld), sticks_held, disk_full)
    for plugin in node.plugins:
        yield from filter(None, map(plugin.instance.complaint, ["/health", "/ready"]))


def _wrong_offers(node, withheld, sticks_held, disk_full):
    driver, agent, network = node.plugins
    offers = collections.defaultdict(set, node.listed())
    for found in node.cluster.slices():
        for device in found["spec"].get("devices") or ():
            facts = {name: value.get("string") for name, value in device["attributes"].items()}
            id_ = facts.get(agent.settings["identity"], device["name"])
            offer = offers[f"DRA {found['spec']['driver']}/{facts['resource']}"]
            offer.add(f"{id_} again" if id_ in offer else id_)
    plugged = driver.plugged() - withheld
    under_dra = {name for name in plugged if name.startswith("dra")}
    sticks = "DRA " * (agent.settings["api"] == "dra") + f"{agent.name}/{agent.settings['name']}"
    due = {
        f"{driver.name}/device-plugin": plugged - under_dra,
        f"DRA {driver.name}/dra": under_dra,
        f"DRA {network.name}/link": set(network.links),
        sticks: agent.plugged(),
    }
    for name in offers.keys() | due.keys():
        may_lack = sticks_held if name == sticks else 0
        if disk_full and network.name not in name:  # no pod could get them
            may_lack = len(due.get(name, ()))
        yield from wrong_offer(name, offers[name], due.get(name, set()), may_lack)


def leftovers(node):
    """Once no more pods come."""
    for pod in node.cluster.list("Pod"):
        yield node.cluster.describe_pod(pod["metadata"]["name"])
    yield from (f"{path} is left" for path in node.tenants_files())
    yield from (f"the link {name} is lost" for name in set(node.network.links) - node.links())
    yield from divergences(node, sticks_held=0)
