import pytest

from tests.doctor.messages.field import REPORTS, findings_of, outcome

# The excerpt does not show the cause, or the cause is a bug of one long-gone release.
UNNAMED = {
    "intel/intel-device-plugins-for-kubernetes/issues/919": "unknown",
    "NVIDIA/gpu-operator/issues/8": "unknown",
    "openshift/sriov-network-operator/issues/162": "unknown",
    "clearlinux/cloud-native-setup/pull/329": "unknown",
    "kubernetes/kubernetes/issues/124090": "other",
    "kubernetes/kubernetes/issues/83775": "other",
    "kubernetes/kubernetes/pull/60440": "other",
    "StatCan/jupyter-apis/pull/57": "other",
}


@pytest.mark.parametrize("source", REPORTS)
def test_a_report_gives_its_cause_and_never_an_all_clear(source):
    expected = UNNAMED.get(source.removeprefix("https://github.com/"), "named")
    assert outcome(REPORTS[source]) == expected


def test_no_report_gets_an_all_clear_even_without_the_catalogue(monkeypatch):
    monkeypatch.setattr("nodeplug.doctor.logs.explain", lambda message: None)
    assert [source for source, report in REPORTS.items() if not findings_of(report)] == []
