"""CDI: whether the runtime reads the specs, and finds in them what pods were promised."""

from nodeplug._lib.cdi.spec import VERSIONS
from nodeplug._lib.kube.releases import cdi_by_default, parse_version
from nodeplug.doctor import distributions
from nodeplug.doctor.facts import Facts, Holding
from nodeplug.doctor.report import some
from nodeplug.doctor.rules import node
from nodeplug.doctor.rules.rule import Symptom, Symptoms, rule

# For each CDI version, the last release of a runtime that is known to read nothing newer, by its
# go.mod. That is only a hint: Debian's containerd 1.7.24 has a newer library, and reads 0.8.0.
_CDI_VERSIONS = {
    "containerd": [((1, 7, 11), "0.5.0"), ((1, 7, 15), "0.6.0"), ((1, 7, 26), "0.7.0"),
                   ((2, 0, 4), "0.8.0"), ((2, 2, 0), "1.0.0")],
    "cri-o": [((1, 27, 999), "0.5.0"), ((1, 29, 999), "0.6.0"), ((1, 30, 999), "0.7.0"),
              ((1, 32, 999), "0.8.0"), ((1, 34, 999), "1.0.0")],
}  # fmt: skip


def _holdings(facts: Facts) -> list[Holding]:
    """Those with CDI devices, and with a live pod. Only device plugins' records outlive theirs."""
    holdings = facts.checkpoints.holdings if facts.checkpoints else []
    active = node.active_pods(facts)
    return [
        each
        for each in holdings
        if each.cdi_devices and (each.claim if facts.pods is None else each.pod_uid in active)
    ]


def _holder(facts: Facts, holding: Holding) -> str:
    names = (pod.name for pod in facts.pods or () if pod.uid == holding.pod_uid)
    return f"pod {next(names, holding.pod_uid)}"


def _why_off(facts: Facts) -> str:
    """Empty if CDI is on, or may be."""
    runtime, version = facts.runtime, facts.runtime_version
    default = cdi_by_default(version)
    if default == "absent":
        return f"The runtime is {version}, which has no CDI."
    if runtime and runtime.cdi_enabled is False:
        return f"enable_cdi is false, according to {runtime.source}."
    if runtime and runtime.cdi_enabled is None and default == "off":
        return f"{runtime.source} does not set enable_cdi, which is off by default in {version}."
    return ""


def _how_to_turn_on(facts: Facts) -> str:
    file = distributions.runtime_file(facts)
    default = cdi_by_default(facts.runtime_version)
    if default == "absent":
        return "Upgrade to containerd 2, where CDI is on by default"
    if default == "on":  # the table's name depends on the file's version
        imports = "" if distributions.detect(facts) else " or a file that it imports"
        return f"Remove `enable_cdi = false` from {file}{imports}"
    return f'Set `enable_cdi = true` under [plugins."io.containerd.grpc.v1.cri"] in {file}'


@rule("error", "CDI is off in the runtime, so pods start without their devices.")
def cdi_off(facts: Facts) -> Symptoms:
    if not (why := _why_off(facts)):
        return
    holdings = facts.checkpoints.holdings if facts.checkpoints else []
    users = [each.owner for each in holdings if each.cdi_devices]
    users += [driver.name for driver in node.drivers(facts)]
    specs = [each.path for each in facts.cdi or () if each.devices]
    if not (users or specs):
        return
    evidence = [why, "The runtime ignores CDI devices without a word, and starts the container."]
    if users:
        evidence.append(f"Relying on CDI: {some(users)}.")
    if pods := [_holder(facts, each) for each in _holdings(facts)]:
        evidence.append(f"Without their devices: {some(pods)}.")
    if specs:
        evidence.append(f"There are CDI specs in {some(specs)}.")
    yield Symptom(
        "CDI is off in the container runtime, so pods start without their devices",
        evidence,
        f"{_how_to_turn_on(facts)}, {distributions.restart_runtime(facts)}, and re-create "
        "those pods. CDI needs containerd 1.7.2 or newer.",
        "error" if users else "warning",
    )


@rule("error", "CDI specs lie in a directory that the runtime does not read.")
def cdi_directory_not_read(facts: Facts) -> Symptoms:
    read = [each for each in facts.cdi or () if each.read_by_runtime]
    known = {name for each in read for name in each.devices}
    needed = {name for each in _holdings(facts) for name in each.cdi_devices}
    for directory in facts.cdi or ():
        if lost := [name for name in directory.devices if name not in known]:
            source = facts.runtime.source if facts.runtime else "its settings"
            yield Symptom(
                f"The runtime does not read the CDI specs in {directory.path}",
                [
                    f"Only that directory defines {some(lost)}.",
                    f"The runtime reads {some(each.path for each in read)}, according to {source}.",
                ],
                f"Add {directory.path} to cdi_spec_dirs in {distributions.runtime_file(facts)}, "
                "or have the driver write to a directory that is listed there. For nodeplug, pass "
                "--cdi-directory.",
                "warning" if needed.isdisjoint(lost) else "error",
            )


@rule("warning", "The directory for generated CDI specs is read-only.")
def cdi_directory_read_only(facts: Facts) -> Symptoms:
    read = [each for each in facts.cdi or () if each.read_by_runtime]
    # Generated specs go to the last one. Fixed ones, in /etc, may well be read-only.
    if read and read[-1].read_only:
        writable = [each.path for each in read if not each.read_only]
        yield Symptom(
            f"Drivers cannot write CDI specs to {read[-1].path}",
            [f"{read[-1].path} is on a read-only file system."],
            f"Have drivers write to {writable[-1]} instead."
            if writable
            else "Add a writable directory, such as /run/cdi, to cdi_spec_dirs in "
            f"{distributions.runtime_file(facts)}, and have drivers write there.",
            "warning" if node.drivers(facts) or not writable else "info",
        )


@rule("error", "A CDI spec has a vendor or class of one letter, which can crash the runtime.")
def cdi_spec_crashes_runtime(facts: Facts) -> Symptoms:
    for directory in facts.cdi or ():
        if directory.hazards:
            yield Symptom(
                f"A CDI spec in {directory.path} can crash the container runtime",
                [
                    *(f"{path} has the kind {kind}." for path, kind in directory.hazards.items()),
                    "The runtimes' CDI library panics on a vendor or class of one letter, as seen "
                    "with containerd 1.7.24.",
                ],
                "Remove the file, and give its kind two letters or more on each side of the slash.",
                "error" if directory.read_by_runtime else "warning",
            )


@rule("warning", "The runtime rejects a CDI spec.")
def cdi_spec_invalid(facts: Facts) -> Symptoms:
    read = [each for each in facts.cdi or () if each.read_by_runtime]
    if errors := [f"{path}: {error}" for each in read for path, error in each.errors.items()]:
        yield Symptom(
            "The runtime rejects CDI specs, with every device in them",
            errors,
            "Correct the file, or have its driver write it again. Declare the lowest cdiVersion "
            "that fits, and define each device in one file only.",
        )
    runtime = facts.runtime_version
    highest = _highest_cdi_version(runtime)
    too_new = [
        f"{path} has cdiVersion {version}."
        for each in read
        for path, version in each.versions.items()
        if version.removeprefix("v") in VERSIONS[VERSIONS.index(highest) + 1 :]
    ]
    if too_new:
        yield Symptom(
            "The runtime may be too old for CDI specs, and reject every device in them",
            [f"Upstream's build of {runtime} reads up to {highest}. Others may differ.", *too_new],
            "If pods fail with `unresolvable CDI devices`, declare the lowest cdiVersion that "
            "fits, or upgrade the runtime.",
            inferred=True,
        )


def _highest_cdi_version(runtime: str) -> str:
    number, known = parse_version(runtime), _CDI_VERSIONS.get(runtime.partition(":")[0], ())
    return next((highest for last, highest in known if number and number <= last), VERSIONS[-1])


@rule("error", "No valid CDI spec defines a device that a pod was given.")
def cdi_spec_missing(facts: Facts) -> Symptoms:
    if facts.cdi is None or _why_off(facts):
        return
    defined = {name for each in facts.cdi for name in each.devices}
    missing = [
        f"{each.owner} gave {_holder(facts, each)} the undefined {some(names)}."
        for each in _holdings(facts)
        if (names := [name for name in each.cdi_devices if name not in defined])
    ]
    if missing:
        read = [each for each in facts.cdi if each.read_by_runtime]
        rejected = [path for each in read for path in each.errors]
        yield Symptom(
            "Containers cannot start, or restart, because their CDI spec is missing",
            [
                f"The runtime reads {some(each.path for each in read)}.",
                f"It rejects {some(rejected)}."
                if rejected
                else "A reboot empties /var/run/cdi, and some drivers do not write a spec twice.",
                *missing,
            ],
            "Have the driver write a valid spec there at every prepare, even a repeated one. Then "
            "re-create the pod.",
        )
