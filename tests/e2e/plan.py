"""Finds out which clusters a pytest command line needs."""

import json
import os
import subprocess
import sys

NO_CLUSTER = "none"
PLAN_VARIABLE = "NODEPLUG_E2E_PLAN"
PYTEST = [sys.executable, "-m", "pytest", "-oaddopts=--strict-markers", "-otestpaths=tests/e2e"]


def fixtures_by_profile(pytest_args, directory):
    """The fixtures that the selected tests use. Exits if collection fails or finds nothing."""
    path = directory / "plan.json"
    done = subprocess.run(
        [*PYTEST, "--collect-only", "-qq", *pytest_args],
        env={**os.environ, PLAN_VARIABLE: str(path)},
        capture_output=True,
        text=True,
    )
    if done.returncode or not path.exists():
        sys.exit(f"{done.stdout}{done.stderr}no end-to-end test was collected")
    return json.loads(path.read_text())
