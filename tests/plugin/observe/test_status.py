from nodeplug.errors import Reason
from nodeplug.plugin.observe.status import Status

FAILING = Reason("discovery", "no bus.", "load the module", "discovery is failing")


def test_a_reason_keeps_its_parts_and_reads_as_one_line():
    status = Status()
    assert [status.set("a", FAILING), status.set("a", FAILING)] == [True, False]
    assert (status.ready, status.reasons) == (False, [FAILING])
    assert status.reason == "discovery is failing: no bus. Fix: load the module"


def test_replacing_a_part_withdraws_its_reasons_and_no_others():
    status = Status()
    status.part("one").set("key", FAILING)
    old = status.part("two")
    old.set("key", Reason("starting", "starting"))
    assert [reason.kind for reason in status.reasons] == ["discovery", "starting"]
    status.part("two")
    old.set("late", Reason("stopping", "stopping"))
    assert status.reasons == [FAILING]
