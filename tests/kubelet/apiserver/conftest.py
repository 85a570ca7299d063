import pytest

from nodeplug.kubelet.apiserver import EmbeddedApiServer
from tests.kubelet.apiserver.http import Http


@pytest.fixture
async def api(tmp_path):
    async with EmbeddedApiServer(tmp_path / "api") as server:
        yield server


@pytest.fixture
async def http(api):
    async with Http(api) as client:
        yield client
