"""The DRA driver's faults take longer, and are in tests/e2e/test_check.py."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from nodeplug.check import Hardware
from nodeplug.check.checks import CHECKS
from nodeplug.check.context import CheckContext
from nodeplug.check.errors import Abort
from nodeplug.check.filesystem import NodeFilesystem
from nodeplug.check.options import CheckOptions, Limits
from tests.check import broken
from tests.check.faults import CASES, DEVICE, DRA, PATIENT, assert_found, check, growing_limits

EVERY_CHECK = [check.id for check in CHECKS]


@pytest.mark.parametrize("case", [case for case in CASES if case.plugin == DEVICE], ids=str)
async def test_a_check_finds_its_fault(scratch, case):
    await assert_found(scratch, case)


def test_every_check_has_a_fault_of_its_severity():
    shown = {(case.check, case.status) for case in CASES}
    # Those that need a manifest also need a namespace: see tests/e2e/test_check_manifest.py.
    assert {(c.id, c.severity) for c in CHECKS if not c.needs_manifest} <= shown


async def test_without_a_fault_every_check_passes(scratch):
    report = await check(scratch, DEVICE, "none", EVERY_CHECK)
    assert {r.id: r.status for r in report.checks} == {
        c.id: "pass" for c in CHECKS if c.api != "dra" and not c.needs_manifest
    }


async def test_a_call_without_an_answer_may_only_be_slow(scratch):
    checks = ["device-plugin.answers-while-listing"]
    report = await check(scratch, DEVICE, "blocks-while-listing", checks, replace(PATIENT, call=1))
    assert report.checks[0].fix.startswith("If the call is only slow, raise --timeout. ")


async def test_a_crash_in_one_check_does_not_spoil_the_next(scratch):
    checks = ["device-plugin.unknown-id", "device-plugin.host-paths"]
    for limits in growing_limits("idle"):
        report = await check(scratch, DEVICE, "crashes-on-unknown-id", checks, limits)
        if report.checks[0].status == "fail":  # the crash was seen in time
            break
    assert [result.status for result in report.checks] == ["fail", "pass"]
    assert "panic: no device" in report.checks[0].output


async def test_an_exit_between_checks_is_not_hidden_by_a_restart(scratch):
    options = CheckOptions(tuple(broken.command(DEVICE)), PATIENT, ())
    async with contextlib.aclosing(CheckContext(options, NodeFilesystem(scratch))) as context:
        await context.open()
        await context.program.aclose()
        with pytest.raises(Abort, match="by itself"):
            await context.ready()


async def test_a_crash_loop_is_not_taken_for_an_answer_to_the_kubelet(scratch):
    fuse = scratch / "fuse"
    script = f"until rm {fuse}; do sleep 0.02; done; exit 3"
    options = CheckOptions(("sh", "-c", script), replace(PATIENT, idle=30), ())
    async with contextlib.aclosing(CheckContext(options, NodeFilesystem(scratch))) as context:
        await context.open()
        first = context.program
        fuse.touch()
        assert await context.until(lambda: not first.running, 30)
        recovery = asyncio.create_task(context.recover(0, "a kubelet restart"))
        assert await context.until(lambda: context.program is not first, 30)
        fuse.touch()
        with pytest.raises(Abort, match="exited with status 3 by itself"):
            await recovery


async def test_a_check_is_skipped_when_what_it_builds_on_has_failed(scratch):
    checks = ["device-plugin.allocate", "device-plugin.host-paths"]
    skipped = (await check(scratch, DEVICE, "refuses-allocate", checks)).checks[1]
    assert (skipped.status, skipped.detail) == ("skip", "device-plugin.allocate failed")


async def test_a_failed_start_is_a_failure_whatever_was_selected(scratch):
    report = await check(scratch, DEVICE, "exits", ["stop.sigterm"], named=True)
    assert [(r.id, r.status) for r in report.checks] == [("start.registers", "fail")]
    assert report.checks[0].output == "cannot open /dev/foo: no such device"


async def test_a_check_of_the_other_api_is_skipped_if_it_was_asked_for(scratch):
    (result,) = (await check(scratch, DEVICE, "none", ["dra.prepare"], named=True)).checks
    assert (result.status, result.detail) == ("skip", "the program does not use DRA")


async def test_the_kubelets_wait_for_a_deleted_socket_is_not_held_against_the_plugin(scratch):
    limits = replace(PATIENT, recover=8)  # less than the kubelet's ten seconds
    report = await check(scratch, DEVICE, "notices-late", ["kubelet.restart"], limits)
    assert report["kubelet.restart"].status == "pass"


@pytest.mark.parametrize("told", [False, True])
async def test_a_resource_that_registers_a_little_later_is_examined(scratch, told):
    both = (broken.RESOURCE, f"{broken.RESOURCE}-late")
    for settle in (0.03,) if told else (0.6, 3, 15):
        limits, expect = replace(PATIENT, settle=settle), both if told else ()
        report = await check(scratch, DEVICE, "registers-more-soon", [], limits, expect=expect)
        if report.resources == both:
            return
    pytest.fail(f"it saw only {report.resources}")


def test_a_slow_start_is_no_fault_and_lengthens_the_waits():
    limits = Limits.scaled(8)
    assert limits.allowing_for(1) == limits
    assert (limits.allowing_for(10.2).start, limits.allowing_for(10.2).recover) == (19, 19)


async def test_what_was_not_examined_is_skipped_and_shares_raise_no_alarm(scratch):
    unexamined = [f"device-plugin.{name}" for name in ("host-paths", "permissions", "cdi-names")]
    unexamined += ["device-plugin.own-device", "device-plugin.several-devices", "hardware.unplug"]
    checks = ["device-plugin.allocate", *unexamined]
    report = await check(scratch, DEVICE, "shares-one-node", checks, hardware=Hardware())
    assert [result.id for result in report.having("skip")] == unexamined
    assert report["device-plugin.allocate"].status == "pass"


async def test_harm_from_an_earlier_kubelet_restart_is_not_blamed_on_unplugging(scratch):
    checks = ["kubelet.restart", "hardware.unplug"]
    for limits in growing_limits("change"):
        report = await check(scratch, DEVICE, "keeps-old-handler", checks, limits)
        if report["hardware.unplug"].status == "pass" or "panic" in report.checks[1].output:
            break
    assert report["hardware.unplug"].status == "pass"


async def test_a_command_that_fails_is_named(scratch):
    hardware = Hardware(unplug="echo no such slot; exit 3", replug="true")
    (result,) = (
        await check(scratch, DEVICE, "none", ["hardware.unplug"], hardware=hardware)
    ).checks
    assert result.status == "fail"
    assert "the command of --unplug exited with status 3: no such slot" in result.detail


async def test_only_chosen_devices_are_allocated(scratch):
    report = await check(scratch, DRA, "none", ["dra.prepare"], devices=("*-2",))
    assert report["dra.prepare"].detail == "foo-2 prepared"
    (result,) = (await check(scratch, DEVICE, "none", [], devices=("bar*",))).checks
    assert result.status == "fail" and "--device matches no usable device" in result.detail


async def test_claims_carry_the_given_configuration(scratch):
    parameters = {"kind": "FooConfig"}
    report = await check(scratch, DRA, "needs-configuration", ["dra.prepare"], claim=parameters)
    assert report["dra.prepare"].status == "pass"


@pytest.mark.parametrize(
    ("habit", "seen"),
    [("lists-pods-when-needed", "2 List calls, "), ("lists-pods-late", "1 List call, ")],
)
async def test_listing_pods_at_the_start_or_for_a_request_is_no_fault(scratch, habit, seen):
    for poll in (1, 5, 20):  # on a busy machine the late call can come after the watch
        limits = replace(PATIENT, poll=poll)
        (result,) = (await check(scratch, DEVICE, habit, ["idle.pod-resources"], limits)).checks
        assert result.status == "pass"
        if result.detail.startswith(seen):
            return
    pytest.fail(result.detail)


async def test_no_pod_is_run_that_could_get_a_device_which_was_not_chosen(scratch):
    fault, checks = "polls-pods-while-held", ["idle.pod-resources"]
    (result,) = (await check(scratch, DEVICE, fault, checks, devices=("*-2",))).checks
    assert result.detail == "0 List calls, and no more in 0.1 s with no device held"


async def test_a_pod_that_cannot_start_is_not_blamed_on_listing(scratch):
    (result,) = (await check(scratch, DEVICE, "no-cdi-spec", ["idle.pod-resources"])).checks
    assert result.status == "pass" and result.detail.endswith("with no device held")
