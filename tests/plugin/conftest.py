import pytest

from nodeplug.kubelet import Kubelet
from tests.plugin.rig import Rig


@pytest.fixture
async def rig(scratch):
    async with Kubelet(scratch, api_server=None, timeout=30) as kubelet:
        rig = Rig(kubelet, scratch)
        yield rig
        await rig.close()
