"""Each check, the fault that it is there to find, and a way to run the two quickly."""

import dataclasses
from dataclasses import dataclass

from nodeplug.check import Hardware
from nodeplug.check.filesystem import NodeFilesystem, remove_tree
from nodeplug.check.options import CheckOptions, Limits
from nodeplug.check.runner import run_checks
from tests.check import broken
from tests.kubelet.scheduler.manifests import thing

ANY_DEVICE = thing("DeviceClass", "any", {})
DEVICE, DRA = "device_plugin", "dra_driver"
# Waits that a correct plugin ends early are generous; those that always run out are short.
PATIENT = Limits(
    start=30,
    recover=30,
    call=30,
    prepare=30,
    slices=30,
    outage=0.2,
    idle=0.05,
    settle=0.03,
    change=30,
    poll=0.1,
)


@dataclass(frozen=True)
class Case:
    check: str
    plugin: str
    fault: str
    status: str
    seen: str
    waits: str = ""  # the limits that must run out, or suffice, for the fault to show
    kubernetes: str = "1.34"
    after: str = ""  # a check that must run first
    claim: dict | None = None
    manifest: tuple = ()

    def __str__(self):
        return f"{self.check}-{self.fault}-{self.plugin}"


ONE_RESPONSE = "device-plugin.one-response-per-container"
SEVERAL = "device-plugin.several-devices"
CASES = [
    Case("start.registers", DEVICE, "exits", "fail", "exited with status 1 before"),
    Case("start.registers", DEVICE, "never-registers", "fail", "made no socket", "start"),
    Case("start.lists-devices", DEVICE, "no-devices", "fail", "list is empty", "start"),
    Case("start.lists-devices", DRA, "no-devices", "fail", "published no device", "start"),
    Case("device-plugin.resource-name", DEVICE, "no-domain", "fail", "has no domain", "start"),
    Case("device-plugin.register-request", DEVICE, "absolute-endpoint", "fail", "'/", "start"),
    Case(
        "device-plugin.serves-first", DEVICE, "registers-first", "fail", "nothing listened", "start"
    ),
    Case("device-plugin.serves-first", DEVICE, "registers-first", "fail", "nothing", "", "1.24"),
    Case("device-plugin.options", DEVICE, "no-options", "fail", "Unimplemented", "start"),
    Case("device-plugin.options", DEVICE, "other-options", "warn", "other options"),
    Case("device-plugin.message-size", DEVICE, "huge-list", "fail", "larger than max", "start"),
    Case("device-plugin.health-strings", DEVICE, "lower-case-health", "fail", "'healthy'", "start"),
    Case("device-plugin.unique-ids", DEVICE, "duplicate-ids", "fail", "'foo-1' more than once"),
    Case("device-plugin.id-length", DEVICE, "long-ids", "warn", "xxx"),
    Case("device-plugin.numa-nodes", DEVICE, "numa-minus-one", "warn", "negative"),
    Case("device-plugin.stream-stays-open", DEVICE, "ends-stream", "fail", "ended: EOF", "idle"),
    Case("device-plugin.quiet-list", DEVICE, "repeats-list", "warn", "the same list", "idle"),
    Case(
        "device-plugin.answers-while-listing",
        DEVICE,
        "blocks-while-listing",
        "fail",
        "no answer",
        "call",
    ),
    Case("device-plugin.allocate", DEVICE, "refuses-allocate", "fail", "no device foo-0"),
    Case(ONE_RESPONSE, DEVICE, "answers-per-device", "fail", "2 responses"),
    Case("device-plugin.repeated-allocate", DEVICE, "tracks-use", "fail", "in use"),
    Case("device-plugin.unknown-id", DEVICE, "accepts-any-id", "warn", "succeeded"),
    Case("device-plugin.unknown-id", DEVICE, "crashes-on-unknown-id", "fail", "status 2", "idle"),
    Case("device-plugin.host-paths", DEVICE, "missing-host-path", "fail", "not a device node"),
    Case("device-plugin.permissions", DEVICE, "no-permissions", "fail", "''"),
    Case("device-plugin.cdi-names", DEVICE, "no-cdi-spec", "fail", "unresolvable"),
    Case("device-plugin.preference", DEVICE, "preference-fails", "fail", "no topology"),
    Case("device-plugin.preference", DEVICE, "prefers-the-first", "warn", "chose foo-0, foo-1"),
    Case("device-plugin.pre-start", DEVICE, "pre-starts-once", "fail", "already set up"),
    Case("grpc.authority", DEVICE, "strict-authority", "fail", "1.25 and older"),
    Case("grpc.authority", DRA, "strict-authority", "fail", "an encoded path", "start"),
    Case("grpc.ping", DEVICE, "hates-pings", "warn", "hung up"),
    Case("grpc.advertised", DEVICE, "no-pre-start", "fail", "PreStartContainer"),
    Case("grpc.advertised", DRA, "serves-only-beta", "fail", "advertises v1.DRAPlugin"),
    Case("grpc.advertised", DRA, "no-health", "warn", "DRAResourceHealth", "idle"),
    Case("kubelet.restart", DEVICE, "registers-once", "fail", "did not come back", "recover"),
    Case("kubelet.restart", DEVICE, "exits-with-kubelet", "warn", "works once restarted"),
    Case(
        "kubelet.dropped-connection",
        DEVICE,
        "watches-only-files",
        "fail",
        "not come back",
        "recover",
    ),
    Case("kubelet.outage", DEVICE, "gives-up", "fail", "did not come back", "recover outage"),
    Case(
        "kubelet.restart-while-registering",
        DEVICE,
        "gives-up-if-cut",
        "fail",
        "not come back",
        "recover",
    ),
    Case("restart.after-crash", DEVICE, "trips-over-stale-socket", "fail", "exited with status 1"),
    Case("restart.stable-ids", DEVICE, "random-ids", "fail", "gone: broken", kubernetes="1.21"),
    Case("restart.stable-ids", DRA, "random-ids", "fail", "gone: node-1/"),
    Case("restart.removes-own-sockets", DEVICE, "hoards-sockets", "warn", "left broken-"),
    Case("restart.spares-other-sockets", DEVICE, "sweeps-every-socket", "fail", "other-vendor"),
    Case("restart.overlap", DRA, "fixed-socket-name", "warn", "does not serve", "recover idle"),
    Case("stop.sigterm", DEVICE, "ignores-sigterm", "warn", "still running", "call"),
    Case("stop.removes-sockets", DEVICE, "leaves-sockets", "warn", "left broken-"),
    Case("socket.lost", DEVICE, "watches-only-stream", "warn", "cannot be reached", "recover"),
    Case("dra.plugin-info", DRA, "alpha-version", "fail", "['1.0.0']", "start"),
    Case("dra.endpoint", DRA, "container-endpoint", "fail", "'/plugin/dra.sock'"),
    Case("dra.slices-valid", DRA, "invalid-device-name", "fail", "Foo_0", "start"),
    Case(
        "dra.pools-complete", DRA, "miscounts-slices", "fail", "2 slices, and they say 3", "recover"
    ),
    Case("dra.unique-devices", DRA, "repeats-device", "fail", "foo-1 more than once", "idle"),
    Case("dra.slices-owned", DRA, "no-owner", "warn", "not owned"),
    Case("dra.prepare", DRA, "refuses-prepare", "fail", "resource busy"),
    Case("dra.prepare", DRA, "needs-configuration", "fail", "no FooConfig"),
    Case(
        "dra.manifest", DRA, "needs-configuration", "fail", "no FooConfig", manifest=(ANY_DEVICE,)
    ),
    Case("dra.cdi-names", DRA, "no-cdi-spec", "fail", "unresolvable"),
    Case("dra.cdi-names", DRA, "one-letter-kind", "fail", "one letter"),
    Case("device-plugin.cdi-names", DEVICE, "one-letter-kind", "fail", "one letter"),
    Case("dra.unprepare", DRA, "refuses-unprepare", "fail", "resource busy"),
    Case("dra.answers-every-claim", DRA, "answers-first-claim", "fail", "1 of 2"),
    Case("dra.prepare-idempotent", DRA, "refuses-repeat", "fail", "already prepared"),
    Case("dra.unprepare-idempotent", DRA, "unprepares-once", "fail", "the second unprepare"),
    Case("dra.unprepare-unknown", DRA, "knows-every-claim", "fail", "unknown claim"),
    Case("dra.unprepare-deleted", DRA, "fetches-to-unprepare", "fail", "not found"),
    Case("dra.unknown-claim", DRA, "guesses-device", "warn", "does not exist"),
    Case("dra.replaced-claim", DRA, "ignores-uid", "warn", "another UID"),
    Case("dra.bad-configuration", DRA, "crashes-on-configuration", "fail", "status 2", "idle"),
    Case("dra.concurrent", DRA, "refuses-when-busy", "fail", "resource busy"),
    Case("dra.host-paths", DRA, "symlink-in-spec", "fail", "not a device node"),
    Case("dra.cdi-version", DRA, "newest-cdi-version", "warn", "0.5.0 would do"),
    Case("dra.request-names", DRA, "wrong-request-name", "fail", "allocated for 'first'"),
    Case("dra.allocated-devices", DRA, "wrong-pool", "warn", "returned broken.example.com/"),
    Case("dra.other-drivers", DRA, "takes-all-results", "fail", "unknown device"),
    Case("dra.nothing-left", DRA, "leaves-spec", "warn", "unprepare left"),
    Case("dra.health", DRA, "health-of-wrong-pool", "warn", "which no slice has"),
    Case("dra.idle-writes", DRA, "rewrites-slices", "warn", "unprompted update", "outage"),
    Case("dra.dropped-fields", DRA, "insists-on-fields", "warn", "unprompted update", "outage"),
    Case("dra.slices-restored", DRA, "publishes-once", "fail", "not back", "slices"),
    Case("dra.watch-recovers", DRA, "never-relists", "fail", "not back", "slices idle"),
    Case("dra.foreign-slices", DRA, "owns-every-node", "fail", "deleted the slice of another node"),
    Case("dra.refusal", DRA, "hides-refusal", "warn", "does not have", "call"),
    Case("dra.slices-kept", DRA, "deletes-slices-on-exit", "warn", "deleted its slices"),
    Case("dra.after-crash", DRA, "forgets-claims", "fail", "unresolvable"),
    Case("dra.after-reboot", DRA, "answers-from-checkpoint", "fail", "unresolvable"),
    Case("dra.damaged-state", DRA, "trusts-its-state", "warn", "cut in half"),
    Case("device-plugin.options", DEVICE, "registers-no-options", "warn", "carried none"),
    Case("device-plugin.quiet-list", DEVICE, "repeats-list-slowly", "warn", "3 times", "outage"),
    Case(ONE_RESPONSE, DEVICE, "repeats-its-answer", "warn", "the first will do"),
    Case(
        "device-plugin.repeated-allocate", DEVICE, "accumulates-across-calls", "fail", "also gets"
    ),
    Case("device-plugin.cdi-names", DEVICE, "no-spec-for-annotation", "fail", "foo=gone"),
    Case("device-plugin.cdi-names", DEVICE, "one-spec-file", "fail", "foo=foo-0"),
    Case("device-plugin.odd-requests", DEVICE, "crashes-on-no-id", "fail", "status 2", "idle"),
    Case("device-plugin.concurrent", DEVICE, "refuses-when-busy", "warn", "resource busy"),
    Case("device-plugin.own-device", DEVICE, "gives-the-same", "fail", "which names foo-0"),
    Case(SEVERAL, DEVICE, "gives-first-only", "fail", "/dev/random"),
    Case(SEVERAL, DEVICE, "one-container-path", "fail", "lacks the host's /dev/random"),
    Case(SEVERAL, DEVICE, "overwrites-variable", "warn", "lacks FOO=foo-0"),
    Case("dra.own-device", DRA, "gives-the-same", "fail", "which names foo-0"),
    Case("dra.several-devices", DRA, "gives-first-only", "fail", "/dev/zero"),
    Case(
        "device-plugin.two-containers", DEVICE, "accumulates-in-a-call", "warn", "FOO=foo-0,foo-3"
    ),
    Case("dra.two-containers", DRA, "gives-whole-claim", "warn", "as if it had foo-1"),
    Case(
        "kubelet.starts-late", DEVICE, "needs-the-kubelet-at-start", "fail", "not come", "recover"
    ),
    Case("restart.same-devices", DEVICE, "shuffles-at-start", "fail", "by the host's /dev/zero"),
    Case("restart.spares-other-specs", DEVICE, "sweeps-every-spec", "fail", "other.example.com"),
    Case("stop.sigterm", DEVICE, "no-signal-handler", "warn", "as PID 1"),
    Case("idle.cpu", DEVICE, "spins", "warn", "with nothing to do", "call"),
    Case("idle.cpu", DEVICE, "spins-after-restart", "warn", "after a kubelet restart", "call"),
    Case("idle.pod-resources", DEVICE, "polls-pods", "fail", "called List again", "poll"),
    Case("idle.pod-resources", DEVICE, "polls-pods-while-held", "fail", "foo held", "poll"),
    Case("idle.pod-resources", DRA, "polls-pods-while-held", "fail", "example.com held", "poll"),
    Case("hardware.unplug", DEVICE, "ignores-hardware", "fail", "every device", "change"),
    Case("hardware.replug", DEVICE, "never-replugs", "fail", "foo-0 is not back", "change"),
    Case("hardware.break", DEVICE, "ignores-hardware", "fail", "every device", "change"),
    Case("hardware.heal", DEVICE, "never-heals", "warn", "foo-0 is not back", "change"),
    Case("hardware.plug-after-restart", DEVICE, "keeps-old-handler", "fail", "status 2", "change"),
    Case(
        "hardware.health-after-restart",
        DEVICE,
        "health-ends-with-first-stream",
        "fail",
        "no device instead of foo-0",
        "change",
    ),
    Case("hardware.other-devices", DEVICE, "numbers-by-position", "fail", "for 0, --unplug"),
    Case(
        "hardware.late-device", DEVICE, "knows-devices-from-start", "warn", "foo-0 later", "change"
    ),
    Case(
        "hardware.unprepare-unplugged", DRA, "needs-device-to-unprepare", "fail", "no such device"
    ),
    Case(
        "run.complete",
        DEVICE,
        "registers-more-later",
        "fail",
        "foo-late",
        after="device-plugin.allocate",
    ),
    Case("dra.prepare-idempotent", DRA, "changes-core", "fail", "CORE=0 by CORE=1"),
    Case("dra.spares-other-claims", DRA, "one-spec-file", "fail", "another claim's prepare"),
    Case("dra.failed-prepare", DRA, "records-first", "fail", "unresolvable"),
    Case("dra.odd-names", DRA, "files-by-name", "fail", "name too long"),
    Case("dra.odd-names", DRA, "files-by-short-name", "fail", "after a namesake"),
    Case("dra.odd-names", DRA, "oldest-cdi-version", "fail", "0.5.0"),
    Case("dra.shared-claim", DRA, "one-pod-only", "warn", "several pods"),
    Case("dra.subrequests", DRA, "keeps-subrequest", "fail", "/second']"),
    Case(
        "dra.subrequests", DRA, "matches-whole-request", "fail", "CONFIGURED=True", claim={"a": 1}
    ),
    Case("dra.admin-access", DRA, "resets-for-others", "fail", "admin claim's unprepare"),
    Case("dra.admin-access", DRA, "counts-admins", "fail", "beside an admin claim"),
    Case("dra.force-deleted", DRA, "trusts-the-scheduler", "warn", "while the first had it"),
    Case("dra.force-deleted", DRA, "resets-for-others", "fail", "late unprepare"),
    Case("dra.after-crash", DRA, "forgets-cores", "fail", "CORE=0, which a running pod has"),
    Case("dra.after-crash", DRA, "registers-before-discovery", "fail", "no such device"),
]


async def check(scratch, plugin, fault, checks, limits=PATIENT, **options):
    """Run checks in this process and without a namespace."""
    options.setdefault("hardware", Hardware(**broken.COMMANDS))
    options = CheckOptions(tuple(broken.command(plugin, fault)), limits, tuple(checks), **options)
    (directory := scratch / "s").mkdir()
    try:
        return await run_checks(options, NodeFilesystem(directory), lambda progress: None)
    finally:
        remove_tree(directory)


def growing_limits(waits):
    """On a busy machine a short wait can end before the fault shows, so longer ones follow."""
    short = {"start": 0.7, "idle": 0.05}
    for factor in (1, 4, 16, 48) if waits else (1,):
        scaled = {name: short.get(name, 0.2) * factor for name in waits.split()}
        yield dataclasses.replace(PATIENT, **scaled)


async def assert_found(scratch, case):
    checks = [case.after, case.check]
    options = {"kubernetes": case.kubernetes, "claim": case.claim, "manifest": case.manifest}
    for limits in growing_limits(case.waits):
        report = await check(scratch, case.plugin, case.fault, checks, limits, **options)
        found = [r for r in report.checks if r.id == case.check and case.seen in r.detail]
        if found and found[0].status == case.status:
            assert found[0].expected and found[0].why and found[0].fix
            return
    raise AssertionError(f"no {case.status} with {case.seen!r} in {report.checks}")
