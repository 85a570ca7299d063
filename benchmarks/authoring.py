"""How long a driver author's tests take, as pytest times them: set-up and tear-down included."""

import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.tables import Samples, duration, table

_TITLES = {
    "test_device_plugin": "Serve, run a pod, check its environment",
    "test_dra": "The same with a claim",
    "test_wipe": "Stop a DRA driver, and see the 30 s wipe",
}


def _run(test):
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory) / "report.xml"
        tests = f"{Path(__file__).with_name('authors_tests.py')}::{test}"
        command = [sys.executable, "-m", "pytest", tests, f"--junit-xml={report}"]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout
        return [float(case.get("time")) for case in ElementTree.parse(report).iter("testcase")]


async def authoring(peers):
    rows = []
    for test, title in _TITLES.items():
        first, *later = _run(test)
        rows.append((title, duration(Samples(later).median), duration(max(later)), duration(first)))
    return table("An author's tests", ("Test", "p50", "Slowest", "First, with imports"), rows)
