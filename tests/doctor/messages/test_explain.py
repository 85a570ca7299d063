import subprocess
import sys

import pytest

from nodeplug.doctor.messages import catalogue, explain
from tests.doctor.messages.field import REPORTS, findings_of
from tests.doctor.messages.samples import MESSAGES


@pytest.mark.parametrize(("expected", "subject", "message"), MESSAGES)
def test_the_innermost_cause_is_named(expected, subject, message):
    diagnosis = explain(message)
    assert (diagnosis.id, diagnosis.subject) == (expected, subject)


def test_every_entry_has_a_message_and_follows_only_entries_that_exist():
    ids = {known.id for known in catalogue()}
    assert len(ids) == len(catalogue())
    reported = {finding.id for report in REPORTS.values() for finding in findings_of(report)}
    assert ids - reported <= {expected for expected, _, _ in MESSAGES} <= ids
    assert {cause for known in catalogue() for cause in known.follows} <= ids


@pytest.mark.parametrize(
    "message",
    [
        "",
        "dial tcp 192.0.2.1:6443: connect: connection refused",
        "dial unix /run/containerd/containerd.sock: connect: no such file or directory",
        'object "default"/"kube-root-ca.crt" is not registered',
        'pods "x" is forbidden: no quota',
        "rpc error: code = Unimplemented desc = unknown service runtime.v1.RuntimeService",
        "ListContainers: received message larger than max (17000000 vs. 16777216)",
    ],
)
def test_common_words_about_other_things_are_not_explained(message):
    assert explain(message) is None


def test_importing_it_loads_no_library():
    code = "import sys, nodeplug.doctor.messages\n"
    code += "print({'grpc', 'msgspec', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_node_loads_nothing_else_of_the_doctor():
    code = """if True:
        import importlib, pkgutil, sys, nodeplug.agent, nodeplug.cli.serve, nodeplug.plugin
        for package in nodeplug.agent, nodeplug.plugin:
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
        print(*sorted(name for name in sys.modules if name.startswith("nodeplug.doctor.")))
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert loaded == "nodeplug.doctor.messages\n"
