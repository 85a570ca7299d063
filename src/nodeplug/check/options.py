"""What a run is asked to do."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any

from nodeplug._lib.kube import releases
from nodeplug._lib.kube.objects import Object
from nodeplug.check.errors import UsageError
from nodeplug.check.filesystem import Hardware
from nodeplug.check.manifest.workload import Workload

DEFAULT_TIMEOUT = 8.0  # many plugins poll every second and then pause for five
ISOLATION_MODES = ("auto", "namespace", "none")
_KUBELET_PREPARE_DEADLINE = 45.0
_MAX_PARAMETER_BYTES = 10 * 1024  # the API server's limit


@dataclass(frozen=True)
class Limits:
    """How long the checks wait, in seconds."""

    start: float  # from starting the program to its devices
    recover: float  # from a disturbance to its devices
    call: float  # for an answer, or an exit
    prepare: float  # for an answer about claims
    slices: float  # for deleted slices; the Go library takes 30 s, and at worst 60 s
    outage: float  # how long the kubelet stays away, and slices are watched for writes
    idle: float  # a short pause, for what follows at once
    settle: float  # for another resource to register after the last
    change: float  # for a change of the hardware to show; many plugins look every five seconds
    poll: float  # how long pod resources are watched for a List; most pollers take 10 s or less

    @classmethod
    def scaled(cls, timeout: float) -> "Limits":
        if not (math.isfinite(timeout) and timeout > 0):
            raise UsageError(f"the timeout is {timeout}", "give a positive number of seconds")
        return cls(
            start=timeout,
            recover=timeout,
            call=timeout / 2,
            prepare=min(timeout * 2, _KUBELET_PREPARE_DEADLINE),
            slices=timeout * 9,
            outage=timeout * 3 / 8,
            idle=min(timeout / 16, 2),
            settle=min(timeout, DEFAULT_TIMEOUT) * 3 / 8,
            change=timeout * 2,
            poll=timeout * 3 / 2,
        )

    def allowing_for(self, start_seconds: float) -> "Limits":
        """A program that is slow to register is just as slow each time."""
        extra = math.ceil(start_seconds) if start_seconds > self.start / 2 else 0
        return replace(self, start=self.start + extra, recover=self.recover + extra)


@dataclass(frozen=True)
class CheckOptions:
    command: tuple[str, ...]
    limits: Limits
    checks: tuple[str, ...]  # the IDs to run
    named: bool = False  # they were asked for, so one that does not apply is reported as skipped
    kubernetes: str = releases.DEFAULT
    claim: dict[str, Any] | None = None
    manifest: tuple[Object, ...] = ()  # whose claims are run
    no_manifest: str = "--claim gives no manifest"
    gates: dict[str, bool] | None = None
    hardware: Hardware = field(default_factory=Hardware)
    objects: tuple[Object, ...] = ()  # in the API server before the program starts
    expect: tuple[str, ...] = ()  # resources and drivers to wait for
    devices: tuple[str, ...] = ()  # globs; no other device is allocated
    workload: Workload | None = None  # how its manifest runs the program
    logged: bool = False  # all that the program writes is passed on


def plain_parameters(parameters: object) -> dict[str, Any]:
    """The parameters as JSON values, if the API server would take them."""
    fix = "give one JSON object of at most 10 KiB"
    if not isinstance(parameters, dict):
        raise UsageError("the claim's parameters are not an object", fix)
    encoder = json.JSONEncoder(default=str, allow_nan=False, separators=(",", ":"))
    text = ""
    try:
        for chunk in encoder.iterencode(parameters):  # in pieces: YAML aliases can be vast
            if len(text := text + chunk) > _MAX_PARAMETER_BYTES:
                raise UsageError("the claim's parameters are too large", fix)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the claim's parameters are not JSON: {error}", fix) from None
    return dict(json.loads(text))
