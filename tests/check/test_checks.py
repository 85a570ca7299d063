import re

import pytest

from nodeplug.check.checks import CHECKS, select
from nodeplug.check.errors import UsageError
from tools.generate import checks_page


def test_the_page_is_current():
    assert checks_page.PAGE.read_text() == checks_page.render(), "run `make docs`"


def test_each_check_is_described_and_builds_only_on_earlier_ones():
    earlier = set()
    for check in CHECKS:
        assert re.fullmatch(r"[a-z-]+\.[a-z-]+", check.id) and check.id not in earlier
        assert all(text.endswith(".") for text in (check.expected, check.why, check.fix))
        assert set(check.needs) <= earlier, check.id
        earlier.add(check.id)


@pytest.mark.parametrize(
    ("only", "skip", "selected"),
    [
        (["stop"], [], ["stop.sigterm", "stop.removes-sockets"]),
        (["stop"], ["*.sigterm"], ["stop.removes-sockets"]),
        (["socket.lost, grpc.ping,"], [], ["grpc.ping", "socket.lost"]),
        (["dra.prepare", "dra.prepare"], [], ["dra.prepare"]),
    ],
)
def test_selection(only, skip, selected):
    assert [check.id for check in select(only, skip)] == selected


def test_a_misspelt_id_gets_a_suggestion():
    with pytest.raises(UsageError, match=r"did you mean stop\.sigterm"):
        select([], ["stop.sigtrem"])
