import pytest

from tests.agent import server as hand_made
from tests.agent.trees import Tree


@pytest.fixture(autouse=True)
def no_searched_file(monkeypatch):
    monkeypatch.setattr("nodeplug.agent.config.sources.SEARCHED", ())


@pytest.fixture(autouse=True)
def files_settle_at_once(monkeypatch):
    monkeypatch.setattr("nodeplug.agent.config.sources.SETTLE_SECONDS", 0)


@pytest.fixture
def tree(scratch):
    return Tree(scratch / "host")


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    """For tests that only read."""
    return Tree(tmp_path_factory.mktemp("booted"))


@pytest.fixture
def server(scratch):
    return hand_made.server(scratch / "server")
