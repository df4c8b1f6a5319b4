"""LSTM, GRU and RNN in plainer forms, and as their cells."""

import numpy as np
import pytest
from lowering import assert_lowers, assert_stays, feeds_for, lacking, lowered
from models import parse, run
from onnx.reference import ReferenceEvaluator

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
LENGTHS = {"lengths": [4, 0, 2]}


def layer(op, direction="forward", attributes="", rest=", c, , h", sizes="t,b"):
    count, rows, batch = 2 if direction == "bidirectional" else 1, 3 * GATES[op], sizes.split(",")[1]
    state = f"float[{count},{batch},3]"
    names, outputs = ("y, last, cell", f", {state} cell") if op == "LSTM" else ("y, last", "")
    return f"""g (float[{sizes},2] x, {state} h, {state} m, int32[{batch}] lengths)
    => (float[l,{count},{batch},3] y, {state} last{outputs})
    <float[{count},{rows},2] w = random, float[{count},{rows},3] r = random, float[{count},{2 * rows}] c = random,
     float[{count},9] p = random, int32[3] full = {{4, 4, 4}}> {{
        {names} = {op}<hidden_size = 3, direction = "{direction}"{attributes}>(x, w, r{rest}) }}"""


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_directions_become_forward_layers(op, direction):
    counts = assert_lowers("lower_directions", layer(op, direction), f"{op}: with direction {direction}")
    assert counts[op] == (2 if direction == "bidirectional" else 1)


def test_a_reverse_layer_with_lengths():
    model = layer("GRU", "reverse", rest=", c, lengths, h", sizes="4,3")
    assert_lowers("lower_directions", model, "GRU: with direction reverse", feed=LENGTHS)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize(
    ("sizes", "lacks", "loop"), [("3,b", (), None), ("t,b", (), "Scan"), ("t,b", ["Scan"], "Loop")]
)
def test_cells(op, sizes, lacks, loop):
    counts = assert_lowers("lower_cells", layer(op, sizes=sizes), op, *lacks)
    assert {"Scan", "Loop"} & set(counts) == {loop} - {None}


@pytest.mark.parametrize(
    ("op", "attributes", "rest"),
    [
        ("LSTM", ", clip = 0.4", ", c, , h, m, p"),
        ("LSTM", ", input_forget = 1", ""),
        ("LSTM", ', activations = ["HardSigmoid", "Affine", "Softsign"], activation_alpha = [0.3, 0.7],'
         " activation_beta = [0.4, 0.1]", ", c"),
        ("GRU", ", linear_before_reset = 1, clip = 0.5", ", c, , h"),
        ("RNN", ', activations = ["ScaledTanh"], activation_alpha = [1.5], activation_beta = [0.5], clip = 1.0', ""),
    ],
)  # fmt: skip
def test_cells_with_attributes(op, attributes, rest):
    assert_lowers("lower_cells", layer(op, "forward", attributes, rest, "3,b"), op)


@pytest.mark.parametrize("op", GATES)
def test_cells_with_lengths_in_both_directions(op):
    model = layer(op, "bidirectional", rest=", c, lengths, h", sizes="t,3")
    assert_lowers("lower_cells", model, op, feed={"lengths": [3, 0, 2]})


def test_only_full_lengths_are_dropped():
    limit = "LSTM: with constant sequence_lens"
    assert_lowers("lower_full_lengths", layer("LSTM", rest=", c, full", sizes="4,3"), limit)
    assert_stays("lower_full_lengths", layer("LSTM", rest=", c, full", sizes="5,3"), limit)


def test_batch_first():
    model = parse("""g (float[b,t,2] x, float[b,1,3] h) => (float[b,t,1,3] y, float[b,1,3] last)
    <float[1,9,2] w = random, float[1,9,3] r = random> { y, last = GRU<hidden_size = 3, layout = 1>(x, w, r) }""")
    result, fired, left = lowered(model, lacking("GRU: with layout 1"))
    assert "lower_batch_first" in fired and not left
    feed = next(feeds_for(model, {}))
    for actual, expected in zip(run(result, feed).values(), ReferenceEvaluator(model).run(None, feed), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("activation", ["Affine", "Mish"])
def test_an_activation_of_uncertain_meaning_stays(activation):
    assert_stays("lower_cells", layer("RNN", attributes=f', activations = ["{activation}"]'), "RNN")
