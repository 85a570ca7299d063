"""Each fault is one change to a healthy node, and each near miss must stay quiet."""

import copy

from nodeplug.doctor import facts as f
from tests.doctor.healthy import CDI_NAME, CONFIG, DRIVER, NOW, ROOT, WIDGET, healthy

NO_DEVICES = (
    "Pod was rejected: Allocate failed due to no healthy devices present; cannot allocate "
    f"unhealthy devices {WIDGET}, which is unexpected"
)


def change(path="", /, **values):
    def apply(facts):
        target = facts
        for step in filter(None, path.split(".")):
            target = target[int(step)] if step.isdigit() else getattr(target, step)
        for name, value in values.items():
            setattr(target, name, copy.deepcopy(value))

    return apply


def add(field, item):
    return lambda facts: getattr(facts, field).append(copy.deepcopy(item))


def plugin(**values):
    return change("device_sockets.0", **values)


def driver(**values):
    return change("registration_sockets.0", **values)


def kubelet(version):
    return change("metrics", version=version)


def gates(*settings):
    return change("kubelet", gate_settings=[f.GateSetting(*each) for each in settings])


def waiting(name, seconds=60, **values):
    return add("pods", f.PodFact(f"default/{name}", name, waiting_since=NOW - seconds, **values))


def unschedulable(**values):
    return waiting("new", scheduled=False, reason="Unschedulable", **values)


def rejected(created, **values):
    failure = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": NO_DEVICES}
    return waiting("old", created=created, resources={WIDGET: 1}, **failure, **values)


def other_plugin(name, pid=21, **values):
    path = f"{ROOT}/device-plugins/{name}"
    fields = {"age": 60, "process": f.ProcessFact(pid, "other"), "connected": True} | values
    return add("device_sockets", f.Socket(path, "device-plugin", "answering", **fields))


def spec_version(version):
    return change("cdi.1", versions={"/var/run/cdi/a.json": version})


def broken(*changes):
    facts = healthy()
    for each in changes:
        each(facts)
    return facts


GATE_OFF = change(metrics=f.MetricsFact("v1.32.3", False))
NAMES_GATE = change("kubelet", gate_named_in=[CONFIG])
NO_METRICS = change(metrics=None, node=f.NodeFact("v1.32.3"))
NO_DRA = change(registration_sockets=[], slices=[], pods=[], checkpoints=f.Checkpoints())
DEAD_DRIVER = driver(state="stale", type="", name="", endpoint_state=None)
BLOCKED = change(blocked_calls=[f.BlockedCall("Allocate")])
CULPRIT = waiting("culprit", admitted=False, resources={WIDGET: 1})
CDI_OFF = change("runtime", cdi_enabled=False)
NO_SPEC = change("cdi.1", devices=[])
TWO_CLAIMS = waiting("two", claims=["default/thing", "default/other"])
TWO_RUNNING = waiting("two", phase="Running", claims=["default/thing", "default/other"])
NOT_PREPARED = f.EventFact(
    "stuck", "FailedPrepareDynamicResources", "DRA driver x is not registered"
)
HOLDER = f.Supply(2, 2, 2, 0, ["default/app"], 1)
STARTED = change("pods.0", running_since=NOW - 400)
RESTARTED = change("pods.0", sandbox_since=NOW - 400, running_since=NOW - 5, restarted=True)
FORGOTTEN = change("checkpoints", holdings=[], resources=[WIDGET])
CRASH = f.Crash("main", 4, 1, log=["starting", "open kubelet_internal_checkpoint: odd"])
ENDING = change("pods.0", deleting=True, grace_ends=NOW - 40)
NO_HANDLER = f.EventFact("stuck", "FailedCreatePodSandBox", 'no runtime for "nvidia" is configured')


def fit(**values):
    counts = {"published": 4, "in_class": 4, "selected": 4, "most_usable": 4, "most_free": 4}
    found = f.RequestFit("default/thing", "one", "things", **counts | values)
    return unschedulable(claims=["default/thing"], fits=[found], message="no node fits")


def refused(reason, message=""):
    failure = {"phase": "Failed", "reason": reason, "message": message}
    return waiting("old", created=NOW - 60, resources={WIDGET: 1}, **failure)


def born(seconds_ago, through_link=False):
    file = f.DeviceFile(True, 0o660, 0, 20, NOW - seconds_ago, through_link)
    return change(device_files={"/dev/ttyUSB0": file})


def published(*names):
    return [
        change("slices.0", names=list(names)),
        change("claims.0", devices=[f"{DRIVER}/node-1/a"]),
    ]


def skipped(name, reason=f.TOO_SLOW):
    return add("skipped", f.SkippedSource(name, reason))


NOTHING = {"selected": 0, "most_usable": 0, "most_free": 0}

# The first finding's ID and severity, words that it must hold, and the changes.
FAULTS = [
    ("kubelet-down error", "kubelet.sock",
        [change(kubelet_socket="stale"), plugin(connected=False)]),
    ("checkpoint-corrupt error", "does not start", [change(kubelet_socket="stale"),
        change("checkpoints", damaged={f"{ROOT}/dra_manager_state": "Cut"})]),
    ("checkpoint-corrupt warning", "restart the driver",
        [change("checkpoints", damaged={f"{ROOT}/plugins/a/checkpoint.json": "Cut"})]),
    ("checkpoint-corrupt warning", "forgets which devices", [change("checkpoints",
        damaged={f"{ROOT}/device-plugins/kubelet_internal_checkpoint": "Cut"})]),
    ("dra-gate-off error", f"under featureGates in {CONFIG}", [GATE_OFF]),
    ("dra-gate-off error", "off by default in v1.32.3", [NO_METRICS]),
    ("dra-gate-off error", "/x.yaml switches it on in vain",
        [GATE_OFF, change("kubelet", gate_elsewhere=["/x.yaml"])]),
    ("dra-gate-off error", "only under the top-level key",
        [GATE_OFF, change("kubelet", gate_elsewhere=[CONFIG])]),
    ("dra-gate-off error", "Put --feature-gates=DynamicResourceAllocation=true on",
        [GATE_OFF, gates((CONFIG, True), ("--feature-gates", False))]),
    ("dra-gate-off error", "featureGates in /d/9.conf",
        [GATE_OFF, gates((CONFIG, True), ("/d/9.conf", False))]),
    ("dra-gate-off error", "Restart the kubelet, so", [GATE_OFF, gates((CONFIG, True, True))]),
    ("dra-gate-off warning", "another component", [GATE_OFF, NO_DRA,
        change("kubelet", gate_elsewhere=["/etc/kubernetes/manifests/kube-apiserver.yaml"])]),
    ("dra-gate-leftover info", f"{CONFIG} names it", [kubelet("v1.35.0"), NAMES_GATE]),
    ("dra-gate-leftover warning", "before you upgrade to 1.38", [kubelet("v1.37.2"), NAMES_GATE]),
    ("dra-gate-leftover warning", "before the next restart", [kubelet("v1.38.0"), NAMES_GATE]),
    ("dra-gate-leftover warning", "manifests/kube-scheduler.yaml names it", [kubelet("v1.37.2"),
        change("kubelet", gate_elsewhere=["/etc/kubernetes/manifests/kube-scheduler.yaml"])]),
    ("cdi-spec-invalid warning", "a.json has cdiVersion v0.8.0", [spec_version("v0.8.0")]),
    ("dra-version-mismatch error", "Upgrade to Kubernetes 1.32", [kubelet("v1.31.4")]),
    ("dra-version-mismatch error", "Upgrade to Kubernetes 1.34",
        [kubelet("v1.33.4"), driver(versions=["v1.DRAPlugin"])]),
    ("dra-version-mismatch error", "Upgrade the driver", [driver(versions=["1.0.0"])]),
    ("dra-api-not-served error", "--runtime-config=resource.k8s.io/v1beta1=true",
        [kubelet("v1.32.3"), change(dra_versions=[], slices=None)]),
    ("dra-api-not-served error", "with --runtime-config=resource.k8s.io/v1=true.",
        [kubelet("v1.38.0"), change(dra_versions=[], slices=None)]),
    ("admission-stuck error", "20 (python3 widget.py, in pod kube-system/widget-plugin). That",
        [BLOCKED, CULPRIT, other_plugin("gadget.sock")]),
    ("admission-stuck error", "Stop process 20", [BLOCKED, CULPRIT, other_plugin("widget2.sock"),
        plugin(state="silent", path="/p/x.sock")]),
    ("admission-stuck error", "Stop that plugin",
        [BLOCKED, CULPRIT, other_plugin("a.sock"), plugin(path="/p/b.sock")]),
    ("admission-stuck error", "Pod default/culprit is at the head of the queue, and has waited "
        f"60 s for {WIDGET}.",
        [BLOCKED, waiting("older", 99, admitted=False, resources={"a.io/b": 1}),
        waiting("culprit", admitted=False, resources={"a.io/b": 1, WIDGET: 1}),
        change(pod_resources={"default/culprit": ["a.io/b"]})]),
    ("admission-stuck error", "seems to be at the head of the queue, and has waited 60 s for "
        f"a.io/b, {WIDGET}.",
        [BLOCKED, waiting("twin", admitted=False, resources={"a.io/b": 1}), CULPRIT]),
    ("admission-stuck error", "seems to be", [change(blocked_calls=None), CULPRIT]),
    ("admission-stuck error", "does not answer Allocate", [BLOCKED, change(pods=None)]),
    ("plugin-frozen error", "stopped by a signal",
        [plugin(state="silent"), change("device_sockets.0.process", state="T")]),
    ("plugin-frozen error", "GetInfo", [driver(state="silent", type="", name="")]),
    ("socket-not-watched error", "watches only /k0s/plugins_registry",
        [change(kubelet_root="/k0s"), driver(watched=False)]),
    ("socket-not-watched error", "whatever --root-dir says", [plugin(watched=False)]),
    ("endpoint-unreachable error", "only inside its container",
        [driver(endpoint_state="missing", endpoint_in_container=True)]),
    ("endpoint-unreachable error", "Nothing listens", [driver(endpoint_state="stale")]),
    ("plugin-not-registered error", "must call Register", [plugin(connected=False)]),
    ("plugin-not-registered error", DRIVER, [change("metrics", registered_sockets=[])]),
    ("plugin-not-registered error", "'DRA'", [driver(type="DRA"), change(metrics=None)]),
    ("plugin-not-registered error", ":authority",
        [plugin(state="failing", connected=False, error="RST_STREAM: PROTOCOL_ERROR")]),
    ("plugin-not-registered warning", "widget-3fa9c1.sock",
        [other_plugin("widget-3fa9c1.sock", connected=False)]),
    ("slices-of-dead-driver error", "only when the socket file goes",
        [kubelet("v1.33.4"), DEAD_DRIVER]),
    ("socket-stale warning", "widget.sock", [plugin(state="stale")]),
    ("cdi-off error", "pod default/app", [CDI_OFF, NO_SPEC]),
    ("cdi-off error", "off by default", [change("runtime", cdi_enabled=None)]),
    ("cdi-off error", "has no CDI",
        [change(runtime=None), change("node", runtime_version="containerd://1.6.20")]),
    ("cdi-off error", "Set `enable_cdi = true` under", [CDI_OFF]),
    ("cdi-off error", "Upgrade to containerd 2",
        [change("node", runtime_version="containerd://1.6.20")]),
    ("cdi-off error", "Remove `enable_cdi = false`",
        [CDI_OFF, change("node", runtime_version="containerd://2.1.4")]),
    ("cdi-off warning", "/var/run/cdi", [CDI_OFF, NO_DRA]),
    ("cdi-directory-not-read error", "Add /var/run/cdi", [change("cdi.1", read_by_runtime=False)]),
    ("cdi-directory-read-only warning", "write to /etc/cdi", [change("cdi.1", read_only=True)]),
    ("cdi-spec-invalid warning", "/etc/cdi/a.json: bad",
        [change("cdi.0", errors={"/etc/cdi/a.json": "bad"})]),
    ("cdi-spec-missing error", CDI_NAME, [NO_SPEC]),
    ("kubelet-idle-deadlock error", "Restart the kubelet",
        [kubelet("v1.34.0"), waiting("stuck", claims=["default/thing"])]),
    ("kubelet-idle-deadlock warning", "1.34.2", [kubelet("v1.34.1-eks-1")]),
    ("kubelet-skips-claims error", "default/two", [TWO_CLAIMS, change("claims.0", consumers=2)]),
    ("kubelet-skips-claims info", "1.35.1", [kubelet("v1.35.0"), TWO_RUNNING]),
    ("driver-without-slices warning", DRIVER, [change(slices=[])]),
    ("pool-incomplete warning", "declares 2 slices",
        [add("slices", f.Slice("things-2", DRIVER, "node-1", 2, 2))]),
    ("iommu-group-not-viable warning", "b is still on snd_hda_intel",
        [change(iommu_groups={"7": {"a": "vfio-pci", "b": "snd_hda_intel"}})]),
    ("device-node-gone error", "re-create the pod",
        [change(device_files={"/dev/ttyUSB0": f.DeviceFile(False)})]),
    ("resource-unavailable warning", WIDGET, [change("node", allocatable={WIDGET: 0})]),
    ("resource-unavailable error", "has found no device, or has gone",
        [change("node", allocatable={}, capacity={WIDGET: 0}),
        unschedulable(resources={WIDGET: 1})]),
    ("devices-unhealthy warning", "1 of 2", [change("node", allocatable={WIDGET: 1})]),
    ("devices-unhealthy warning", "default/app", [change("pods.0", unhealthy_devices=["d0"])]),
    ("device-unreadable warning", "Add 20 to", [change("pods.0.users.0", groups=[])]),
    ("rejected-after-reboot error", "No controller will replace", [rejected(NOW - 5000)]),
    ("rejected-after-reboot warning", "use DRA", [rejected(NOW - 5000, has_controller=True)]),
    ("pod-rejected warning", "default/old", [rejected(NOW - 5)]),
    ("resource-not-offered error", f"Did you mean {WIDGET}?",
        [unschedulable(resources={"example.com/widgit": 1}), change(offered=[WIDGET])]),
    ("resource-not-offered error", "has found no device, or has gone",
        [unschedulable(resources={"a.io/b": 1}),
        change(offered=[WIDGET], supply={"a.io/b": f.Supply()})]),
    ("resource-not-offered warning", "this node lacks", [unschedulable(resources={"a.io/b": 1})]),
    ("class-not-offered error", "On offer instead: things",
        [add("claims", f.ClaimFact("default/new", [["thinks"]])),
        unschedulable(claims=["default/new"])]),
    ("pod-held-up error", "not registered", [waiting("stuck"), add("events", NOT_PREPARED)]),
    ("pod-held-up error", "cannot find a CDI device",
        [waiting("stuck", problems=["unresolvable CDI devices a.io/b=c"])]),
    ("cdi-spec-crashes-runtime error", "v.com/g", [change("cdi.0", hazards={"/a": "v.com/g"})]),
    ("node-not-ready error", "Stuck on it: default/culprit",
        [change("node", ready=False), CULPRIT]),
    ("node-not-ready warning", "PLEG", [change("node", ready=False, not_ready_because="PLEG")]),
    ("plugin-crashing error", "Log: open kubelet",
        [change("pods.1", plugin=True, crashes=[CRASH])]),
    ("plugin-crashing error", "memory limit",
        [change("pods.1", plugin=True, crashes=[f.Crash("main", 4, 137, "OOMKilled")])]),
    ("plugin-not-starting error", "no such image",
        [waiting("plugin", plugin=True, problems=["no such image"])]),
    ("allocation-forgotten error", f"runs with {WIDGET}, default/thing", [STARTED, FORGOTTEN]),
    ("device-replugged warning", "/dev/ttyUSB0 was made 9 s ago", [STARTED, born(9)]),
    ("device-replugged warning", "re-create the pod", [RESTARTED, born(9)]),
    ("device-withdrawn warning", f"holds {DRIVER}/node-1/a", published("b")),
    ("claim-missing error", "no claim default/typo", [unschedulable(claims=["default/typo"])]),
    ("claim-missing error", "ResourceClaimTemplate", [unschedulable(unmade_claims=["gpu"])]),
    ("selector-unmet error", "`a == 2` is met by no device: a is 1",
        [fit(**NOTHING, clauses=[f.Clause("a == 2", values=["a is 1"])])]),
    ("devices-not-published error", "No ResourceSlice", [fit(**NOTHING, published=0, in_class=0)]),
    ("devices-too-few error", "one node can give is 4", [fit(wanted=5)]),
    ("devices-too-few error", "The most on one node is 2",
        [unschedulable(resources={WIDGET: 3}), change(supply={WIDGET: HOLDER})]),
    ("devices-held warning", "Held: a by default/app",
        [fit(most_free=0, holders=["a by default/app"])]),
    ("devices-held warning", "Held by default/app",
        [unschedulable(resources={WIDGET: 1}), change(supply={WIDGET: HOLDER})]),
    ("resource-left-over error", "DRA does not serve it",
        [add("classes", f.DeviceClass("b", "a.io/b")), change(supply={"a.io/b": f.Supply()}),
        unschedulable(resources={"a.io/b": 1}, message="1 Insufficient a.io/b.",
        fits=[f.RequestFit("", "a.io/b", "b", most_usable=1, most_free=1)])]),
    ("binding-conditions-pending error", "Attached of a",
        [change("claims.0", awaited_conditions=["Attached of a"]),
        waiting("new", scheduled=False, claims=["default/thing"])]),
    ("pod-unscheduled error", "Not examined: constraints", [fit(unchecked=["constraints"])]),
    ("pod-unscheduled error", "spec.schedulerName",
        [waiting("new", scheduled=False, resources={WIDGET: 1})]),
    ("rejected-devices-held warning", "1 of 1 are held by default/app", [refused(f"OutOf{WIDGET}"),
        change("node", capacity={WIDGET: 1}, allocatable={WIDGET: 1})]),
    ("topology-mismatch error", f"best-effort in {CONFIG}", [refused("TopologyAffinityError")]),
    ("pod-rejected warning", "OutOfcpu, and no rule knows", [refused("OutOfcpu")]),
    ("runtime-handler-missing error", "no handler nvidia",
        [waiting("stuck", 1, resources={WIDGET: 1}), add("events", NO_HANDLER)]),
    ("unprepare-stuck error", "seem to wait", [ENDING]),
    ("unprepare-stuck error", "is gone", [ENDING, change(registration_sockets=[], slices=[])]),
    ("image-not-pulled error", "imagePullSecrets",
        [waiting("new", resources={WIDGET: 1}, problems=['Back-off pulling image "app"'])]),
    ("image-not-pulled error", "not found", [waiting("new", resources={WIDGET: 1},
        problems=['failed to pull and unpack image "a.example/app:1": not found'])]),
    ("pod-starting info", "init container",
        [waiting("new", resources={WIDGET: 1}, running_since=NOW - 50)]),
    ("pod-unexplained error", "It has no event", [CULPRIT]),
    ("pod-unexplained error", "has failed", [refused("Evicted"), change(pod="default/old")]),
    ("pod-unexplained warning", "only need a moment",
        [waiting("new", 2), change(pod="default/new")]),
    ("too-slow error", "--timeout", [skipped("pods")]),
    ("too-slow warning", "kubelet-metrics", [skipped("kubelet-metrics")]),
    ("nothing-examined error", "--all-nodes",
        [change(pods=None, device_sockets=None, registration_sockets=None)]),
]  # fmt: skip

NEAR_MISSES = [
    ("cdi-spec-crashes-runtime", [spec_version("0.5.0")]),
    ("node-not-ready", [NO_DRA, change("node", ready=False, capacity={})]),
    ("plugin-crashing", [change("pods.1", crashes=[CRASH])]),
    ("plugin-not-starting", [waiting("plugin", 20, plugin=True)]),
    ("allocation-forgotten", [change("pods.0", running_since=NOW), FORGOTTEN]),
    ("device-replugged", [STARTED, born(900)]),
    ("device-replugged", [RESTARTED, born(9, through_link=True)]),
    ("device-withdrawn", [*published("b"), change("claims.0", networked=True)]),
    ("claim-missing", [waiting("new", 2, scheduled=False, unmade_claims=["gpu"])]),
    *((name, [waiting("new", 2, scheduled=False, resources={WIDGET: 3}, claims=["default/thing"],
        fits=[f.RequestFit("default/thing", "one", "things")]), change(supply={WIDGET: HOLDER}),
        change("claims.0", awaited_conditions=["Attached of a"])])
        for name in ("selector-unmet", "devices-not-published", "devices-too-few", "devices-held",
        "resource-left-over", "binding-conditions-pending", "pod-unscheduled")),
    ("rejected-devices-held", [refused("Evicted", f"devices unavailable for {WIDGET}.")]),
    ("topology-mismatch", [waiting("old", phase="Failed", reason="TopologyAffinityError")]),
    ("runtime-handler-missing",
        [waiting("stuck", 1, has_sandbox=True, resources={WIDGET: 1}), add("events", NO_HANDLER)]),
    ("unprepare-stuck", [change("pods.0", deleting=True, grace_ends=NOW - 20)]),
    ("pod-rejected", [waiting("old", phase="Failed", reason="OutOfcpu")]),
    ("image-not-pulled", [waiting("new", problems=['Back-off pulling image "app"'])]),
    ("pod-starting", [waiting("new", running_since=NOW - 50)]),
    ("pod-unexplained", [waiting("new", 29, resources={WIDGET: 1})]),
    ("too-slow", [skipped("pods", "It needs permission.")]),
    ("nothing-examined", [change(device_sockets=None, registration_sockets=None)]),
    ("kubelet-down", [change(kubelet_socket="missing")]),
    ("checkpoint-corrupt", [change(checkpoints=None)]),
    ("dra-gate-off", [GATE_OFF, NO_DRA]),
    ("dra-gate-off", [NO_METRICS, gates((CONFIG, False), ("--feature-gates", True))]),
    ("dra-gate-off", [NO_METRICS, change("kubelet", gate_settings=None)]),
    ("dra-gate-off", [gates((CONFIG, False, True))]),
    ("dra-gate-leftover", [NAMES_GATE]),
    ("dra-gate-leftover", [kubelet("v1.37.2"), gates((CONFIG, True))]),  # through AllBeta
    ("dra-gate-leftover", [kubelet("v1.37.2"), change("kubelet", gate_elsewhere=["/old.yaml"])]),
    ("cdi-spec-invalid", [spec_version("1.1.0"), change("node", runtime_version="other://1.0.0")]),
    ("dra-version-mismatch", [kubelet("v1.29.4"), driver(versions=["1.0.0"])]),
    ("dra-api-not-served", [change(dra_versions=[]), NO_DRA]),
    ("admission-stuck", [change(blocked_calls=None),
        waiting("new", 1, admitted=False, resources={WIDGET: 1})]),
    ("plugin-frozen", [plugin(state="failing")]),
    ("socket-not-watched", [other_plugin("widget.sock", watched=False)]),
    ("socket-not-watched", [plugin(watched=False, state="stale")]),
    ("endpoint-unreachable", [driver(endpoint_state="denied")]),
    ("plugin-not-registered", [plugin(connected=False, age=1)]),
    ("plugin-not-registered", [plugin(connected=None)]),
    ("plugin-not-registered", [NO_METRICS, gates((CONFIG, True)), driver(connected=False)]),
    ("slices-of-dead-driver", [change(registration_sockets=None)]),
    ("slices-of-dead-driver", [add("slices", f.Slice("n", "net.example.com", local=False))]),
    ("socket-stale", [plugin(state="denied")]),
    ("cdi-off", [CDI_OFF, NO_DRA, NO_SPEC]),
    ("cdi-off", [change("runtime", cdi_enabled=None),
        change("node", runtime_version="containerd://2.0.0")]),
    ("cdi-directory-not-read", [change("cdi.0", read_by_runtime=False, devices=[CDI_NAME])]),
    ("cdi-directory-read-only", [change("cdi.0", read_only=True)]),
    ("cdi-spec-invalid", [change("cdi.0", read_by_runtime=False, errors={"a": "bad"})]),
    ("cdi-spec-missing", [NO_SPEC, change("pods.0", phase="Succeeded")]),
    ("driver-without-slices", [change("slices.0", local=False)]),
    ("driver-without-slices", [change(slices=[]), driver(age=1)]),
    ("pool-incomplete", [add("slices", f.Slice("old", DRIVER, "node-1", 0, 3))]),
    ("iommu-group-not-viable", [change(iommu_groups={"7": {"a": "vfio-pci", "b": ""}})]),
    ("device-node-gone",
        [change(device_files={"/dev/ttyUSB0": f.DeviceFile(False)}),
        change("pods.0", deleting=True)]),
    ("resource-unavailable", [change("node", allocatable={}, capacity={WIDGET: 0})]),
    ("devices-unhealthy", [change("pods.0", unhealthy_devices=["d0"], phase="Succeeded")]),
    ("device-unreadable",
        [change("pods.0.users.0", groups=[]), change("runtime", devices_owned_by_pod=True)]),
    ("rejected-after-reboot", [waiting("old", phase="Failed", resources={WIDGET: 1})]),
    ("class-not-offered", [change(classes=[])]),
    ("pod-held-up", [waiting("stuck", has_sandbox=True), add("events", NOT_PREPARED)]),
]  # fmt: skip

# The pod is in trouble, but not for this rule's reason.
OTHER_CAUSES = [
    ("admission-stuck", [CULPRIT]),
    ("admission-stuck", [change(blocked_calls=None), CULPRIT, change("node", ready=False)]),
    ("kubelet-idle-deadlock", [kubelet("v1.34.2"), waiting("stuck", claims=["default/thing"])]),
    ("kubelet-skips-claims", [kubelet("v1.34.4"), TWO_CLAIMS, change("claims.0", consumers=2)]),
    ("resource-not-offered", [unschedulable(resources={"a.io/b": 1}), change(offered=["a.io/b"])]),
    ("resource-not-offered",
        [unschedulable(resources={"a.io/b": 1}), add("classes", f.DeviceClass("b", "a.io/b"))]),
]  # fmt: skip
