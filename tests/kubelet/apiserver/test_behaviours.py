import pytest

from tests.kubelet.apiserver.behaviours import BEHAVIOURS


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
async def test_embedded(behaviour, api, http):
    await behaviour(api, http)
