"""The publisher's state, from every state and for every event."""

import functools
import itertools
import typing

from nodeplug.plugin.dra.slices.publisher import PublisherEvent, PublisherState, advance

EVENTS = typing.get_args(PublisherEvent)
STATES = [PublisherState(*flags) for flags in itertools.product([False, True], repeat=5)]
SETTLED = ("listing", "watching", "comparing", "complete")


def after(*events, start=None):
    return functools.reduce(advance, events, start or PublisherState())


def test_ready_takes_a_whole_pool_and_a_watch_since_the_last_list():
    for state in STATES:
        assert after(*SETTLED, start=state).ready
        assert after("listing", "comparing", "complete", "watching", start=state).ready
        assert not after("listing", "comparing", "complete", start=state).ready
        assert not after("listing", "watching", "comparing", start=state).ready
        assert not after(*SETTLED, "comparing", "incomplete", start=state).ready


def test_a_settled_publisher_owes_nothing():
    for state in STATES:
        settled = after(*SETTLED, start=state)
        assert (settled.must_list, settled.must_compare) == (False, False)


def test_only_a_comparison_that_begins_later_settles_a_change():
    for state, event in itertools.product(STATES, EVENTS):
        assert after("changed", event, start=state).must_compare == (event != "comparing")


def test_only_a_list_that_begins_later_settles_a_registration():
    for state, event in itertools.product(STATES, EVENTS):
        assert after("accepted", event, start=state).must_list == (event != "listing")


def test_a_refusal_stands_until_an_acceptance():
    for state, event in itertools.product(STATES, EVENTS):
        assert after("refused", event, start=state).refused == (event != "accepted")


def test_the_first_refusal_causes_work_and_its_repetitions_do_not():
    assert after(*SETTLED, "refused").must_compare
    withdrawn = after(*SETTLED, "refused", "comparing", "complete")
    assert advance(withdrawn, "refused") == withdrawn
