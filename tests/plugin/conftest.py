import pytest

from nodeplug._lib.kube.releases import DEFAULT
from tests.plugin.rig import Rig


@pytest.fixture
async def rig(request, scratch):
    """Parametrize it indirectly with a version."""
    async with Rig(scratch, getattr(request, "param", DEFAULT)) as rig:
        yield rig
        for gate in rig.gates_to_open:
            gate.open()
