"""A merged decoder reads each weight once in each branch of an If."""

import numpy as np
import onnx
import pytest
from models import ops, parse

import onnxkit


def merged(then, otherwise, weights):
    return parse(f"""g (int64[n,m] ids, bool flag) => (float[n,m,k] y) <{weights}> {{
        y = If(flag) <then_branch = a () => (float[n,m,k] p) {{ {then.replace("#", "p")} }},
                      else_branch = b () => (float[n,m,k] q) {{ {otherwise.replace("#", "q")} }}> }}""")


def stored(result):
    return result.report.after.weight_bytes["float32"] // 4


def test_a_tied_table_is_stored_once():
    body = "#r = Gather(table, ids) #h = OP(#r) # = MatMul(#h, head)"
    model = merged(body.replace("OP", "Tanh"), body.replace("OP", "Sin"), "float unused = {0}")
    table = np.random.default_rng(0).standard_normal((4096, 128), np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(*it) for it in ((table, "table"), (table.T, "head")))
    assert stored(onnxkit.slim(model, strict=True)) == table.size


@pytest.mark.parametrize(("second", "products"), [("#x", 2), ("#other", 4)])
def test_projections_are_packed_only_where_both_branches_can_share_the_result(second, products):
    body = "#x = Gather(table, ids) #other = Sin(#x) #a = MatMul(#x, u) #b = MatMul(SECOND, v) # = Mul(#a, #b)"
    weights = "float[8,40] table = random, float[40,40] u = random, float[40,40] v = random"
    model = merged(body.replace("SECOND", "#x"), body.replace("SECOND", second).replace("Mul(#a", "Add(#a"), weights)
    result = onnxkit.slim(model, target="onnxruntime", strict=True)
    assert (ops(result)["MatMul"], stored(result)) == (products, 8 * 40 + 2 * 40 * 40)
