"""Conformance checks for device plugins and DRA drivers in any language.

def test_conformance():
    nodeplug.check.run(["./my-plugin"]).assert_passed()
"""

from nodeplug.check.results import Report, Result, Status
from nodeplug.check.supervisor import run

__all__ = ["Report", "Result", "Status", "run"]
