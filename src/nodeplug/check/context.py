"""The program beside its kubelet, and the things that checks do to the two.

Checks share one kubelet and one instance for as long as that is safe, since a start can take
seconds. A check that finds a fault, or leaves the node changed, marks the context `spoiled`, and
the next gets a clean node. So one fault fails one check. Every wait comes from `limits`.
"""

import asyncio
import contextlib
import os
import signal
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from nodeplug._lib.host import layout
from nodeplug._lib.host.placeholders import Placeholders
from nodeplug._lib.host.process import kill_family
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.methods import Request, Response, Unary
from nodeplug.check.errors import Abort, Fail, Skip, Warn, some
from nodeplug.check.filesystem import NODE_NAME, NodeFilesystem
from nodeplug.check.manifest import container, probes
from nodeplug.check.manifest.rbac import Access
from nodeplug.check.manifest.workload import Probe
from nodeplug.check.observations import Observations, listening
from nodeplug.check.options import CheckOptions
from nodeplug.check.program import Program
from nodeplug.errors import NodeplugError
from nodeplug.kubelet import Kubelet
from nodeplug.kubelet.managers.context import DIAL_SECONDS

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_POLL_SECONDS = 0.01
_RECOVERY_STEPS = 8


class Refused(Fail):
    """The program answered a call with an error."""

    def __init__(self, call: str, error: RpcError) -> None:
        super().__init__(f"{call} failed: {error}")
        self.code = error.code


class NoRestart(Abort):
    """The program does not start on a clean node any more, so no check can go on."""


class CheckContext:
    kubelet: Kubelet
    record: Observations
    program: Program

    def __init__(
        self,
        options: CheckOptions,
        files: NodeFilesystem,
        *,
        owns_process: bool = False,
        log: Callable[[bytes], None] | None = None,
    ) -> None:
        """If it `owns_process`, every descendant of this process is taken for the program's."""
        self.options = options
        self.limits = options.limits
        self.files = files
        # What the program registered when it first started, and how long that took.
        self.resources: list[str] = []
        self.drivers: list[str] = []
        self.start_seconds = 0.0
        self._offering: set[str] = set()  # on the nodes before this one
        self._accesses: set[Access] = set()  # likewise
        self._opened = False
        self._log = log
        self.spoiled = False  # the next check needs a clean node
        self.hung = False  # a call went unanswered, so tidying up would only wait again
        self.tidying = contextlib.AsyncExitStack()  # runs after each check
        self._owns_process = owns_process
        self._stays_up = False  # it has been seen to, when left alone
        self._node = contextlib.AsyncExitStack()
        self._pod_uid = str(uuid.uuid4())
        self._findings: dict[object, Any] = {}

    async def open(self) -> None:
        """Start a new kubelet on a clean node, and the program."""
        self._offering, self._accesses = self.offering(), self.accesses()
        await self.aclose()
        await self._end_daemons()
        self.files.clear()
        kubelet = Kubelet(
            self.files.root,
            kubernetes=self.options.kubernetes,
            gates=self.options.gates,
            node_name=NODE_NAME,
        )
        if not self.files.isolated:  # in a namespace its runtime finds them at the usual path
            kubelet.cdi_directory = self.files.cdi_directory
        self.kubelet = await self._node.enter_async_context(kubelet)
        self.record = Observations(kubelet)
        self._opened = True
        self.record.api.load(self.options.objects)
        self.record.api.write_service_account(self.files.service_account)
        if workload := self.options.workload:
            (self.files.service_account / "namespace").write_text(workload.namespace)
        self.spoiled = self.hung = False
        await self.launch()

    async def aclose(self) -> None:
        await self._node.aclose()

    async def _end_daemons(self) -> None:
        """They leave the program's process group, but would end with its container."""
        if self._owns_process:
            await asyncio.to_thread(kill_family, os.getpid())

    async def launch(self, *, new_pod: bool = False) -> None:
        """Start an instance, which becomes `program`."""
        if new_pod:
            self._pod_uid = str(uuid.uuid4())
        if self._log:
            self._log(b"--- nodeplug: the program starts\n")
        self.program = self._start(self._filled(*self.options.command), is_main=True)
        self._node.push_async_callback(self.program.aclose)

    def _start(self, command: Sequence[str], *, is_main: bool = False) -> Program:
        log, environment = self._log if is_main else None, self._environment()
        if not (workload := self.options.workload):
            return Program(command, environment, log)
        return container.start(
            workload, self.files, self._pod_uid, command, environment, log, is_main=is_main
        )

    async def probe(self, probe: Probe) -> str:
        """Why it fails now, or nothing."""
        seconds = min(max(probe.spec.timeout_seconds, self.limits.call), self.limits.slices)
        return await probes.failure(probe, seconds, self._start)

    async def liveness_failure(self) -> str:
        """Why the kubelet would restart the container, or nothing."""
        given = self.options.workload.probes if self.options.workload else ()
        if not (probe := next((each for each in given if each.role == "liveness"), None)):
            return ""
        if await self.probe(probe):  # once is no verdict
            await asyncio.sleep(self.limits.idle)
            return await self.probe(probe)
        return ""

    async def restarted_by_probe(self, event: str) -> bool:
        """Act on the liveness probe as the kubelet would. One that always fails is no remedy."""
        if not await self.liveness_failure():
            return False
        await self.revive(f"its liveness probe failed after {event}")
        deadline = time.monotonic() + self.limits.recover
        while failure := await self.liveness_failure():
            if time.monotonic() > deadline:
                raise Fail(f"after {event} its liveness probe fails for good: {failure}")
        return True

    async def run(self, flag: str, script: str) -> None:
        """Run a user's shell command beside the program."""
        shell = Program(["sh", "-c", *self._filled(script)], self._environment())
        async with contextlib.aclosing(shell):
            status = await shell.exited(self.limits.slices)
        if status != 0:
            fate = shell.fate if status else f"did not end in {self.limits.slices:g} s"
            said = shell.tail() and f": {shell.tail()}"
            raise NodeplugError(f"the command of {flag} {fate}{said}", "correct that command")

    def _filled(self, *words: str) -> list[str]:
        placeholders = Placeholders(
            root=self.files.root,
            plugin_directory=self.files.plugin_directory,
            cdi_directory=self.files.cdi_directory,
            kubeconfig=self.kubelet.kubeconfig,
            node_name=self.kubelet.node_name,
            pod_uid=self._pod_uid,
        )
        return [placeholders.fill(word) for word in words]

    def _environment(self) -> dict[str, str]:
        # Inherited in-cluster variables would lead the program to a real cluster.
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_SERVICE_")
        }
        if self.files.isolated:
            environment |= self.record.api.in_cluster_environment
        direct = [os.environ.get("NO_PROXY") or os.environ.get("no_proxy"), self.record.api.host]
        environment |= dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(filter(None, direct)))
        return environment | {
            "KUBECONFIG": str(self.kubelet.kubeconfig),
            "NODE_NAME": self.kubelet.node_name,
            layout.NRI_SOCKET_VARIABLE: str(self.kubelet.nri.socket),
            "PYTHONUNBUFFERED": "1",  # or a killed program takes its last words with it
        }

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether the condition came true in time. It spans files, processes and events."""
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def while_running(self, condition: Callable[[], object], seconds: float) -> bool:
        """Like `until`, but gives up when the program exits."""
        await self.until(lambda: not self.program.running or condition(), seconds)
        return self.program.running and bool(condition())

    async def once(
        self,
        experiment: Callable[["CheckContext", *Arguments], Awaitable[T]],
        *arguments: *Arguments,
    ) -> T:
        """Run an experiment that several checks judge, or recall its outcome."""
        if (key := (experiment, arguments)) not in self._findings:
            self._findings[key] = await experiment(self, *arguments)
        outcome: T = self._findings[key]
        return outcome

    def offering(self) -> set[str]:
        """Every resource and driver that has had devices to offer, on any node of this run."""
        return self._offering | (self.record.offering() if self._opened else set())

    def accesses(self) -> set[Access]:
        """What the program has asked of the API server, on any node of this run."""
        made = self.record.api.requests if self._opened else ()
        found = (Access.of(r.method, r.path, r.query) for r in made if r.code != 401)
        return self._accesses | set(filter(None, found))

    def is_chosen(self, device: str) -> bool:
        """Whether the checks may allocate it."""
        return any(fnmatchcase(device, glob) for glob in self.options.devices or ["*"])

    async def at_rest(self) -> None:
        """Like `ready`, and not just registered: a plugin may set up its watches only then."""
        await self.ready()
        await asyncio.sleep(self.record.registered_at + self.limits.idle * 2 - time.monotonic())

    async def restart_kubelet(self) -> int:
        """Returns the mark after which registrations are the new kubelet's."""
        await self.kubelet.stop()
        mark = self.record.mark
        await self.kubelet.start()
        return mark

    async def come_back(self, event: str) -> None:
        """Restart the kubelet, and wait for the devices. How well that goes is judged elsewhere."""
        before = {name: len(self.record.usable(name)) for name in (*self.resources, *self.drivers)}
        try:
            await self.recover(await self.restart_kubelet(), event)
        except (Warn, Fail) as verdict:
            self.spoiled = True
            raise Skip(str(verdict)) from None
        if not await self.while_running(
            lambda: all(len(self.record.usable(name)) >= had for name, had in before.items()),
            self.limits.slices if self.drivers else self.limits.recover,
        ):
            self.spoiled = True
            raise Skip(f"its devices are not back after {event}")

    async def ready(self) -> None:
        """Make sure that the program serves, on a clean node if need be."""
        if not self.spoiled:
            if await self.while_running(self._offers, self.limits.idle):
                return
            if not self.program.running:
                self.spoiled = True
                raise Abort(f"the program {self.program.fate} by itself, before this check")
        await self.open()
        if not await self.while_running(
            lambda: not self.absent(-1) and self._has_devices(), self.limits.start
        ):
            raise NoRestart(f"started again on a clean node, {self.describe_absence(-1)}")

    def _offers(self) -> bool:
        return self.serving() and self._has_devices()

    def _has_devices(self) -> bool:
        if self.drivers:
            return all(map(self.record.published, self.drivers))
        return any(map(self.record.healthy, self.resources))  # a first list may be empty

    def serving(self) -> bool:
        """Whether the kubelet is connected to every plugin, and each takes new connections."""
        connected = {name for name, state in self.kubelet.resources.items() if state.connected}
        connected |= {name for name, state in self.kubelet.drivers.items() if state.connected}
        names = (*self.resources, *self.drivers)
        return all(name in connected and listening(self.endpoint(name)) for name in names)

    def endpoint(self, name: str) -> Path:
        """The service socket that a resource or driver named last."""
        if name in self.kubelet.resources and (path := self.kubelet.resources[name].endpoint):
            return path
        return Path(
            self.record.infos[name].response.endpoint or self.record.registration_socket(name)
        )

    def absent(self, mark: int, among: list[str] | None = None) -> list[str]:
        """Resources that have sent no list since `mark`, and drivers that have not registered."""
        latest = {name: self.record.lists.get(name) for name in self.resources}
        latest |= {name: self.record.registrations.get(name) for name in self.drivers}
        absent = [name for name, event in latest.items() if not event or event.number <= mark]
        return [name for name in absent if among is None or name in among]

    def describe_absence(self, mark: int) -> str:
        if not self.program.running:
            return f"the program {self.program.fate}"
        if not (absent := self.absent(mark)):
            return f"the program offered no device in {self.limits.start:g} s"
        refusals = [
            e.error for e in self.record.events("refused", after=mark) if e.plugin in absent
        ]
        reason = f" (the kubelet said: {refusals[-1]})" if refusals else ""
        return f"{some(absent)} did not come back{reason}"

    async def recover(self, mark: int, event: str, among: list[str] | None = None) -> None:
        """Wait for the program to be back after `event`. Exiting to be restarted will just do."""
        for _ in range(_RECOVERY_STEPS):
            step = self.limits.recover / _RECOVERY_STEPS
            if await self.while_running(lambda: not self.absent(mark, among), step):
                return
            # A plugin that registers a socket which is gone deserves its error, and a second try.
            attempts = self.record.events("register", after=mark)[-1:]
            if any(event.endpoint and not listening(event.endpoint) for event in attempts):
                await self.kubelet.advance(DIAL_SECONDS)
        if self.program.running:
            seen = f"{self.limits.recover:g} s after {event}, {self.describe_absence(mark)}"
            if await self.restarted_by_probe(event):
                raise Warn(f"{seen}. It works once its liveness probe has had it restarted")
            raise Fail(seen)
        exited, lifetime = self.program, self.program.age
        await self.relaunch(f"it {exited.fate} after {event}")
        await self._rule_out_crash_loop(lifetime)
        raise Warn(
            f"the program {exited.fate} after {event}. It works once restarted, but the kubelet "
            "delays repeated restarts by up to five minutes"
        )

    async def _rule_out_crash_loop(self, lifetime: float) -> None:
        """An early exit may only have coincided with a disturbance, so outwait it without one."""
        if self._stays_up or lifetime > self.limits.call:
            return
        seconds = lifetime * 1.25 + self.limits.idle - self.program.age
        if await self.until(lambda: not self.program.running, seconds):
            raise Abort(
                f"the program {self.program.fate} by itself, {self.program.age:.1f} s after "
                "it started"
            )
        self._stays_up = True

    async def stop(self, program: Program) -> bool:
        """End an instance as the kubelet would. Says whether SIGTERM was enough."""
        program.signal(signal.SIGTERM)
        gone = await self.until(lambda: program.gone, self.limits.call)
        await program.aclose()
        return gone

    async def relaunch(self, event: str) -> None:
        """Kill what is left of the program and start it again, as its container would be."""
        await self.program.aclose()
        await self._end_daemons()
        await self.until(lambda: not self._connected(), self.limits.idle)
        mark = self.record.mark
        await self.launch()
        if not await self.while_running(lambda: not self.absent(mark), self.limits.start):
            raise Fail(f"started again after {event}, {self.describe_absence(mark)}")

    async def revive(self, event: str) -> None:
        """`relaunch`, and wait until the new instance takes calls."""
        await self.relaunch(event)
        if not await self.while_running(self.serving, self.limits.recover):
            raise Fail(f"started again after {event}, it registered but does not serve")

    def _connected(self) -> bool:
        return any(resource.connected for resource in self.kubelet.resources.values())

    async def call(
        self,
        path: Path,
        authority: str,
        method: Unary[Request, Response],
        request: Request | None,
        seconds: float,
    ) -> Response:
        """Raises Refused if the answer is an error, and Abort if there is none."""
        try:
            async with RpcClient(path, authority=authority) as client:
                return await client.call(method, request, timeout=seconds)
        except RpcError as error:
            if error.code is Code.DEADLINE_EXCEEDED:
                self.hung = True
                raise Abort(f"{method.name} got no answer in {seconds:g} s") from None
            if error.code is Code.UNAVAILABLE and await self._died(path):
                raise Abort(f"the program {self.program.fate} during {method.name}") from None
            raise Refused(method.name, error) from None

    async def _died(self, path: Path) -> bool:
        """A dying program loses its connections first, then its listener, and then exits."""
        await self.until(lambda: not listening(path), self.limits.idle)
        return not listening(path) and await self.until(
            lambda: not self.program.running, self.limits.call
        )
