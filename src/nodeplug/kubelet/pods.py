"""Pods and containers: what is asked for, and what they got."""

import uuid
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from nodeplug._names import resource_name_problem
from nodeplug.errors import ConfigError
from nodeplug.kubelet.claims import Claim
from nodeplug.model import DeviceNode, Hook, Mount

ClaimUse = Claim | tuple[Claim, str]  # the whole claim, or one of its requests


@dataclass(frozen=True)
class Container:
    """What a container asks for. An `init` container ends at once; a `sidecar` stays."""

    name: str
    resources: Mapping[str, int] = field(default_factory=dict)
    _: KW_ONLY
    claims: Sequence[ClaimUse] = ()
    init: bool = False
    sidecar: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.resources, Mapping):
            raise ConfigError(
                f"the resources are a {type(self.resources).__name__}",
                'give counts by name, as in {"example.ai/foo": 1}; claims go in claims=[...]',
            )
        if isinstance(self.claims, Claim):
            raise ConfigError("claims is a single claim", "pass a list, as in claims=[claim]")
        for name, count in self.resources.items():
            if problem := resource_name_problem(name):
                raise ConfigError(f"{name!r} is no extended resource: {problem}", "use domain/name")
            if type(count) is not int or count < 0:
                raise ConfigError(f"the count of {name} is {count!r}", "ask for a whole number")
        object.__setattr__(self, "resources", {k: n for k, n in self.resources.items() if n})
        object.__setattr__(self, "init", self.init and not self.sidecar)
        for claim, request in self.uses:
            if not isinstance(claim, Claim):
                raise ConfigError(f"{claim!r} is not a claim", "pass what create_claim returns")
            if request and all(r["request"].partition("/")[0] != request for r in claim.results):
                raise ConfigError(
                    f"claim {claim.name} has no request {request!r}", "name one of its requests"
                )

    @property
    def uses(self) -> list[tuple[Claim, str]]:
        """Each claim with its request, which is empty for all of them."""
        return [use if isinstance(use, tuple) else (use, "") for use in self.claims]


@dataclass
class ContainerState:
    """What the runtime made of a container, with CDI names resolved."""

    running: bool = False
    devices: dict[str, list[str]] = field(default_factory=dict)  # by resource or driver
    env: dict[str, str] = field(default_factory=dict)
    nodes: list[DeviceNode] = field(default_factory=list)
    mounts: list[Mount] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    cdi_devices: list[str] = field(default_factory=list)
    hooks: list[Hook] = field(default_factory=list)  # which are not run
    groups: list[int] = field(default_factory=list)
    created_at: int = field(default=0, init=False, repr=False, compare=False)  # as time.time_ns


@dataclass(eq=False)
class Pod:
    """A pod on the node, kept up to date. `env` and its like are those of the last container."""

    name: str
    spec: Sequence[Container] = field(repr=False)  # in starting order
    numa: Collection[int] = field(default=(), repr=False)
    namespace: str = field(default="default", repr=False)
    uid: str = field(default_factory=lambda: str(uuid.uuid4()), repr=False)
    phase: Literal["Pending", "Running", "Succeeded", "Failed"] = "Pending"
    reason: str = ""  # why it was rejected, or why its last attempt to start or stop failed
    message: str = ""
    deleted: bool = field(default=False, repr=False)
    has_sandbox: bool = field(default=False, repr=False)
    initialized: set[str] = field(default_factory=set, repr=False)  # init containers that ended
    host_network: bool = field(default=False, repr=False, kw_only=True)
    network_namespace: str | None = field(default=None, init=False, repr=False)  # once NRI names it
    finished: bool = field(default=False, init=False, repr=False)  # its containers exited for good
    containers: dict[str, ContainerState] = field(init=False, repr=False)
    own_claims: Sequence[Claim] = field(default=(), init=False, repr=False)  # used or not

    def __post_init__(self) -> None:
        self.spec = sorted(self.spec, key=lambda c: not (c.init or c.sidecar))
        self.containers = {container.name: ContainerState() for container in self.spec}
        if len(self.containers) < len(self.spec):
            raise ConfigError("two containers have the same name", "give each its own")
        if all(container.init or container.sidecar for container in self.spec):
            raise ConfigError("the pod has no ordinary container", "add one")

    def stop_containers(self) -> None:
        self.has_sandbox = False
        self.initialized.clear()
        for state in self.containers.values():
            state.running = False

    @property
    def active(self) -> bool:
        return self.phase in ("Pending", "Running")

    @property
    def ending(self) -> bool:
        return self.deleted or self.finished

    @property
    def claims(self) -> list[Claim]:
        used = (claim for container in self.spec for claim, _ in container.uses)
        return list({claim.uid: claim for claim in (*self.own_claims, *used)}.values())

    @property
    def demand(self) -> Counter[str]:
        """The most devices that its containers hold at one time."""
        staying: Counter[str] = Counter()
        peak: Counter[str] = Counter()
        for container in self.spec:
            with_it = staying + Counter(container.resources)
            peak |= with_it
            if not container.init:
                staying = with_it
        return peak

    @property
    def devices(self) -> dict[str, list[str]]:
        return self._last.devices

    @property
    def env(self) -> dict[str, str]:
        return self._last.env

    @property
    def nodes(self) -> list[DeviceNode]:
        return self._last.nodes

    @property
    def mounts(self) -> list[Mount]:
        return self._last.mounts

    @property
    def annotations(self) -> dict[str, str]:
        return self._last.annotations

    @property
    def cdi_devices(self) -> list[str]:
        return self._last.cdi_devices

    @property
    def hooks(self) -> list[Hook]:
        return self._last.hooks

    @property
    def groups(self) -> list[int]:
        return self._last.groups

    @property
    def _last(self) -> ContainerState:
        return self.containers[self.spec[-1].name]
