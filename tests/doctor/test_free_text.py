"""Saved facts keep only the words that a rule has matched, and give the same findings."""

import os

import pytest
from msgspec.structs import replace

from nodeplug.doctor import facts as f
from nodeplug.doctor import storage
from nodeplug.doctor.diagnose import diagnose
from nodeplug.doctor.messages import explain
from nodeplug.doctor.redaction import cleaned
from nodeplug.doctor.rules import wording
from tests.doctor.fake_cluster import answers, busy, find, run
from tests.doctor.fake_node import PLUGINS, doctor
from tests.doctor.faults import FAULTS, broken, change, waiting
from tests.doctor.log_forms import FORMS
from tests.doctor.messages.field import REPORTS
from tests.doctor.messages.samples import MESSAGES

SECRET = "Zq9MadeUp"  # with no label, so no pattern could know it
KNOWN = "Failed to initialize NVML: Unknown Error"


def saved(facts, path):
    storage.save(facts, path := path / "facts")
    return storage.load(path)


def verdicts(facts):
    return [replace(finding, evidence=[]) for finding in diagnose(facts).findings]


def test_no_message_or_log_line_is_saved_unless_asked(node):
    cluster = busy(1)
    plugin = find(cluster, "pods", "plugin-node-0")
    plugin["status"]["message"] = f"pod {SECRET}"
    plugin["status"]["containerStatuses"][0] |= {
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"reason": "StartError", "message": f"exec {SECRET}"}},
    }
    cluster.event(plugin, f"Reason {SECRET}", f"Exec lifecycle hook ([login {SECRET}]) failed")
    log = f"using {SECRET}\n{SECRET} {KNOWN} with {SECRET}\n"
    node.write("/etc/cdi/a.json", {"cdiVersion": SECRET, "kind": "a.io/b"})
    node.api(answers(cluster) | {"/api/v1/namespaces/kube-system/pods/plugin-node-0/log": log})
    path = node.root / "facts"

    run(node, "doctor", "--node-name=node-0", "--kubelet-root=/k", "--save", path, "--with-text")
    assert path.read_text().count(SECRET) == 8
    whole = verdicts(storage.load(path))
    run(node, "doctor", "--node-name=node-0", "--kubelet-root=/k", "--save", path)

    assert SECRET not in path.read_text()
    assert verdicts(storage.load(path)) == whole
    assert explain(KNOWN).title in doctor("--from", path).output


def test_what_a_plugin_a_server_or_a_login_program_says_is_not_saved(tmp_path):
    skipped = [
        f.SkippedSource("api-server", f"The login program said {SECRET}."),
        f.SkippedSource("pods", f"The proxy said {SECRET}. It needs permission to list pods."),
    ]
    facts = broken(change("device_sockets.0", error=SECRET), change(skipped=skipped))
    facts.node.not_ready_because = SECRET
    assert saved(facts, tmp_path).skipped[1].reason == "It needs permission to list pods."
    assert SECRET not in (tmp_path / "facts").read_text()


@pytest.mark.parametrize(
    ("command", "program"),
    [
        (["sh", "-ec", f"login {SECRET}"], "sh"),
        (["node", "--licence", SECRET], "node"),
        ([f"/bin/plugin --licence {SECRET}"], "plugin"),
        (["python3", "-m", "plugin", SECRET], "python3 plugin"),
    ],
)
def test_a_plugins_arguments_are_not_taken_for_its_name(node, command, program):
    node.share_pids()
    node.process(os.getpid(), *command)
    node.serve(f"{PLUGINS}/a.sock")
    assert node.collect().device_sockets[0].process.program == program


@pytest.mark.parametrize("fault", FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_fault_has_the_same_findings_once_saved(tmp_path, fault):
    facts = cleaned(broken(*fault[2]))
    assert verdicts(saved(facts, tmp_path)) == verdicts(facts)


def test_each_known_message_is_still_known_without_the_words_around_it():
    for _, _, message in MESSAGES:
        kept = wording.matched(whole := f"{SECRET} {message} {SECRET}")
        assert SECRET not in kept
        assert explain(kept) == explain(whole)


def test_each_real_log_has_the_same_finding_once_saved(tmp_path):
    texts = [form for form in FORMS.values() if isinstance(form, str)]
    for log in [*texts, *(report["log"] for report in REPORTS.values())]:
        crash = f.Crash("main", 4, 1, log=log.splitlines())
        facts = cleaned(broken(change("pods.1", plugin=True, crashes=[crash])))
        assert verdicts(saved(facts, tmp_path)) == verdicts(facts), log


def test_unknown_causes_fold_as_they_did(tmp_path):
    messages = ["disk 1 is odd", "fan is loud", "disk 2 is odd"]
    pods = (waiting(f"p{n}", claims=["a/b"], problems=[text]) for n, text in enumerate(messages))
    facts = saved(broken(*pods, change(claims=None)), tmp_path)
    assert [len(each.pods) for each in diagnose(facts).findings] == [2, 1]
