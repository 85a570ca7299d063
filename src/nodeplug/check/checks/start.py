"""The first start: the program registers properly, offers a device, and stays up.

These checks only read what the kubelet saw, so they can also explain a start that failed. What has
registered by their end is what the others examine, and `run.complete` tells if more came later.
"""

import time
from pathlib import Path

from nodeplug._lib.kube import releases
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.errors import Code
from nodeplug._names import is_dns_subdomain, resource_name_problem
from nodeplug._text import count
from nodeplug.check.context import CheckContext
from nodeplug.check.definition import check
from nodeplug.check.errors import Fail, Skip, Warn, some
from nodeplug.check.observations import Attempt, listening
from nodeplug.check.plugins import callable_services
from nodeplug.doctor.messages import explain

_UNANSWERED = (Code.CANCELLED, Code.DEADLINE_EXCEEDED)


@check(
    "start.registers",
    "The program registers with the kubelet in time",
    severity="fail",
    expected="A Register call on kubelet.sock, or a socket in plugins_registry, that the kubelet "
    "accepts within twice the timeout.",
    why="Until it registers, the node has none of its devices and pods that want one stay Pending.",
    fix="Read the program's output. Give it the flags, environment and privileges that it has in "
    "its pod, and raise --timeout if it is only slow.",
    at_start=True,
)
async def registers(context: CheckContext) -> str:
    began = time.monotonic()
    await context.while_running(lambda: context.record.registrations, context.limits.start * 2)
    if not context.record.registrations:
        raise Fail(_why_unregistered(context))
    context.start_seconds = time.monotonic() - began
    context.limits = context.limits.allowing_for(context.start_seconds)
    return f"{some(context.record.registrations)} registered after {context.start_seconds:.1f} s"


def _why_unregistered(context: CheckContext) -> str:
    record, program = context.record, context.program
    if program.running:
        seen = f"nothing registered in {context.limits.start:g} s, nor in as long again"
    else:
        seen = f"the program {program.fate} before it registered"
    if errors := [e.error for e in record.events("refused") or record.events("reply") if e.error]:
        known = explain(errors[-1])
        return f"{seen}. The kubelet said: {errors[-1]}" + (f". {known.cause}" if known else "")
    if record.attempts:
        return f"{seen}. The kubelet got its Register call, and could not call it back"
    if sockets := context.files.sockets():
        return f"{seen}. Its sockets: {some(sockets)}"
    return f"{seen}. It made no socket under {context.files.root}" if program.running else seen


@check(
    "start.lists-devices",
    "The program offers a usable device",
    severity="fail",
    expected="A ListAndWatch message with a healthy device, or a ResourceSlice with a device "
    "under the driver's registered name. Each name given to --expect is there.",
    why="No pod can use a plugin without devices, and no other check can either.",
    fix="Send the list as soon as the stream opens, or publish the slices at start. Run the check "
    "on a machine that has the hardware, or in the program's simulation mode.",
    at_start=True,
)
async def lists_devices(context: CheckContext) -> str:
    record, kubelet = context.record, context.kubelet

    def offered() -> dict[str, int]:
        counts = {name: len(record.healthy(name)) for name in record.lists}
        return counts | {name: len(record.published(name)) for name in kubelet.drivers}

    def silent() -> list[str]:
        unlisted = [name for name in kubelet.resources if name not in record.lists]
        return unlisted + [name for name in kubelet.drivers if not record.published(name)]

    def awaited() -> list[str]:
        return [name for name in context.options.expect if name not in record.offering()]

    def complete() -> bool:
        return any(offered().values()) and not silent() and not awaited()

    # A program with several resources registers them one by one.
    deadline = time.monotonic() + context.limits.start
    while await context.while_running(complete, deadline - time.monotonic()):
        known = len(record.registrations)
        quiet = context.limits.idle / 2 if context.options.expect else context.limits.settle
        await context.until(lambda: not context.program.running, quiet)
        if known == len(record.registrations) or time.monotonic() > deadline:
            break
    if not context.program.running:
        raise Fail(f"the program {context.program.fate} soon after it registered")
    if not any(offered().values()):
        raise Fail(_why_no_device(context))
    if awaited():
        raise Fail(f"{some(awaited())} offered nothing; there is only {some(offered())}")
    usable = [device for name in offered() for device in record.usable(name)]
    if context.options.devices and not any(map(context.is_chosen, usable)):
        raise Fail(f"--device matches no usable device: it offers {some(usable) or 'none'}")
    context.resources = sorted(record.lists)
    context.drivers = sorted(name for name in kubelet.drivers if record.published(name))
    if silent():
        raise Warn(f"{some(silent())} registered too, but offered nothing")
    return some(f"{name} has {count(number, 'device')}" for name, number in offered().items())


def _why_no_device(context: CheckContext) -> str:
    record = context.record
    if listed := sum(len(record.listed(name)) for name in record.lists):
        return f"it listed {count(listed, 'device')}, none of them healthy"
    if record.lists:
        return "its device list is empty"
    if not context.kubelet.drivers:
        seen = f"no device list came in {context.limits.start:g} s"
        ends = record.events("disconnected")
        return f"{seen}: {ends[-1].error}" if ends else seen
    seen = f"{some(context.kubelet.drivers)} published no device in {context.limits.start:g} s"
    if others := {item["spec"]["driver"] for item in record.slices()} - set(
        context.kubelet.drivers
    ):
        return f"{seen}. There are slices for {some(others)}"
    if failed := [request for request in record.api.requests if request.code >= 400]:
        last = failed[-1]
        remedy = ": create what it needs with --objects" if last.code in (403, 404) else ""
        return f"{seen}. {last.method} {last.path} gave {last.code}{remedy}"
    return seen


def _attempts(context: CheckContext) -> dict[str, Attempt]:
    if not context.record.attempts:
        raise Skip("it registers through plugins_registry, without a Register call")
    return context.record.attempts


def _request_problem(attempt: Attempt) -> str | None:
    request = attempt.request
    if request.version != methods.DEVICE_PLUGIN_VERSION:
        return f"the version is {request.version!r}"
    if not request.endpoint or request.endpoint.startswith(("/", "unix:")):
        return f"the endpoint is {request.endpoint!r}"
    return None


@check(
    "device-plugin.resource-name",
    "Resource names are valid",
    severity="fail",
    expected="Names such as example.com/foo, outside kubernetes.io.",
    why="The kubelet refuses any other name, so the resource never appears on the node.",
    fix="Use a lower-case domain that you own, a slash, and at most 63 letters, digits, '-', '_' "
    "or '.'.",
    at_start=True,
)
async def resource_name(context: CheckContext) -> str:
    watched = [n for n, e in context.record.infos.items() if e.response.type == "DevicePlugin"]
    for name in (names := [*context.record.attempts, *watched]):
        if problem := resource_name_problem(name):
            raise Fail(f"{name!r} is invalid: {problem}")
    return some(names)


@check(
    "device-plugin.register-request",
    "Register names the API version and a socket file",
    severity="fail",
    expected="The version v1beta1, and an endpoint that is a file name.",
    why="The kubelet refuses other versions. It joins the endpoint to its own directory, so an "
    "absolute path leads nowhere.",
    fix="Send version 'v1beta1' and the base name of the socket, such as 'foo.sock'.",
    at_start=True,
)
async def register_request(context: CheckContext) -> str:
    for name, attempt in _attempts(context).items():
        if problem := _request_problem(attempt):
            raise Fail(f"for {name} {problem}")
    return some(attempt.request.endpoint for attempt in _attempts(context).values())


@check(
    "device-plugin.serves-first",
    "The plugin serves before it registers",
    severity="fail",
    expected="The plugin's socket answers while its Register call is in flight.",
    why="From Kubernetes 1.25 the kubelet calls the plugin before it answers Register. A plugin "
    "that waits for the answer first gets 'failed to dial device plugin' after 10 s. Older "
    "kubelets hide the fault.",
    fix="Start the gRPC server, then register, and never on the thread or event loop that serves.",
    at_start=True,
)
async def serves_first(context: CheckContext) -> str:
    record = context.record
    for name, attempt in _attempts(context).items():
        if _request_problem(attempt) or resource_name_problem(name):
            continue
        accepted = name in record.registrations
        if not attempt.listening:
            seen = f"nothing listened at {attempt.request.endpoint} when Register arrived"
            if accepted and context.kubelet.version.has(releases.DIALS_BACK_BEFORE_ANSWERING):
                raise Warn(f"{seen}. It was in time only because the kubelet dials again")
            raise Fail(seen)
        replies = record.events("reply", name, call=methods.GET_OPTIONS.name)
        if not accepted and all(reply.code in _UNANSWERED for reply in replies):
            raise Fail(f"{attempt.request.endpoint} did not answer while Register was in flight")
    return "its socket listened when Register arrived"


@check(
    "device-plugin.options",
    "GetDevicePluginOptions answers, and agrees with Register",
    severity="fail",
    expected="GetDevicePluginOptions succeeds, with the options that Register carried.",
    why="From Kubernetes 1.25 registration fails without it. Older kubelets read only the options "
    "in Register, so two different sets make the plugin behave differently after an upgrade.",
    fix="Implement GetDevicePluginOptions, and send the same value in RegisterRequest.options.",
    at_start=True,
)
async def options(context: CheckContext) -> str:
    replies = {e.plugin: e for e in context.record.events("reply", call=methods.GET_OPTIONS.name)}
    if not (answered := {name: e for name, e in replies.items() if e.code not in _UNANSWERED}):
        raise Skip(f"Kubernetes {context.options.kubernetes} does not call it")
    for name, reply in answered.items():
        if reply.error:
            raise Fail(f"for {name} it failed: {reply.error}")
        attempt = context.record.attempts.get(name)
        if attempt and attempt.request.options != reply.response:
            carried = "" if attempt.request.HasField("options") else ", which carried none"
            raise Warn(f"for {name} it returns other options than Register{carried}")
    return "it answers, and Register carried no other options"


@check(
    "dra.plugin-info",
    "GetInfo describes a DRA driver that the kubelet can use",
    severity="fail",
    expected="The type DRAPlugin, a DNS name of at most 63 characters, and a service that this "
    "Kubernetes version calls.",
    why="The kubelet refuses other types and services, and the API server refuses slices and "
    "claims for other names.",
    fix="Advertise ['v1.DRAPlugin', 'v1beta1.DRAPlugin'] and serve both, which covers Kubernetes "
    "1.32 and newer.",
    at_start=True,
)
async def plugin_info(context: CheckContext) -> str:
    usable = set(callable_services(context))
    infos = [e.response for e in context.record.infos.values() if e.response.type != "DevicePlugin"]
    for info in infos:
        if info.type != "DRAPlugin":
            raise Fail(f"the type is {info.type!r}")
        if len(info.name) > 63 or not is_dns_subdomain(info.name.lower()):
            raise Fail(f"the name is {info.name!r}")
        if not usable & set(info.supported_versions):
            raise Fail(
                f"it advertises {list(info.supported_versions)}, and Kubernetes "
                f"{context.options.kubernetes} needs {' or '.join(sorted(usable))}"
            )
    return some(service for info in infos for service in info.supported_versions)


@check(
    "dra.endpoint",
    "The endpoint is a socket that the kubelet can reach",
    severity="fail",
    expected="GetInfo names the plain path of a listening socket under the kubelet's root, or "
    "nothing if the registration socket serves DRA too.",
    why="The kubelet accepts any endpoint. If the path exists only inside the driver's container, "
    "registration succeeds and every pod then fails to prepare.",
    fix="Listen in <kubelet root>/plugins/<driver>/, and advertise that path as the host sees it.",
    at_start=True,
)
async def endpoint(context: CheckContext) -> str:
    names = [name for name, e in context.record.infos.items() if e.response.type == "DRAPlugin"]
    for name in names:
        named = context.record.infos[name].response.endpoint
        if not named or not context.program.running:
            continue
        if not named.startswith("/") or not listening(Path(named)):
            raise Fail(f"nothing listens at {named!r}")
        if not Path(named).resolve().is_relative_to(context.files.root.resolve()):
            raise Warn(
                f"{named} is outside {context.files.root}, so a pod may not share it with the host"
            )
    return some(context.endpoint(name) for name in names)


@check(
    "run.complete",
    "Every resource and driver was examined",
    severity="fail",
    expected="No resource or driver first appears after the checks have begun.",
    why="The other results say nothing about it.",
    fix="Name each resource and driver with --expect, and raise --timeout if one takes longer.",
)
async def complete(context: CheckContext) -> str:
    examined = {*context.resources, *context.drivers}
    if late := context.offering() - examined:
        raise Fail(f"{some(late)} came too late to be examined")
    return f"there is only {some(examined)}"
