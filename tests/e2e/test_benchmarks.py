"""The quick benchmarks still run. Their figures are not judged here."""

import re
import subprocess
import sys

import pytest

from tests.e2e.cluster import require


@pytest.mark.timeout(900)  # the first build of the Go peers is slow
def test_benchmarks_print_their_tables():
    require("go")
    names = ["hot-plug", "kubelet-restart", "start", "burst"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks", *names], text=True)
    tables = output.split("\n### ")[1:]
    assert len(tables) == len(names)
    for table in tables:
        assert re.search(r"\| [\d.]+ m?s \|", table), table
