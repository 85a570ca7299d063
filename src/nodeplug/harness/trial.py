"""What `nodeplug try` shows: the life of pods against a driver, from registration to deletion.

A trial runs an author's hooks on real hardware, at a terminal. So it first refuses a method that
was meant to be a hook and would never be called, and a driver whose devices are in use by pods of
this machine's own kubelet, of which the embedded one knows nothing. Its clock stands still while
somebody looks at a hook in a debugger.
"""

import asyncio
import copy
import dataclasses
import inspect
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from nodeplug._lib.host import files
from nodeplug._lib.host.clock import SkippingClock
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.objects import Object, list_at
from nodeplug._names import dra_name
from nodeplug.doctor.local_kubelet import LocalKubelet
from nodeplug.doctor.messages import explain
from nodeplug.driver import Driver
from nodeplug.errors import FIX_LABEL, ConfigError, DriverError, NodeplugError
from nodeplug.harness import Harness, ServedDriver
from nodeplug.kubelet import Claim, Container, Pod, PodError, WaitTimeout
from nodeplug.kubelet.controllers import read
from nodeplug.kubelet.pods import ContainerState
from nodeplug.kubelet.scheduler.manifest import Manifest
from nodeplug.kubelet.scheduler.requests import Unallocatable
from nodeplug.model import Api, DeviceNode, Mount, collisions
from nodeplug.plugin.advertised import consumption
from nodeplug.plugin.holds import was_offered_by
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.snapshot import ResourceDevices

_DEBUGGERS = ("bdb", "pydevd")  # pdb and its kin; VS Code and PyCharm
_WAITING_FOR_THE_USER = ("interaction", "do_wait_suspend")
_TICK_SECONDS = 0.1
_LONGEST_TICK_SECONDS = 1  # after a longer one, a debugger has held every thread
_OURS = ("nodeplug.driver", "nodeplug.plugin.")  # where Driver is, and any subclass that adds hooks
_FORCE = "pass --force if the driver's hooks cannot harm running pods"
_WAIT_SECONDS = 60  # longer than the SDK's default deadlines, whose messages say more than ours
_CLAIM_SECONDS = 2  # the slices are there already, so this is only for the search


class DebuggerClock(SkippingClock):
    """Make it on the running loop."""

    may_stand_still = True

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()
        self._read_at = self._now = time.monotonic()
        self._tick()

    def now(self) -> float:
        with self._lock:
            real = time.monotonic()
            passed, self._read_at = real - self._read_at, real
            debugged = any(name in sys.modules for name in _DEBUGGERS)
            if not (debugged and (passed > _LONGEST_TICK_SECONDS or _is_at_a_prompt())):
                self._now += passed
            return self._now + self._skipped

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], None]:
        due, later = self.now() + seconds, super().call_later

        cancel: Callable[[], None]

        def fire() -> None:
            nonlocal cancel
            if (left := due - self.now()) > 0:
                cancel = later(max(left, _TICK_SECONDS), fire)
            else:
                callback()

        cancel = later(seconds, fire)
        return lambda: cancel()

    def _tick(self) -> None:
        self.now()
        self._loop.call_later(_TICK_SECONDS, self._tick)


def _is_at_a_prompt() -> bool:
    return any(
        frame.f_code.co_name in _WAITING_FOR_THE_USER
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    )


def refuse_misspelt_hooks(driver: Driver) -> None:
    """Raise DriverError for an unused method with nearly a hook's name, and its parameters."""
    kind = type(driver)
    ours = next(base for base in kind.__mro__ if base.__module__.startswith(_OURS))
    hooks, own = _methods(ours), _methods(kind)
    used = {name for by, each in own.items() for name in _names(_code(each)) if name != by}
    unwritten = [n for n in hooks if own.get(n) is hooks[n] and n[0] != "_" and n != "rescan"]
    for name in sorted(own.keys() - hooks.keys() - used):
        for hook in unwritten if name[0] != "_" else ():
            if _is_misspelling(name, hook) and _fits(driver, name, hook):
                raise DriverError(
                    f"{kind.__name__}.{name} is not a hook, so nodeplug never calls it",
                    f"rename it to {hook}, or begin its name with '_' if it is your own",
                )


def _methods(kind: type) -> dict[str, Any]:
    members = {name: getattr(kind, name, None) for name in dir(kind)}
    return {name: member for name, member in members.items() if hasattr(member, "__code__")}


def _code(method: Any) -> CodeType:
    code: CodeType = getattr(inspect.unwrap(method), "__code__", method.__code__)
    return code


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_misspelling(name: str, hook: str) -> bool:
    """Apart from case and '_': one letter more, less or other, or two that are swapped."""
    a, b = name.lower().replace("_", ""), hook
    while a and a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]


def _fits(driver: Driver, name: str, hook: str) -> bool:
    signature = inspect.signature(getattr(driver, name))
    given = list(signature.parameters)
    wanted = list(inspect.signature(getattr(driver, hook)).parameters)
    try:
        signature.bind(*wanted)
    except TypeError:
        return False
    if wanted and given[: len(wanted)] == wanted:
        return True
    # With another first letter it is mostly another word, such as `preset`.
    return len(given) == len(wanted) and name[0].lower() == hook[0]


def refuse_if_in_use(driver: Driver, node: LocalKubelet, resources: Collection[str] = ()) -> None:
    """Raise ConfigError unless no pod has a device of the driver, or of those resources."""
    # Under another --domain it still works on the same hardware.
    names = [name for name in (driver.name, type(driver).name) if isinstance(name, str) and name]
    try:
        node.require_root()
        holder = next((each for name in names for each in _holders(name, node, resources)), None)
    except ConfigError as error:
        raise ConfigError(
            f"cannot tell whether pods use the devices of {driver.name}: {error.cause}",
            f"{error.fix}, or {_FORCE}",
        ) from None
    if holder:
        raise ConfigError(
            f"{holder}, and `try` would run the driver's hooks as if all its devices were free",
            f"try it on a machine where they are, or {_FORCE}",
        )


def _holders(name: str, node: LocalKubelet, resources: Collection[str]) -> Iterator[str]:
    """The kubelet's files know of drivers in other languages, and a pod mounts only our own."""
    in_use = f"{name} is in use on this machine, by"
    for resource, holder in node.held_resources():
        places = (Settings(plugin_directory=each) for each in node.plugin_directories)
        signed = any(was_offered_by(name, place, resource) for place in places)
        if signed or resource in resources or resource.startswith(f"{name}/"):
            yield f"{in_use} {holder}"
    yield from (f"{in_use} {holder}" for driver, holder in node.held_drivers() if driver == name)
    for root in node.roots:
        for record in _records(Settings(kubelet_root=root).dra_state(name) / "claims"):
            yield f"{in_use} the claim in {record}"


def _records(directory: Path) -> list[Path]:
    """Damaged ones too."""
    try:
        return [path for path in directory.iterdir() if path.suffix in (".json", ".damaged")]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"cannot read {directory}: {error.strerror}", "run as root") from None


@dataclass(frozen=True)
class Trial:
    kubernetes: str
    offers: Sequence[ResourceDevices]
    pods: Sequence[Pod] = ()  # as they were before they were deleted
    failure: NodeplugError | None = None  # the first
    missing: Sequence[str] = ()  # host paths that a pod was given, and this machine lacks
    statuses: Sequence[Object] = ()  # the `status.devices` of the claims
    collisions: Sequence[str] = ()  # each container path that two devices want
    dropped: Sequence[str] = ()  # CDI names that this kubelet does not pass on from a device plugin


async def run_trial(
    driver: Driver,
    api: Api,
    host_root: Path,
    kubernetes: str,
    wanted: Mapping[str, int],
    claim_config: Mapping[str, Any] | None,
    *,
    gates: Mapping[str, bool] | None = None,
    device_metadata: bool = False,
    manifests: Sequence[Path] = (),
    beside: LocalKubelet | None = None,
) -> Trial:
    """By default one pod asks for one device of each resource that has one free."""
    refuse_misspelt_hooks(driver)
    if beside:
        refuse_if_in_use(driver, beside)
    async with Harness(
        kubernetes=kubernetes,
        host_root=host_root,
        timeout=_WAIT_SECONDS,
        clock=DebuggerClock(),
        gates=gates,
    ) as kubelet:
        manifest = read(manifests, kubelet.features).for_trying()
        plugin = await kubelet.serve(
            driver, api=api, wait=False, device_metadata=device_metadata, dry_run=True
        )
        await _wait_ready(kubelet, plugin)
        offers = {name: offer.as_shown() for name, offer in plugin.snapshot.resources.items()}
        if beside:  # only now are resources of other domains known
            refuse_if_in_use(driver, beside, offers)
        trial = Trial(str(kubelet.version), list(offers.values()))
        if manifests:
            if device_metadata and all(offer.api != "dra" for offer in offers.values()):
                raise ConfigError("only a claim can carry --device-metadata", "add --api dra")
            return await _run_manifest(kubelet, trial, manifest)
        try:
            counts = _demand(offers, wanted)
            by_claim = {name: n for name, n in counts.items() if offers[name].api == "dra"}
            if not by_claim and (claim_config is not None or device_metadata):
                flag = "--device-metadata" if device_metadata else "--claim-config"
                raise ConfigError(f"only a claim can carry {flag}", "add --api dra")
            claims = await _claims(kubelet, driver, by_claim, claim_config, optional=not wanted)
        except ConfigError as error:
            return dataclasses.replace(trial, failure=error)
        resources = {name: n for name, n in counts.items() if name not in by_claim}
        pod = await kubelet.create_pod(resources, claims=claims, name="try")
        return await _run_pods(kubelet, trial, [pod])


async def _run_manifest(kubelet: Harness, trial: Trial, manifest: Manifest) -> Trial:
    rounds = manifest.rounds()
    if not any(rounds):
        raise ConfigError("the manifest has no pod, claim or class", "add something to try")
    if (manifest.claims or manifest.templates) and all(o.api != "dra" for o in trial.offers):
        raise ConfigError("the manifest has claims, and no DRA driver runs", "add --api dra")
    await kubelet.controllers.create(manifest)
    for plans in rounds:
        pods = []
        for plan in plans:
            try:
                pods.append(await kubelet.controllers.bind(plan))
            except (Unallocatable, ConfigError) as error:
                failure = NodeplugError(f"pod {plan.name}: {error.cause}", error.fix)
                waiting = Pod(plan.name, [Container("main")], namespace=plan.namespace)
                waiting.reason, waiting.message = "Unschedulable", error.cause
                trial = dataclasses.replace(
                    trial, pods=[*trial.pods, waiting], failure=trial.failure or failure
                )
        trial = await _run_pods(kubelet, trial, pods)
    return trial


async def _run_pods(kubelet: Harness, trial: Trial, pods: Sequence[Pod]) -> Trial:
    """Adds what became of them to the trial, and deletes them."""
    failure = trial.failure
    for pod in pods:
        try:
            await kubelet.wait_for_pod(pod)
        except PodError as error:
            # The kubelet passes on only text. A fix that the driver gave beats a general one.
            known = None if FIX_LABEL in error.cause else explain(error.cause)
            failure = failure or (NodeplugError(error.cause, known.fix) if known else error)
    started = [one for pod in pods if pod.phase == "Running" for one in pod.containers.values()]
    seen = dataclasses.replace(
        trial,
        pods=[*trial.pods, *map(copy.copy, pods)],
        missing=_added(trial.missing, (_missing(pod, kubelet) for pod in pods)),
        collisions=_added(trial.collisions, (_collisions(one, trial.offers) for one in started)),
        dropped=_added(trial.dropped, (_dropped(pod, trial.offers, kubelet) for pod in pods)),
        statuses=[*trial.statuses, *await _statuses(kubelet, pods)],
    )
    for pod in pods:
        try:
            await kubelet.delete_pod(pod)  # so that the driver undoes what it prepared
        except PodError as error:
            failure = failure or error
    return dataclasses.replace(seen, failure=failure)


def _added(known: Sequence[str], more: Iterable[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(known, *more)))


async def _statuses(kubelet: Harness, pods: Sequence[Pod]) -> list[Object]:
    claims = await kubelet.api.list("ResourceClaim") if any(pod.claims for pod in pods) else []
    return [entry for claim in claims for entry in list_at(claim, "status", "devices")]


def _missing(pod: Pod, kubelet: Harness) -> list[str]:
    root = kubelet.host_root or Path("/")
    paths = []
    for given in pod.containers.values():
        paths += [node.host_path for node in given.nodes] + [m.host_path for m in given.mounts]
        paths += [hook.path for hook in given.hooks if hook.stage != "startContainer"]
    return [
        path
        for path in dict.fromkeys(paths)
        if not files.exists(Path("/") if Path(path).is_relative_to(kubelet.root) else root, path)
    ]


def _dropped(pod: Pod, offers: Sequence[ResourceDevices], kubelet: Harness) -> list[str]:
    if kubelet.version.has(releases.PASSES_DEVICE_PLUGIN_CDI):
        return []
    return [
        name
        for offer in offers
        for given in pod.containers.values()
        for device in map(offer.devices.get, given.devices.get(offer.name, ()))
        for name in (device.cdi_devices if device else ())
    ]


def _collisions(given: ContainerState, offers: Sequence[ResourceDevices]) -> list[str]:
    resources = {offer.name for offer in offers}
    claimed = {name for key in given.devices.keys() - resources for name in given.devices[key]}

    def is_held(offer: ResourceDevices, device_id: str) -> bool:
        if offer.api == "dra":
            return dra_name(device_id) in claimed
        return device_id in given.devices.get(offer.name, ())

    devices = [d for offer in offers for d in offer.devices.values() if is_held(offer, d.id)]
    return list(collisions(devices, (*given.nodes, *given.mounts)))


async def _wait_ready(kubelet: Harness, plugin: ServedDriver) -> None:
    """The SDK waits out a failing or empty `discover`, or a kubelet without DRA. People do not."""

    def settled() -> bool:
        reasons = {reason.kind: reason for reason in plugin.status.reasons}
        if failed := reasons.get("discovery"):
            raise DriverError(failed.cause, failed.fix)
        if not kubelet.dra and any(e.kind == "socket" for e in kubelet.events):
            raise ConfigError(f"Kubernetes {kubelet.version} has no DRA", "choose 1.32 or newer")
        return not reasons or "empty" in reasons

    await kubelet.wait_until(settled, f"{plugin.driver.name} to be ready")
    if plugin.snapshot.resources:
        await plugin.wait_ready()


def _demand(offers: Mapping[str, ResourceDevices], wanted: Mapping[str, int]) -> dict[str, int]:
    healthy = {
        name: sum(d.healthy for d in offer.devices.values()) for name, offer in offers.items()
    }
    if not wanted and not any(healthy.values()):
        raise ConfigError("there is no healthy device to give a pod", "`nodeplug scan` says why")
    counts = (
        {} if wanted else dict.fromkeys(_apart(o for o in offers.values() if healthy[o.name]), 1)
    )
    for given, count in wanted.items():
        name = next((name for name in offers if given in (name, name.partition("/")[2])), None)
        if name is None:
            choice = f"choose one of: {', '.join(offers)}" if offers else "`nodeplug scan` says why"
            raise ConfigError(f"there is no resource {given}", choice)
        if count > healthy[name]:
            raise ConfigError(
                f"{name} has {healthy[name]} healthy devices, not {count}", "ask for fewer"
            )
        counts[name] = count
    return counts


def _apart(offers: Iterable[ResourceDevices]) -> Iterator[str]:
    """As many as one container can have, whichever of their devices the kubelet picks."""
    paths: dict[str, set[str]] = {}
    counters: set[tuple[str, str]] = set()
    for offer in offers:
        wanted: dict[str, set[str]] = {}
        for device in offer.devices.values():
            items: list[DeviceNode | Mount] = [*device.nodes, *device.mounts]
            for item in items:
                wanted.setdefault(item.container_path, set()).add(item.host_path)
        used = {key for device in offer.devices.values() for key in consumption(device)}
        clashes = any(len(paths[at] | wanted[at]) > 1 for at in wanted.keys() & paths.keys())
        if not clashes and counters.isdisjoint(used):
            paths |= wanted
            counters |= used
            yield offer.name


async def _claims(
    kubelet: Harness,
    driver: Driver,
    counts: Mapping[str, int],
    config: Mapping[str, Any] | None,
    *,
    optional: bool,
) -> list[Claim]:
    """One for each resource. Partitions of one device may exclude each other, hence `optional`."""
    claims: list[Claim] = []
    for name, count in counts.items():
        part = name.removeprefix(f"{driver.name}/")
        try:
            claims.append(
                await kubelet.create_claim(
                    driver.name,
                    count=count,
                    where=lambda device, part=part: device.attributes.get("resource") == part,
                    config=config,
                    timeout=_CLAIM_SECONDS,
                )
            )
        except WaitTimeout:
            if not (optional and claims):
                raise ConfigError(
                    f"{count} devices of {name} cannot be allocated together",
                    "ask for fewer, or look at the devices' counters and taints",
                ) from None
    return claims
