import pytest

from tests.fidelity.embedded import embedded_node


@pytest.fixture
async def node(request):
    """The embedded kubelet with scripted plugins. Parametrize it indirectly with a version."""
    async with embedded_node(getattr(request, "param", "1.34")) as running:
        yield running
