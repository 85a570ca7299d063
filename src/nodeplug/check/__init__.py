"""Conformance checks for device plugins and DRA drivers in any language.

`run(["./my-plugin"]).assert_passed()` starts a worker process, which holds an embedded kubelet, the
program and the checks. It meets the program only on the wire, and never imports the SDK.
"""

from nodeplug.check.filesystem import Hardware
from nodeplug.check.report import Report, Result, Status
from nodeplug.check.supervisor import run

__all__ = ["Hardware", "Report", "Result", "Status", "run"]
