import json
from xml.etree import ElementTree

import pytest

from nodeplug.check import run
from nodeplug.check.baseline import parse_baseline, read_baseline
from nodeplug.check.errors import UsageError
from nodeplug.check.formats import as_json, as_junit, as_markdown
from nodeplug.check.report import HALTED
from tests.check import broken
from tests.check.support import SHELL, STORED_BASELINE, nodeplug_check, report_of

LOST, OUTAGE, UNIQUE = "socket.lost", "kubelet.outage", "device-plugin.unique-ids"


def judged(text, statuses, **more):
    return parse_baseline(text, "known.txt").judge(report_of(statuses, **more))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_stored_format_opens_however_it_was_saved(tmp_path, encoding, newline):
    text = STORED_BASELINE.read_text("utf-8").replace("\n", newline)
    (tmp_path / "known").write_bytes(text.encode(encoding))
    baseline = read_baseline(tmp_path / "known")
    assert [(e.status, e.check, e.versions, e.reason) for e in baseline.entries] == [
        ("fail", "kubelet.dropped-connection", (), "We watch only the socket file: see #186."),
        ("warn", LOST, (), "A sidecar restarts the pod (geprüft)."),
        ("fail", "dra.prepare", ("1.32", "1.33"), "Needs consumable capacity."),
        ("flaky", OUTAGE, (), "A race."),
    ]
    assert str(baseline) == text


@pytest.mark.parametrize(
    ("entry", "status", "passes", "passes_strictly"),
    [
        (f"fail {LOST}: why", "fail", True, True),
        (f"fail {LOST}: why", "warn", True, False),
        (f"fail {LOST}: why", "pass", True, False),
        (f"fail {LOST}: why", "skip", True, True),
        (f"warn {LOST}: why", "fail", False, False),
        (f"warn {LOST}: why", "warn", True, True),
        (f"fail {LOST} on 1.33, 1.34: why", "fail", True, True),
        (f"fail {LOST} on 1.33: why", "fail", False, False),
        (f"flaky {LOST}: why", "fail", True, True),
        (f"flaky {LOST}: why", "warn", True, True),
        (f"flaky {LOST}: why", "pass", True, True),
        ("", "warn", True, False),
    ],
)
def test_an_entry_accepts_only_what_it_names(entry, status, passes, passes_strictly):
    report = judged(entry, {LOST: status, OUTAGE: "pass"})
    assert (report.passed, report[LOST].status) == (passes, status)
    assert as_json(report, strict=True)["passed"] == passes_strictly
    assert (b"<failure" not in as_junit(report)) == passes
    assert (b"<failure" not in as_junit(report, strict=True)) == passes_strictly
    assert (b"check passed" in as_markdown(report, strict=True)) == passes_strictly
    if passes_strictly:
        report.assert_passed(strict=True)
    else:
        with pytest.raises(AssertionError, match=LOST):
            report.assert_passed(strict=True)


def test_a_run_that_was_cut_short_is_not_accepted():
    assert not judged(f"fail {OUTAGE}: why", {OUTAGE: "fail", LOST: "skip"}, detail=HALTED).passed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("socket.lost", "line 1 of known.txt: it is neither"),
        ("\nfail socket.lots: why", "line 2 .* did you mean socket.lost"),
        ("fail socket: why", "is a group"),
        ("fail socket.lost:  ", "has no reason"),
        ("fail socket.lost on 2.0: why", "2.0"),
        ("fail start.registers: why", "no other check runs"),
        ("fail socket.lost on 1.34: a\nwarn socket.lost: b", "line 2 .* an entry already"),
    ],
)
def test_a_bad_line_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        parse_baseline(text, "known.txt")


@pytest.mark.parametrize(
    ("before", "statuses", "after"),
    [
        ("# mine\n  FAIL  X : why", "fail fail", "# mine\n  FAIL  X : why"),
        ("# mine\nfail X: why", "pass pass", "# mine"),
        ("fail X: why", "skip skip", "fail X: why"),
        ("fail X: why", "pass fail", "fail X on 1.34: why"),
        ("warn X: why", "fail fail", "fail X: why"),
        ("fail X: why", "warn fail", "fail X on 1.34: why\nwarn X on 1.33: why"),
        ("fail X on 1.32,1.33: why", "pass pass", "fail X on 1.32: why"),
        ("flaky X: why", "pass fail", "flaky X: why"),
        ("#", "warn warn", "#"),
        ("#", "fail fail", "#\nfail X: TODO: say why this is accepted. Seen: a\\nb"),
        ("#", "fail pass", "#\nfail X on 1.33: TODO: say why this is accepted. Seen: a\\nb"),
    ],
)
def test_an_update_changes_only_what_the_run_contradicts(before, statuses, after):
    runs = zip(statuses.split(), ("1.33", "1.34"), strict=True)
    reports = [report_of({LOST: status}, version, "a\nb") for status, version in runs]
    updated = parse_baseline(before.replace("X", LOST), "").updated(reports, warnings=False)
    assert str(updated) == after.replace("X", LOST) + "\n"


def test_a_summary_shows_what_the_program_said_as_text():
    said = "</pre><img src=x> | [a](b) `c`\n# d"
    summary = as_markdown(report_of({LOST: "fail", OUTAGE: "pass"}, detail=said)).decode()
    assert "Seen: &lt;/pre&gt;&lt;img" in summary
    assert r"| pass | \</pre\>\<img src=x\> \| \[a\](b) \`c\`\\n# d |" in summary


def test_a_fault_is_accepted_and_its_repair_reported(tmp_path):
    known, summary, junit = (tmp_path / name for name in ("known.txt", "summary.md", "junit.xml"))
    flags = ["--isolate=none", "--timeout=30", f"--expect={broken.RESOURCE}", f"--only={UNIQUE}"]
    flags += [f"--baseline={known}", f"--summary={summary}", f"--junit={junit}"]
    faulty, mended = (broken.command("device_plugin", f) for f in ("duplicate-ids", "none"))

    done = nodeplug_check(*flags, "--update-baseline", "--kubernetes=1.30,1.34", "--json", *faulty)
    assert done.exit_code == 0 and f"+ fail {UNIQUE}: TODO" in done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [(r["kubernetes"], r["summary"]["fail"]) for r in runs] == [("1.30", 1), ("1.34", 1)]
    assert len(ElementTree.parse(junit).findall("testsuite/testcase/skipped")) == 2

    report = run(faulty, only=UNIQUE, isolate="none", expect=broken.RESOURCE, baseline=known)
    assert report.passed and report[UNIQUE].accepted.startswith("TODO")

    done = nodeplug_check(*flags, "--strict", *mended)
    assert done.exit_code == 1 and f"FIXED  {UNIQUE} passes now" in done.stdout
    assert summary.read_text().count("## nodeplug check") == 3


def test_a_failed_start_leaves_the_baseline_alone_and_its_whole_output_in_the_log(tmp_path):
    (known := tmp_path / "known.txt").write_text(text := f"fail {LOST}: why\n")
    (log := tmp_path / "log").write_text("of an earlier run\n")
    flags = [f"--baseline={known}", "--update-baseline", f"--log={log}"]
    done = nodeplug_check(*flags, *SHELL, "seq 300000", "{root}")
    assert done.exit_code == 1 and "stays as it is, since start.registers failed" in done.stdout
    assert known.read_text() == text
    lines = log.read_text().splitlines()
    assert [int(line) for line in lines if line.isdigit()] == list(range(1, 300001))
    assert lines[0] == "--- nodeplug: the program starts"
    assert any(line.startswith("--- nodeplug: start.registers fail: ") for line in lines)


def test_run_takes_a_log_and_gates(tmp_path):
    run(["sh", "-c", "echo hello", "{root}"], isolate="none", log=tmp_path / "log")
    assert "hello\n" in (tmp_path / "log").read_text()
    with pytest.raises(UsageError, match="no DRA feature gate Nonsense"):
        run(["true"], gates={"Nonsense": True})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--update-baseline"], "has no file to write"),
        (["--baseline=missing.txt"], "cannot read missing.txt"),
        (["--baseline=missing/known.txt", "--update-baseline"], "cannot read missing/known.txt"),
        (["--baseline=/dev/zero"], "larger than 256 KiB"),
        (["--kubernetes=0.1", "--kubernetes=1.34"], "0.1"),
        (["--container=a"], "needs a manifest"),
    ],
)
def test_a_mistake_shows_before_the_run(flags, message):
    done = nodeplug_check(*flags, "--", "true")
    assert (done.exit_code, message in done.stderr) == (2, True)
