"""Runs the selected checks, one after another, and turns their verdicts into results.

Nothing else runs if the program does not start. A check is skipped if one that it `needs` has
failed, so that a report names a fault once and not in each of its effects.
"""

import time
from collections.abc import Callable

from nodeplug.check.checks import CHECKS, GATES
from nodeplug.check.context import CheckContext, NoRestart
from nodeplug.check.definition import Check
from nodeplug.check.errors import Abort, Fail, Skip, Warn
from nodeplug.check.filesystem import NodeFilesystem
from nodeplug.check.options import CheckOptions
from nodeplug.check.report import HALTED, Begun, Progress, Report, Result, Status, Written
from nodeplug.errors import NodeplugError

_API_NAMES = {"device-plugin": "the device plugin API", "dra": "DRA"}


async def run_checks(
    options: CheckOptions,
    files: NodeFilesystem,
    progress: Callable[[Progress], None],
    *,
    owns_process: bool = False,
) -> Report:
    log = (lambda data: progress(Written(data))) if options.logged else None
    context = CheckContext(options, files, owns_process=owns_process, log=log)
    run = _Run(context, progress)
    try:
        await context.open()
        await run.all()
    finally:
        await context.aclose()
    notes = options.workload.notes if options.workload else ()
    if (
        (options.claim is not None or options.manifest)
        and context.resources
        and not context.drivers
    ):
        notes += ("--claim was not used, as the program does not use DRA",)
    return Report(
        command=options.command,
        kubernetes=options.kubernetes,
        isolation="namespace" if files.isolated else "none",
        resources=tuple(context.resources),
        drivers=tuple(context.drivers),
        checks=tuple(run.results.values()),
        seconds=round(time.monotonic() - run.began, 3),
        notes=notes,
    )


class _Run:
    def __init__(self, context: CheckContext, progress: Callable[[Progress], None]) -> None:
        self.results: dict[str, Result] = {}
        self.began = time.monotonic()
        self._context = context
        self._progress = progress
        self._halted = ""  # why no more checks can run

    async def all(self) -> None:
        options = self._context.options
        rest = [check for check in CHECKS if check.id in options.checks and check not in GATES]
        for gate in GATES:
            result = await self._judge(gate)
            if result.status == "fail":
                self._keep(result)
                await self._explain_start(rest)
                return
            if gate.id in options.checks:
                self._keep(result)
        for check in rest:
            if check.needs_manifest and not options.workload:
                if options.named:
                    self._skip(check, "it takes --manifest")
            elif not self._applies(check):
                if options.named:
                    self._skip(check, f"the program does not use {_API_NAMES[check.api]}")
            elif reason := self._halted or self._blocked(check):
                self._skip(check, reason)
            else:
                self._keep(await self._judge(check))

    async def _explain_start(self, checks: list[Check]) -> None:
        """Add only the checks that tell why: a list of passes and skips would hide the failure."""
        for check in checks:
            if check.at_start and (result := await self._judge(check)).status == "fail":
                self._keep(result)

    def _applies(self, check: Check) -> bool:
        used = {
            "device-plugin": self._context.resources,
            "dra": self._context.drivers,
            "both": True,
        }
        return bool(used[check.api])

    def _blocked(self, check: Check) -> str:
        failed = [i for i in check.needs if i in self.results and self.results[i].status == "fail"]
        return f"{failed[0]} failed" if failed else ""

    async def _judge(self, check: Check) -> Result:
        context = self._context
        self._progress(Begun(check.id, check.title))
        began = time.monotonic()
        status: Status
        try:
            status, detail = "pass", await check.body(context)
        except Skip as verdict:
            status, detail = "skip", str(verdict)
        except Warn as verdict:
            status, detail = "warn", str(verdict)
        except Fail as verdict:
            status, detail = check.severity, str(verdict)
        except Abort as verdict:
            status, detail = "fail", str(verdict)
            if isinstance(verdict, NoRestart):
                self._halted = HALTED
        except (NodeplugError, OSError) as error:
            status, detail = "fail", f"the check could not be completed: {error}"
        found = status in ("warn", "fail")
        output = context.program.tail() if status == "fail" else ""
        await context.tidying.aclose()
        context.spoiled |= context.hung or (found and not check.at_start)
        fix = "If the call is only slow, raise --timeout. " * context.hung + check.fix
        advice = (check.expected, check.why, fix) if found else (check.expected, "", "")
        seconds = round(time.monotonic() - began, 3)
        return Result(check.id, status, check.title, detail, *advice, output, seconds)

    def _skip(self, check: Check, reason: str) -> None:
        self._keep(Result(check.id, "skip", check.title, reason))

    def _keep(self, result: Result) -> None:
        self.results[result.id] = result
        self._progress(result)
