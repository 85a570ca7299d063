from xml.etree import ElementTree

import pytest

from nodeplug.check import Report, Result
from nodeplug.check.formats import as_json, as_junit

NASTY = "<b>&\x00\x1b[2J\udcff"


def report_of(*statuses):
    results = [Result(f"a.{s}", s, "It works", NASTY, "X.", "Y.", "Z.", NASTY) for s in statuses]
    return Report(("./plugin", NASTY), "1.34", "none", (), (), tuple(results), 1.0)


def test_junit_is_well_formed_whatever_the_program_said():
    suite = ElementTree.fromstring(as_junit(report_of("pass", "warn", "fail", "skip")))[0]
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["4", "1", "1"]
    assert [[child.tag for child in case] for case in suite] == [
        [],
        ["system-out"],
        ["failure"],
        ["skipped"],
    ]
    assert suite[2][0].get("message") == r"<b>&\x00\x1b[2J\xff"


def test_json_has_the_verdict_and_each_result():
    document = as_json(report_of("pass", "fail"))
    assert not document["passed"]
    assert document["summary"] == {"pass": 1, "warn": 0, "fail": 1, "skip": 0}
    assert document["checks"][1]["detail"] == NASTY


def test_a_run_of_skips_has_not_passed():
    assert report_of("pass", "skip").passed
    assert not report_of("skip").passed
    with pytest.raises(AssertionError, match="no check ran: <b>"):
        report_of("skip").assert_passed()


def test_a_warning_counts_only_when_strict():
    report = report_of("pass", "warn")
    report.assert_passed()
    with pytest.raises(AssertionError, match=r"WARN a.warn: It works\nExpected: X.\nSeen: <b>"):
        report.assert_passed(strict=True)
