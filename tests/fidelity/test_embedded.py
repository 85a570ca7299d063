import pytest

from tests.fidelity import SCENARIOS
from tests.fidelity.embedded import embedded_node


@pytest.mark.parametrize(
    ("scenario", "profile"),
    [
        pytest.param(scenario, profile, id=f"{scenario.run.__name__}-{profile}")
        for scenario in SCENARIOS
        for profile in scenario.profiles
    ],
)
async def test_scenario(scenario, profile):
    async with embedded_node(profile) as node:
        await scenario.run(node)
