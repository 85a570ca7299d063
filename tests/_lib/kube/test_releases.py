import pytest

from nodeplug._lib.kube import releases


@pytest.mark.parametrize(
    ("info", "minor"),
    [
        ({"minor": "33", "gitVersion": "v1.33.1"}, 33),
        ({"minor": "32+", "gitVersion": "v1.32.9-eks-113cf36"}, 32),
        ({"minor": "36", "emulationMinor": "35", "gitVersion": "v1.36.0"}, 35),
        ({"minor": "", "gitVersion": "v1.37.0+k3s1"}, 37),
        ({}, releases.DEFAULT_MINOR),
    ],
)
def test_an_api_server_is_taken_for_the_release_whose_rules_it_applies(info, minor):
    assert releases.server_minor(info) == minor


def test_a_release_newer_than_any_that_is_modelled_behaves_like_the_newest():
    facts = [fact for fact in vars(releases).values() if isinstance(fact, range)]
    assert [releases.NEWEST + 5 in f for f in facts] == [releases.NEWEST in f for f in facts]
