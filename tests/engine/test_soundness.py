"""Models that tempt a wrong rewrite, written by design and at random."""

from pathlib import Path

import pytest
import random_graphs
import traps

FOLDER = Path(__file__).parents[2] / "fixtures" / "traps"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_trap(path, tmp_path):
    traps.run_trap(path, tmp_path)


@pytest.mark.parametrize("seed", [7033, 10807, 11047, 12088])
def test_random_graphs_with_rare_traits(seed):
    """Two related sizes that are both 0, and a rounding behind a call in a known branch."""
    assert random_graphs.check(seed)["graphs that ran"]


@pytest.mark.parametrize("first_seed", range(0, 100, 50))
def test_random_graphs(first_seed):
    ran = sum(random_graphs.check(seed)["graphs that ran"] for seed in range(first_seed, first_seed + 50))
    assert ran > 40
