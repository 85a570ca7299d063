from nodeplug._lib.host.backoff import Backoff


def test_without_jitter_pauses_double_up_to_the_last():
    backoff = Backoff(first=1, last=5, jitter=False)
    assert [backoff.pause() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert (backoff.upcoming, backoff.pause(retry_after=10)) == (1, 11)


def test_jitter_spreads_a_pause_by_half():
    pauses = {Backoff(first=2, last=2).pause() for _ in range(50)}
    assert 1 <= min(pauses) < max(pauses) <= 3
