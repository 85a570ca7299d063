"""The faults. Each says what it may cost pods, and undoes whatever is not a plugin's to repair."""

import contextlib
import errno
import functools
import json
import time
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

from tools.cluster import wait_for
from tools.soak.convergence import PATIENCE, divergences, wait_until_no
from tools.soak.plugins import APIS
from tools.soak.traffic import LANES
from tools.soak.verdicts import SLOW, STUCK, Harm

ROUND = 250  # faults; then the node is drained


def linger(soak):
    time.sleep(soak.random.uniform(0.05, 0.6))


def freeze(soak, process):
    process.signal(SIGSTOP)
    linger(soak)
    process.signal(SIGCONT)


def end(soak, instance):
    number = soak.random.choice([SIGKILL, SIGTERM])
    status = instance.process.stop(number)
    assert number == SIGKILL or status == 0, f"exit status {status}; {instance.process.tail()}"
    soak.retire(instance)


def restart(soak, plugin):
    soak.node.excuse(Harm.NO_PLUGIN, plugin.lanes)
    end(soak, plugin.instance)
    plugin.instance = plugin.start()


def wait_for_mishaps(soak):
    driver = soak.node.driver
    wait_for(lambda: not driver.mishaps_to_come(), "hooks to take their mishaps", PATIENCE)


# Hooks


def slow_hook(soak):
    """Within its time. It and the next faults go on side by side."""
    soak.node.driver.befall(soak.random.randrange(200, 600 * SLOW))


def failing_hook(soak):
    soak.node.driver.befall(soak.random.choice(["refuse", "crash"]))


def overdue_hook(soak):
    seconds = SLOW + soak.random.uniform(0.2, 1)
    soak.node.driver.befall(int(1000 * seconds))
    wait_for_mishaps(soak)
    time.sleep(seconds)


def hung_hook(soak):
    node, driver = soak.node, soak.node.driver
    driver.befall(1000 * PATIENCE)
    wait_for_mishaps(soak)
    time.sleep(STUCK - 0.5)
    node.excuse(Harm.NO_PLUGIN, APIS)
    assert driver.instance.process.wait(PATIENCE) != 0, "a stuck hook must end its process"
    soak.retire(driver.instance)
    driver.instance = driver.start()
    [mark] = node.stuck_marks()
    withheld = [json.loads(mark.read_text())["id"]]
    wait_until_no(functools.partial(divergences, withheld=withheld), node, "all others to serve")
    mark.unlink()


def strand_pods(soak):
    """They stay, beside the next faults, until the doctor has been asked."""
    for hook in ("prepare", "unprepare", "scheduling"):
        name = f"stranded-{hook}-{soak.faults.total()}"
        (soak.node.driver.root / "broken" / f"{hook}-{name}.device").touch()
        soak.traffic.strand(name, claim=hook != "scheduling")


def delete_pod(soak):
    """At any step of its way."""
    tenants = list(soak.traffic.tenants.items())
    if names := [name for name, tenant in tenants if tenant.lane in ("dra", "agent", "network")]:
        soak.node.cluster.delete("Pod", soak.chance.choice(names), wait=False)


# Plugins


def kill_driver(soak):
    """It comes back with the other number of slots."""
    driver = soak.node.driver
    driver.slots = 8 if driver.slots == 1 else 1
    restart(soak, driver)


def kill_agent(soak):
    restart(soak, soak.node.agent)


def kill_network_driver(soak):
    soak.node.excuse(Harm.NO_NRI, soak.node.network.lanes)
    restart(soak, soak.node.network)


def freeze_plugin(soak):
    freeze(soak, soak.random.choice(soak.node.plugins).instance.process)


def overlap_instances(soak):
    """Two instances of the driver side by side, until one ends."""
    driver = soak.node.driver
    old, new = driver.instance, driver.start()
    wait_for(lambda: not new.complaint("/health"), "the second instance")
    linger(soak)
    soak.node.excuse(Harm.NO_PLUGIN, APIS)
    leaving, driver.instance = (old, new) if soak.random.random() < 0.5 else (new, old)
    end(soak, leaving)


# Kubernetes


def kill_kubelet(soak):
    soak.node.excuse(Harm.NO_PLUGIN, LANES)
    soak.node.excuse(Harm.NO_KUBELET, (*LANES, "stranded"))
    soak.node.cluster.kubelet.restart(soak.random.choice([SIGKILL, SIGTERM]))


def freeze_kubelet(soak):
    freeze(soak, soak.node.cluster.kubelet)


def kill_api_server(soak):
    cluster = soak.node.cluster
    cluster.apiserver.restart(SIGKILL)
    for controller in (cluster.scheduler, cluster.controller_manager):
        controller.restart(SIGKILL)  # or they back off, and later faults meet no pods


def freeze_api_server(soak):
    freeze(soak, soak.node.cluster.apiserver)


def restart_containerd(soak):
    soak.node.excuse(Harm.NO_RUNTIME, (*LANES, "stranded"))
    soak.node.excuse(Harm.NO_NRI, soak.node.network.lanes)
    soak.node.cluster.containerd.restart(soak.random.choice([SIGKILL, SIGTERM]))


def silence_watch(soak):
    soak.node.driver.proxy.freeze()
    delete_slices(soak)


# Files


def delete_socket(soak):
    path, pid = soak.chance.choice(list(soak.node.sockets().items()))
    for plugin in soak.node.plugins:
        if plugin.instance.process.pid == pid:
            soak.node.excuse(Harm.NO_PLUGIN, plugin.lanes)
    path.unlink(missing_ok=True)


def delete_slices(soak):
    cluster = soak.node.cluster
    cluster.request("DELETE", cluster.path("ResourceSlice"))


def delete_cdi_specs(soak):
    for path in soak.node.cluster.cdi_directory.glob("*.json"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def full_disks(node):
    for harm in (Harm.NO_DISK, Harm.NO_OFFER):
        node.excuse(harm, ("device-plugin", "agent"))
    fillers = [directory / "filler" for directory in node.disks]
    for filler in fillers:
        try:
            filler.write_bytes(bytes(2 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
        else:
            raise AssertionError(f"the disk of {filler} did not fill")
    try:
        yield
    finally:
        for filler in fillers:
            filler.unlink()


def fill_disk(soak):
    with full_disks(soak.node):
        linger(soak)


def restart_on_full_disk(soak):
    """A node that has run out of space must still be able to end its pods."""

    def problems(node):
        """It is right not to be ready, if it has had to write meanwhile."""
        found = divergences(node, disk_full=True)
        return (each for each in found if "/ready: cannot write" not in each)

    with full_disks(soak.node):
        restart(soak, soak.node.driver)
        wait_until_no(problems, soak.node, "the driver to serve from a full disk")


# Hardware, and the agent's configuration


def unplug_device(soak):
    node, name = soak.node, soak.random.choice(soak.node.driver.hardware)
    node.excuse(Harm.NO_OFFER, (name.rpartition("-")[0],))
    node.driver.unplug(name)
    wait_until_no(divergences, node, f"{name} to be withdrawn")
    linger(soak)
    node.driver.plug(name)


def replug_sticks(soak):
    """Half of the time they swap their nodes."""
    node, agent = soak.node, soak.node.agent
    node.excuse(Harm.NO_OFFER, agent.lanes)
    for serial, _ in agent.ports:
        agent.usb.unplug(serial)
    wait_until_no(divergences, node, "the sticks to be withdrawn")
    for serial, port in soak.random.sample(agent.ports, 2):
        agent.usb.plug(serial, port)
        linger(soak)


def reconfigure(soak, key, values):
    agent, log = soak.node.agent, soak.node.agent.instance.process.log
    soak.node.excuse(Harm.NO_PLUGIN, agent.lanes)
    reloads = log().count("reloaded /")
    agent.configure(**{key: soak.random.choice([v for v in values if v != agent.settings[key]])})
    wait_for(lambda: log().count("reloaded /") > reloads, "the agent to read its file", PATIENCE)


def edit_group(soak):
    edits = [("identity", ["port", "serial"]), ("mount", ["stick", "other"])]
    reconfigure(soak, *soak.random.choice(edits))


def rename_resource(soak):
    reconfigure(soak, "name", ["stick", "dongle", "key"])


def change_api(soak):
    reconfigure(soak, "api", APIS)


# How often each comes in a round. Those that take seconds are rare.
SPARING = {
    slow_hook: 36,
    failing_hook: 22,
    overdue_hook: 2,
    delete_pod: 12,
    freeze_plugin: 18,
    kill_kubelet: 2,
    freeze_kubelet: 8,
    kill_api_server: 1,
    freeze_api_server: 8,
    restart_containerd: 2,
    silence_watch: 1,
    delete_socket: 22,
    delete_slices: 18,
    delete_cdi_specs: 20,
    fill_disk: 12,
    unplug_device: 16,
    replug_sticks: 14,
    edit_group: 8,
    rename_resource: 7,
    change_api: 7,
}
REPLACING = {
    hung_hook: 1,
    kill_driver: 3,
    kill_agent: 3,
    kill_network_driver: 2,
    overlap_instances: 3,
    restart_on_full_disk: 1,
}
ON_HOOKS = [slow_hook, failing_hook, overdue_hook, hung_hook]
# Those on hooks come again after `kill_driver`, with the other number of slots.
EVERY_FAULT = [strand_pods, *SPARING, *REPLACING, *ON_HOOKS]


def schedule(count, random):
    """Shuffled rounds. All processes live through half of the first, as a restart hides leaks."""
    sparing, replacing = (
        [fault for fault, times in deck.items() for _ in range(times)]
        for deck in (SPARING, REPLACING)
    )
    chosen = []
    while len(chosen) < count:
        cards = random.sample(sparing, len(sparing))
        calm = 0 if chosen else ROUND // 2
        rest = cards[calm:] + replacing
        chosen += [strand_pods, *cards[:calm], *random.sample(rest, len(rest))]
    return chosen[:count]
