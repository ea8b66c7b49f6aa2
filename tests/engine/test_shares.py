"""Turns on a device, with made-up times."""

import collections

import pytest

from teletensor_service.engine.shares import Share, Turns


def run(turns, seconds_of, until, now=0.0):
    """Each waiter is a (share, number) that always has more work. Gives the time reached."""
    while now < until:
        share, _ = waiter = turns.pop()
        turns.charge(share, now, now := now + seconds_of[share])
        turns.add(share, waiter)
    return now


def waiting(sessions_of):
    turns = Turns()
    for share, count in sessions_of.items():
        for number in range(count):
            turns.add(share, (share, number))
    return turns


@pytest.mark.parametrize("weight", [1, 3, 0.1])
def test_shares_follow_weights_whatever_the_number_of_sessions_and_the_length_of_ops(weight):
    many, one = Share("many"), Share("one", weight=weight)
    run(waiting({many: 50, one: 1}), {many: 0.2, one: 0.003}, 100)
    assert one.seconds / many.seconds == pytest.approx(weight, rel=0.02)


def test_a_tenant_that_asks_for_little_goes_next():
    busy, light = Share("busy", weight=100), Share("light")
    turns, now = waiting({busy: 20}), 0.0
    for _ in range(100):
        now = run(turns, {busy: 0.005}, now + 0.02, now)
        turns.add(light, (light, 0))
        assert turns.pop() == (light, 0)
        turns.charge(light, now, now := now + 0.0001)


def test_neither_using_an_idle_device_nor_staying_away_is_held_over():
    early, late = Share("early"), Share("late")
    turns = waiting({early: 1})
    now = run(turns, {early: 10}, 1000)
    turns.add(late, (late, 0))
    before = early.seconds
    run(turns, {early: 0.005, late: 0.005}, now + 2, now)
    assert late.seconds == pytest.approx(early.seconds - before, abs=0.06)


def test_the_sessions_of_a_tenant_take_turns():
    share = Share("one")
    turns, served = waiting({share: 3}), collections.Counter()
    for _ in range(30):
        served[waiter := turns.pop()] += 1
        turns.add(share, waiter)
    assert list(served.values()) == [10] * 3
