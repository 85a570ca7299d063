"""What `--log` says of lines that the catalogue does not know, and of kubectl's output."""

import pytest

from tests.doctor.log_forms import read, summary

UNKNOWN = [("unknown-failures", "warning")]
INFO = 'I0110 10:00:00.000000    1000 a.go:1] "Starting" failures=0\n'
POD = """\
Name:             app
Node:             {node}
Status:           Pending
Containers:
  main:
    Limits:
      example.com/widget:  1
Events:
  Type    Reason     Age   From               Message
  ----    ------     ----  ----               -------
  Normal  Scheduled  9m    default-scheduler  Successfully assigned default/app to node-1
"""
PULLING = "  Normal  Pulling    9m    kubelet            Pulling image\n"
NODE = """\
Name:               node-1
Capacity:
  cpu:                      2
  example.com/widget:       {}
  devices.kubevirt.io/sev:  0
Allocatable:
  cpu:                      1900m
  hugepages-1Gi:            0
  example.com/widget:       {}
  devices.kubevirt.io/sev:  0
System Info:
"""


@pytest.mark.parametrize(
    "line",
    [
        'E0110 10:00:00.000000    1000 a.go:1] "The flux has gone"',
        'W0110 10:00:00.000000    1000 a.go:1] "Could not find the flux"',
        '{"level":"error","msg":"the flux has gone"}',
        'time="2025-01-10T10:00:00Z" level=info msg="Error: the flux has gone"',
        "  Warning  FluxGone  5s  kubelet  The flux has gone",
        "FailedScheduling   2m21s  default-scheduler  no flux",
        "app-aaaaa   0/1   CrashLoopBackOff   5   9m",
        "Traceback (most recent call last):",
        "I0110 10:00:00.000000    1000 a.go:1] Discovered 0 flux devices",
        "I0110 10:00:00.000000    1000 a.go:1] No GPUs were detected",
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_an_unknown_failure_is_shown(line, ending):
    report = read(f"{INFO}{line}\n{INFO}".replace("\n", ending))
    assert summary(report) == UNKNOWN
    assert line.split()[-1] in report.findings[0].evidence[0]


def test_unknown_failures_fold_by_their_words_and_keep_the_last_kind():
    lines = [f"E0110 10:00:{n:02}.000000 1 a.go:1] lost flux-{n} at 0x{n}" for n in range(50)]
    lines += [f"ERROR kind {'x' * n} is bad" for n in range(1, 20)]
    (finding,) = read("\n".join(lines)).findings
    assert finding.title == "No known cause for 69 failure lines"
    assert finding.evidence[0].startswith("Line 1 and 49 like it: ")
    assert finding.evidence[-2].startswith("Line 69: ")
    assert finding.evidence[-1] == "And 12 other lines."


def test_a_long_unknown_line_keeps_its_innermost_cause():
    (finding,) = read(f"ERROR outermost: {'failed to wrap: ' * 200}the flux has gone").findings
    assert "outermost" in finding.evidence[0]
    assert finding.evidence[0].endswith("the flux has gone")
    assert len(finding.evidence[0]) < 400


WAITS = "  Warning  FailedScheduling  9m  default-scheduler  1 Insufficient example.com/widget.\n"
FAILS = "  Warning  Failed  9m  kubelet  unresolvable CDI devices example.com/widget=a\n"
CRASHES = "  Reason:  CrashLoopBackOff\n  Warning  BackOff  1m  kubelet  Back-off restarting\n"


@pytest.mark.parametrize(
    ("events", "unknown"),
    [
        (WAITS, False),
        (FAILS + CRASHES, False),
        ("", True),
        (WAITS + CRASHES, True),
        (FAILS + "  Reason:  OOMKilled\n", True),
        (FAILS + "  Warning  FluxGone  5s  kubelet  The flux has gone\n", True),
        (FAILS + POD.format(node="<none>"), True),
    ],
)
def test_the_state_of_a_described_pod_is_unknown_unless_a_finding_explains_it(events, unknown):
    assert (UNKNOWN[0] in summary(read(POD.format(node="<none>") + events))) == unknown


def test_an_unknown_line_carries_no_secret():
    assert "s3cret" not in str(read("ERROR login failed token=s3cret"))


@pytest.mark.parametrize(
    "text",
    [
        INFO,
        'I0110 10:00:00.376327 1000 manager.go:610] "Failed to read data from checkpoint" '
        'checkpoint="kubelet_internal_checkpoint" err="checkpoint is not found"',
        'E0110 10:00:00.000000 1 kubelet.go:1] "Image garbage collection failed once."',
        'W0110 10:00:00.000000 1 a.go:1] "This flag is deprecated"',
        'E0110 10:00:00.000000 1 cpu_manager.go:394] "RemoveStaleState: removing container"',
        *(
            'I0110 10:00:00.000000 1 event.go:389] "Event occurred" type="Warning" '
            f'reason="CgroupV1" message="{message}"'
            for message in (
                "Cgroup v1 support is in maintenance mode, please migrate to Cgroup v2.",
                "cgroup v1 support is in maintenance mode, please migrate to cgroup v2",
                "cgroup v1 detected. cgroup v1 support is deprecated and will be removed",
            )
        ),
        "2025/01/10 10:00:00 Registered device plugin, error: <nil>",
        "NAME   READY   STATUS    RESTARTS   AGE\napp    1/1     Running   0          9m",
        NODE.format("1k", "1k"),
    ],
)
def test_what_is_healthy_is_quiet(text):
    report = read(text)
    assert report.findings == report.skipped == []


def test_text_in_no_known_form_is_not_called_healthy():
    assert "No line has a level" in read("the flux has gone\n").skipped[0].reason


def test_several_causes_come_with_how_to_tell_them_apart():
    (finding,) = read("0/1 nodes are available: 1 Insufficient example.com/widget.").findings
    causes = [line for line in finding.evidence if line.startswith("Possible cause: ")]
    assert len(causes) == 4
    assert all(" To tell: " in cause for cause in causes)


def test_a_wait_that_is_over_is_a_note_but_only_for_that_pod():
    waits = 'I0110 10:00:00.0 1 a.go:1] "no fit" pod="ns/{}" err="1 Insufficient a.io/gpu."\n'
    bound = 'I0110 10:00:01.0 1 a.go:1] "Successfully bound pod to node" pod="ns/one"\n'
    assert summary(read(waits.format("one") + bound)) == [("resource-insufficient", "info")]
    assert summary(read(waits.format("two") + bound)) == [("resource-insufficient", "warning")]


def test_a_scheduled_pod_that_the_kubelet_has_not_touched_is_named():
    text = POD.format(node="node-1/192.0.2.1")
    others = text.replace("app", "pulling") + PULLING + POD.format(node="<none>")
    finding = read(others + text).findings[0]
    assert finding.id == "pod-not-admitted"
    assert finding.evidence[0].endswith("kubelet: app on node-1/192.0.2.1.")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (NODE.format(4, 3) + NODE.format(4, 4), "at 3 of 4"),
        (NODE.format(0, 0), "at 0"),
        ('allocatable:\n  example.com/widget: "1"\ncapacity:\n  example.com/widget: 1k', "of 1000"),
        ('"allocatable": {\n  "cpu": "2",\n  "example.com/widget": "0"\n}', "at 0"),
    ],
)
def test_a_node_that_is_short_of_devices_is_named(text, shown):
    (finding,) = read(text).findings
    assert finding.evidence[0].startswith("Allocatable shows example.com/widget at ")
    assert finding.evidence[0].endswith(f"{shown}.")
