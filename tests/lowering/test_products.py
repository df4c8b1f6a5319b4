import numpy as np
import pytest
from lowering import assert_lowers, assert_stays, feeds_for, lacking, lowered
from models import parse
from one_node import ints, model_of
from onnx.reference import ReferenceEvaluator


@pytest.mark.parametrize("attributes", ["alpha=0.5, beta=2.0", "transA=1, alpha=-3.0", "transB=1, beta=0.0"])
def test_gemm(attributes):
    model = model_of("float[3,3] x", f"y = Gemm<{attributes}>(x, w, c)", "float[3,3] w = random, float[3] c = random")
    assert_lowers("lower_gemm", model, "Gemm")


@pytest.mark.parametrize(
    ("name", "left", "right", "limits"),
    [
        ("lower_vector_product", "k", "k", ["with A of 1 axis"]),
        ("lower_vector_product", "k", "2,k,n", ["with A of 1 axis"]),
        ("lower_vector_product", "2,n,k", "k", ["with B of 1 axis"]),
        ("lower_batched_product", "2,n,3,k", "k,2", ["on 4 axes"]),
        ("lower_batched_product", "2,1,3,k", "n,k,2", ["on 4 axes"]),
        ("lower_batched_product", "3,k", "2,n,k,2", ["on 4 axes"]),
        ("lower_product_to_gemm", "n,k", "k,m", [""]),
        ("lower_product_to_sum", "2,3,4", "2,4,5", [""]),
    ],
)
def test_matmul(name, left, right, limits):
    model = model_of(f"float[{left}] x, float[{right}] z", "y = MatMul(x, z)")
    assert_lowers(name, model, *(f"MatMul: {limit}" for limit in limits))


def test_a_product_of_dynamic_size_is_not_spread_out():
    assert_stays("lower_product_to_sum", model_of("float[2,n,n] x", "y = MatMul(x, x)"), "MatMul")


@pytest.mark.parametrize(("shape", "is_transposed"), [("2,3,4", 0), ("2,4,3", 1)])
def test_grouped_product(shape, is_transposed):
    """onnxruntime does not load this opset."""
    ports, weights = "float[n,3] x, int64[n,2] i", f"float[{shape}] w = random, float[2,4] c = random"
    body = f"y = GroupedMatMul<transB={is_transposed}>(x, w, i, c)"
    model = parse(f"g ({ports}) => (float[n,2,4] y) <{weights}> {{ {body} }}", 29)
    result, _, left = lowered(model, lacking("GroupedMatMul"))
    feed = next(feeds_for(model, {}))
    assert not left
    np.testing.assert_allclose(*(ReferenceEvaluator(each).run(None, feed) for each in (result, model)), atol=1e-5)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", "n,2,k n,k,3"),
        ("bhqd,bkhd->bqhk", "n,2,q,4 n,k,2,4"),
        ("abc,cde->adbe", "n,2,3 3,m,2"),
        ("ij,jk", "2,3 3,4"),
        ("ba", "2,3"),
        ("i,i", "n n"),
        ("i,j->ji", "n m"),
        ("ij->", "n,3"),
        ("...ii->...i", "2,n,n"),
        ("iji,j", "3,2,3 2"),
        ("...ij,...jk->...ik", "n,1,2,3 n,4,3,2"),
        ("ij,jk,kl->li", "2,n n,3 3,4"),
        ("ij,ij,j->i", "2,3 2,3 3"),
        ("ij,jk->ik", "2,1 3,4"),
        ("ij,ij->ij", "1,3 2,1"),
        ("ijx,jk->k", "2,3,4 3,n"),
    ],
)
def test_einsum(equation, shapes):
    names = "abc"[: len(shapes.split())]
    ports = ", ".join(f"float[{shape}] {name}" for shape, name in zip(shapes.split(), names, strict=True))
    assert_lowers("lower_einsum", model_of(ports, f'y = Einsum<equation="{equation}">({", ".join(names)})'), "Einsum")


@pytest.mark.parametrize(
    ("shape", "call", "opset"),
    [
        ("n,6,1", "DFT(x)", 20),
        ("n,5,3,2", "DFT(x)", 20),
        ("n,5,3,2", "DFT<inverse=1>(x)", 17),
        ("n,6,3,1", "DFT<onesided=1>(x, length, axis)", 20),
        ("2,n,2", "DFT(x, length)", 20),
        ("n,3,2", "DFT<inverse=1, onesided=1>(x)", 20),
        ("n,3,2", "DFT<inverse=1, onesided=1>(x, length)", 20),
    ],
)
def test_dft(shape, call, opset):
    model = model_of(f"float[{shape}] x", f"y = {call}", "int64 length = {5}, int64 axis = {1}", opset)
    assert_lowers("lower_dft", model, "DFT")


@pytest.mark.parametrize("length", ["n", "16384"])
def test_a_dft_without_a_small_matrix_stays(length):
    assert_stays("lower_dft", model_of(f"float[1,{length},1] x", "y = DFT(x)"), "DFT")


@pytest.mark.parametrize(
    ("ports", "call"),
    [
        ("float[n,20,1] x", "STFT(x, step, window)"),
        ("float[1,20,1] x", 'STFT(x, step, "", length)'),
        ("float[1,20,2] x", "STFT<onesided=0>(x, step, window, length)"),
        ("float[1,20,1] x, float[6] own", "STFT<onesided=0>(x, step, own)"),
    ],
)
def test_stft(ports, call):
    model = model_of(ports, f"y = {call}", "int64 step = {3}, int64 length = {8}, float[8] window = random")
    assert_lowers("lower_stft", model, "STFT")


def top_k(attributes, count, shape="4,n,3"):
    return model_of(f"float[{shape}] x", f"y, i = TopK<{attributes}>(x, k)", ints("k", count), outputs="y, i")


@pytest.mark.parametrize("attributes", ["axis=1", "axis=0, largest=0"])
def test_top_k(attributes):
    assert_lowers("lower_top_k_to_arg_max", top_k(attributes, 1), "TopK")
    assert_lowers("lower_top_k_to_arg_max", top_k(attributes, 3), "TopK")


def test_the_smallest_are_the_largest_negated():
    assert_lowers("lower_top_k_to_plain", top_k("axis=2, largest=0", 2), "TopK: with largest 0")


def test_top_k_takes_ties_and_masked_elements_once_each():
    feed = {"x": [-np.inf, 1, -np.inf, 1, -np.inf]}
    assert_lowers("lower_top_k_to_arg_max", top_k("axis=0", 4, "5"), "TopK", feed=feed)


def test_a_large_top_k_stays():
    assert_stays("lower_top_k_to_arg_max", top_k("axis=0", 17, "20"), "TopK")


def test_centred_boxes():
    body = "a = Abs(boxes)  y = NonMaxSuppression<center_point_box=1>(a, scores, most, overlap)"
    model = model_of("float[1,20,4] boxes, float[1,2,20] scores", body, f"{ints('most', 9)}, float overlap = {{0.1}}")
    assert_lowers("lower_centred_boxes", model, "NonMaxSuppression: with center_point_box 1")
