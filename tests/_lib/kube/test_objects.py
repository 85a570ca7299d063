import pytest

from nodeplug._lib.kube.objects import allocation_results, at, current_pools, membership


def piece(driver, generation, count):
    pool = {"name": "node", "generation": generation, "resourceSliceCount": count}
    return {"spec": {"driver": driver, "pool": pool}}


@pytest.mark.parametrize(
    ("stated", "newest", "complete"),
    [
        ([(1, 2), (1, 2)], 1, True),
        ([(1, 2), (2, 1), (1, 2)], 2, True),
        ([(1, 1), (2, 2)], 2, False),
        ([(1, 2), (1, 3)], 1, False),
        ([(1, 1), (1, 1)], 1, False),
    ],
)
def test_a_pool_is_complete_if_all_of_its_newest_generation_is_there(stated, newest, complete):
    slices = [piece("a.example", *each) for each in stated]
    ours, other = current_pools([*slices, piece("b.example", 9, 1)], membership)
    assert (ours.generation, ours.complete) == (newest, complete)
    assert ours.slices == [s for s in slices if s["spec"]["pool"]["generation"] == newest]
    assert (other.driver, other.complete) == ("b.example", True)


def test_a_path_ends_at_what_is_missing_null_or_no_object():
    assert at({"a": {"b": 0}}, "a", "b") == 0
    assert [at({"a": value}, "a", "b") for value in ({}, None, "b", ["b"])] == [None] * 4
    assert allocation_results({"status": {"allocation": None}}) == []
