"""What some tests need, and are skipped or made smaller without."""

import os
import shutil

import pytest

FULL_SIZE = os.environ.get("NODEPLUG_E2E_FULL_SIZE") == "1"


def unavailable(reason):
    """Skip the test, except in CI, where a skip would pass for a success."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require(program):
    """The path of a program on PATH."""
    return shutil.which(program) or unavailable(f"{program} is not installed")
