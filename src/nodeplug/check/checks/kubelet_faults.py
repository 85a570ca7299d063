"""The kubelet goes away, or lets go of the program."""

import asyncio
import contextlib
import signal
import time

from nodeplug._lib.host import layout
from nodeplug._lib.host.files import remove
from nodeplug._lib.wire import methods, sockets
from nodeplug._lib.wire.errors import Code
from nodeplug._lib.wire.messages.registration_pb2 import RegistrationStatus
from nodeplug._text import count
from nodeplug.check.context import CheckContext, Refused
from nodeplug.check.definition import check, driver_check
from nodeplug.check.errors import Abort, Fail, Skip
from nodeplug.check.plugins import CheckedDriver, unknown_claim
from nodeplug.kubelet import Event

_RESTARTS = 3
_RESTART = "kubelet.restart"
_NO_HANDLER = "no handler registered for plugin type: DRAPlugin"


@check(
    _RESTART,
    "The program comes back after kubelet restarts",
    severity="fail",
    expected="It is registered again within the timeout, three times in a row.",
    why="A new kubelet deletes the device plugins' sockets and waits to be called, and it asks DRA "
    "drivers for GetInfo again. Otherwise the devices are gone until the plugin's pod is deleted.",
    fix="Device plugins: when the socket vanishes or kubelet.sock is new, listen and register "
    "again. DRA drivers: keep serving the registration socket.",
    sources=("kubevirt/kubevirt#17122",),
)
async def restart(context: CheckContext) -> str:
    slowest = 0.0
    for number in range(1, _RESTARTS + 1):
        await context.at_rest()
        began = time.monotonic()
        await context.recover(await context.restart_kubelet(), f"kubelet restart {number}")
        slowest = max(slowest, time.monotonic() - began)
    return f"back after {count(_RESTARTS, 'restart')}, in at most {slowest:.2f} s"


@check(
    "kubelet.dropped-connection",
    "The program survives a dropped connection",
    severity="fail",
    expected="A device plugin registers again. A DRA driver takes a new connection and answers.",
    why="The kubelet never reopens ListAndWatch, so the plugin's pod is Running while the node has "
    "no devices. It closes idle DRA connections after 30 minutes.",
    fix="Treat the end of the stream as the end of the registration, even if no file has changed.",
)
async def dropped_connection(context: CheckContext) -> str:
    await context.at_rest()
    mark = context.record.mark
    await context.kubelet.drop_connections()
    await context.recover(mark, "the connection was dropped", context.resources)
    for name in context.drivers:
        if not await context.while_running(context.serving, context.limits.recover):
            raise Fail(f"the kubelet could not connect to {name} again")
        try:
            await CheckedDriver(context, name).try_unprepare(unknown_claim())
        except Refused as error:
            if error.code is Code.UNAVAILABLE:
                raise
    return "it registered again" if context.resources else "it answered on a new connection"


@check(
    "kubelet.outage",
    "The program outlasts a kubelet that stays away",
    severity="fail",
    expected="It is registered again after an outage of three eighths of the timeout, during "
    "which device plugin sockets are deleted.",
    why="A kubelet that is being upgraded, or that keeps crashing, is away for a long time. A "
    "plugin that gives up leaves the node without its devices.",
    fix="Retry without a limit, and try at once when kubelet.sock appears.",
    needs=(_RESTART,),
)
async def outage(context: CheckContext) -> str:
    await context.at_rest()
    await context.kubelet.stop()
    for path in context.files.sockets():
        if path.parent == context.files.plugin_directory:
            remove(path)  # as a kubelet does that starts and then crashes
    await asyncio.sleep(context.limits.outage)
    mark = context.record.mark
    await context.kubelet.start()
    await context.recover(mark, f"an outage of {context.limits.outage:g} s")
    return f"back after an outage of {context.limits.outage:g} s"


@check(
    "kubelet.starts-late",
    "The program may start before the kubelet",
    severity="fail",
    expected="Started while the kubelet is not listening, it registers once that is up.",
    why="When a node boots, or both are updated, the kubelet's socket comes last. A plugin that "
    "tried once leaves the node without its devices.",
    fix="Retry the first registration like any other.",
    needs=(_RESTART,),
    sources=("bottlerocket-os/bottlerocket#4250", "kubernetes/kubernetes#138074"),
)
async def starts_late(context: CheckContext) -> str:
    await context.ready()
    await context.stop(context.program)
    await context.kubelet.stop()
    remove(context.files.plugin_directory / layout.KUBELET_SOCKET)
    before = {path: sockets.identity(path) for path in context.files.sockets()}
    await context.launch()

    def listens() -> bool:
        return any(sockets.identity(path) != before.get(path) for path in context.files.sockets())

    await context.while_running(listens, context.start_seconds * 2 + context.limits.outage)
    await asyncio.sleep(context.limits.idle * 2)  # for its first attempt
    mark = context.record.mark
    await context.kubelet.start()
    await context.recover(mark, "a start without a kubelet")
    return "it registered when the kubelet came"


@check(
    "kubelet.restart-while-registering",
    "The plugin survives a restart in the middle of Register",
    "device-plugin",
    severity="fail",
    expected="It registers with the next kubelet when its Register call is cut off.",
    why="Kubelets often restart twice in a row, and the second start deletes the socket that the "
    "plugin has just made.",
    fix="After any failed Register, check that the socket still exists, and try again.",
    needs=(_RESTART,),
)
async def restart_while_registering(context: CheckContext) -> str:
    await context.at_rest()
    if not context.record.attempts:
        raise Skip("it registers through plugins_registry, without a Register call")
    frozen = asyncio.Event()

    def freeze(event: Event) -> None:
        if event.kind == "register":  # a stopped program cannot complete the registration
            context.program.signal(signal.SIGSTOP)
            frozen.set()

    unsubscribe = context.kubelet.subscribe(freeze)
    try:
        await context.restart_kubelet()
        if not await context.while_running(frozen.is_set, context.limits.recover):
            context.spoiled = True
            raise Skip("the running program does not register a second time")
        await context.kubelet.stop()
    finally:
        unsubscribe()
    mark = context.record.mark
    await context.kubelet.start()
    context.program.signal(signal.SIGCONT)
    await context.recover(mark, "its Register call was cut off")
    return "it registered with the next kubelet"


@driver_check(
    "dra.refusal",
    "A refused registration is reported",
    severity="warn",
    expected="When the kubelet refuses the driver, its reason appears in the program's output, or "
    "the program exits.",
    why="The reason, such as a feature gate that is off, is otherwise only in the kubelet's log, "
    "while the driver looks fine.",
    fix="Log the error of NotifyRegistrationStatus, and fail the readiness probe.",
)
async def refusal(driver: CheckedDriver) -> str:
    context = driver.context
    context.spoiled = True
    path = context.record.registration_socket(driver.name)
    status = RegistrationStatus(error=f"RegisterPlugin error -- {_NO_HANDLER} at socket {path}")
    authority = context.kubelet.version.registration_authority(path)
    with contextlib.suppress(Refused, Abort):  # an error is a fair answer, and so is exiting
        await context.call(
            path, authority, methods.NOTIFY_REGISTRATION_STATUS, status, context.limits.call
        )
    if await context.while_running(
        lambda: _NO_HANDLER in context.program.output, context.limits.call
    ):
        return "it logged the kubelet's reason"
    if context.program.running:
        raise Fail(f"its output does not have {_NO_HANDLER!r}")
    return f"it {context.program.fate}"
