import pytest

from tests.doctor.fake_node import FakeNode


@pytest.fixture(autouse=True)
def no_real_cluster(monkeypatch, tmp_path):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "NODE_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def node(scratch):
    with FakeNode(scratch) as node:
        yield node
