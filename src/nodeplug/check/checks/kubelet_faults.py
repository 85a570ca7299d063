"""The kubelet goes away, or lets go of the program."""

import asyncio
import contextlib
import signal
import time

from nodeplug.check.bench import Bench, Refused
from nodeplug.check.definition import check, driver_check
from nodeplug.check.plugins import Driver, unknown_claim
from nodeplug.check.verdicts import Broken, Problem, Skip
from nodeplug.host.files import remove
from nodeplug.kubelet import Event
from nodeplug.model.text import count
from nodeplug.wire import methods
from nodeplug.wire.errors import Code
from nodeplug.wire.messages.registration_pb2 import RegistrationStatus

_RESTARTS = 5
_RESTART = "kubelet.restart"
_NO_HANDLER = "no handler registered for plugin type: DRAPlugin"


async def _restart(bench: Bench) -> int:
    """Returns the mark after which registrations are the new kubelet's."""
    await bench.kubelet.stop()
    mark = bench.record.mark
    await bench.kubelet.start()
    return mark


@check(
    _RESTART,
    "The program comes back after kubelet restarts",
    severity="fail",
    expected="It is registered again within the timeout, up to five times in a row.",
    why="A new kubelet deletes the device plugins' sockets and waits to be called, and it asks DRA "
    "drivers for GetInfo again. Otherwise the devices are gone until the plugin's pod is deleted.",
    fix="Device plugins: when the socket vanishes or kubelet.sock is new, listen and register "
    "again. DRA drivers: keep serving the registration socket.",
)
async def restart(bench: Bench) -> str:
    await bench.ready()
    began = time.monotonic()
    done = 0
    while done < _RESTARTS and (not done or time.monotonic() - began < bench.limits.recover / 4):
        done += 1
        await bench.recover(await _restart(bench), f"kubelet restart {done}")
    return f"back after {count(done, 'restart')}, in {(time.monotonic() - began) / done:.2f} s each"


@check(
    "kubelet.dropped-connection",
    "The program survives a dropped connection",
    severity="fail",
    expected="A device plugin registers again. A DRA driver takes a new connection and answers.",
    why="The kubelet never reopens ListAndWatch, so the plugin's pod is Running while the node has "
    "no devices. It closes idle DRA connections after 30 minutes.",
    fix="Treat the end of the stream as the end of the registration, even if no file has changed.",
)
async def dropped_connection(bench: Bench) -> str:
    await bench.ready()
    mark = bench.record.mark
    await bench.kubelet.drop_connections()
    await bench.recover(mark, "the connection was dropped", bench.resources)
    for name in bench.drivers:
        if not await bench.while_running(bench.serving, bench.limits.recover):
            raise Problem(f"the kubelet could not connect to {name} again")
        try:
            await Driver(bench, name).try_unprepare(unknown_claim())
        except Refused as error:
            if error.code is Code.UNAVAILABLE:
                raise
    return "it registered again" if bench.resources else "it answered on a new connection"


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
async def outage(bench: Bench) -> str:
    await bench.ready()
    await bench.kubelet.stop()
    for path in bench.site.sockets():
        if path.parent == bench.site.plugin_directory:
            remove(path)  # as a kubelet does that starts and then crashes
    await asyncio.sleep(bench.limits.outage)
    mark = bench.record.mark
    await bench.kubelet.start()
    await bench.recover(mark, f"an outage of {bench.limits.outage:g} s")
    return f"back after an outage of {bench.limits.outage:g} s"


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
async def restart_while_registering(bench: Bench) -> str:
    await bench.ready()
    if not bench.record.attempts:
        raise Skip("it registers through plugins_registry, without a Register call")
    frozen = asyncio.Event()

    def freeze(event: Event) -> None:
        if event.kind == "register":  # a stopped program cannot complete the registration
            bench.program.signal(signal.SIGSTOP)
            frozen.set()

    unsubscribe = bench.kubelet.subscribe(freeze)
    try:
        await _restart(bench)
        if not await bench.while_running(frozen.is_set, bench.limits.recover):
            bench.spoiled = True
            raise Skip("the running program does not register a second time")
        await bench.kubelet.stop()
    finally:
        unsubscribe()
    mark = bench.record.mark
    await bench.kubelet.start()
    bench.program.signal(signal.SIGCONT)
    await bench.recover(mark, "its Register call was cut off")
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
async def refusal(driver: Driver) -> str:
    bench = driver.bench
    bench.spoiled = True
    path = bench.record.registration_socket(driver.name)
    status = RegistrationStatus(error=f"RegisterPlugin error -- {_NO_HANDLER} at socket {path}")
    authority = bench.kubelet.version.registration_authority(path)
    with contextlib.suppress(Refused, Broken):  # an error is a fair answer, and so is exiting
        await bench.call(
            path, authority, methods.NOTIFY_REGISTRATION_STATUS, status, bench.limits.call
        )
    if await bench.while_running(lambda: _NO_HANDLER in bench.program.output, bench.limits.call):
        return "it logged the kubelet's reason"
    if bench.program.running:
        raise Problem(f"its output does not have {_NO_HANDLER!r}")
    return f"it {bench.program.fate}"
