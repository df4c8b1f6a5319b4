import pytest
from lowering import assert_lowers, assert_stays

HARD_SWISH = "g (float[n,8] x) => (float[n,8] y) { y = HardSwish(x) }"


@pytest.mark.parametrize(
    ("lacks", "ops"),
    [
        (["HardSwish"], {"HardSigmoid", "Mul"}),
        (["HardSwish", "HardSigmoid"], {"Add", "Clip", "Mul"}),
        (["HardSwish", "HardSigmoid", "Clip"], {"Add", "Max", "Min", "Mul"}),
    ],
)
def test_lowerings_chain_until_all_is_legal_and_no_fusion_undoes_them(lacks, ops):
    assert set(assert_lowers("lower_hard_swish", HARD_SWISH, *lacks)) == ops


def test_a_chain_that_ends_in_an_illegal_node_changes_nothing():
    assert_stays("lower_hard_swish", HARD_SWISH, "*")


def test_a_limit_holds_only_against_nodes_with_its_traits():
    model = "g (float16[8] x, float[8] z) => (float16[8] y, float[8] w) { y = HardSwish(x)  w = HardSwish(z) }"
    assert assert_lowers("widen_half", model, "HardSwish: on float16", tolerance=1e-3)["Cast"] == 2


def test_nodes_in_a_body_are_lowered():
    model = """g (bool c, float[8] x) => (float[8] y) {
        y = If<then_branch = a () => (float[8] p) { p = HardSwish(x) },
               else_branch = b () => (float[8] q) { q = Neg(x) }>(c) }"""
    assert_lowers("lower_hard_swish", model, "HardSwish", feed={"c": True})
