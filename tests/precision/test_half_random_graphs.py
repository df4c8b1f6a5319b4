from half_random_graphs import check


def test_random_graphs_convert_pass_the_checker_and_run():
    assert sum(map(check, range(40))) > 30
