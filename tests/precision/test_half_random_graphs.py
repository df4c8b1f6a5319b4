from collections import Counter

from half_random_graphs import check


def test_random_graphs_convert_and_keep_their_values():
    counts = sum(map(check, range(40)), Counter())
    assert counts["ran"] > 30 and counts["compared"] > 7
