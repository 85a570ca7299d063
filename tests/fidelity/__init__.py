"""Scenarios that are written once, and run against both the embedded and a real kubelet.

Each states the exact calls, texts and outcomes that it expects, so the two agree if both pass.
test_embedded.py runs them in `make test`, and tests/e2e/test_fidelity.py on real clusters.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("admission", "claims", "devices", "monitoring", "watcher"))
)

from tests.fidelity import admission, claims, devices, monitoring, watcher  # noqa: E402, F401
from tests.fidelity.scenario import SCENARIOS  # noqa: E402

__all__ = ["SCENARIOS"]
