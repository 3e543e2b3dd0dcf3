"""The rule that `bench` and `build` share."""

from edgeuq.bench.choice import Offer, choose


def test_the_fastest_wins_unless_it_defers_over_five_points_more():
    offers = [Offer(0.15, 10), Offer(0.41, 1), Offer(0.19, 4), Offer(0.21, 2)]
    assert choose(offers, reference=0.15) == 2
    assert choose(offers, reference=0.17) == 3


def test_of_equal_times_the_cheapest_wins_and_then_the_first():
    assert choose([Offer(0.19, 1), Offer(0.15, 1.05)], 0.15) == 1
    assert choose([Offer(0.155, 1.05), Offer(0.15, 1)], 0.15) == 0
