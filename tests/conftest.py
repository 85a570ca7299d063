import compileall
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import nodeplug
from tests.check import broken

pytest_plugins = ["tests.leaks"]

# The same examples on every run and machine, however busy it is.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Where Python is told to write no bytecode, each command would compile the source anew."""
    for package in (nodeplug, broken):
        compileall.compile_dir(Path(package.__file__).parent, quiet=2)


@pytest.fixture
def scratch():
    """A directory whose path is short enough for Unix sockets, which tmp_path's is not."""
    path = Path(tempfile.mkdtemp(prefix="np", dir="/tmp")).resolve()
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def clean_environment(monkeypatch, tmp_path):
    """A variable must not do the work of a flag or keyword that is ignored."""
    names = "DOMAIN LISTEN LOG_LEVEL PLUGIN_DIRECTORY VERSION NODE_NAME KUBECONFIG"
    for name in [*names.split(), "KUBERNETES_SERVICE_HOST", "KUBEBUILDER_ASSETS"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
