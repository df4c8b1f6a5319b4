"""Each edit is sabotaged, by spoiling its result or a part of its implementation. Verification must catch that."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from onnxkit import edits
from onnxkit.graph import edges, tensors
from onnxkit.passes.edit import interface
from onnxkit.passes.edit.dynamic.batch import FreeBatch
from onnxkit.passes.edit.dynamic.lengths import FreeLengths

MODEL = """g (float[1,3,6,6] x, float[1,6,6] z, float[1,n] mask) => (float[1,6,6] y, float[1,6,6] h, float[1,n] m)
    <float[1,3,1,1] w = random, int64[3] t = {1,6,6}> {
    c = Conv(x, w) p = Reshape(c, t) s = Sub(p, z) ["act"] h = LeakyRelu(s) y = Tanh(h) m = Neg(mask) }"""


def node_of(model, op):
    return next(node for node in model.graph.all_nodes() if node.op_type == op)


def other_op(old, new):
    return lambda model: setattr(node_of(model, old), "op_type", new)


def other_attribute(op, attribute):
    return lambda model: node_of(model, op).attributes.add(attribute)


def other_constant(op, position, change):
    def spoil(model):
        value = node_of(model, op).inputs[position]
        value.const_value = tensors.from_array(
            change(value.const_value.numpy()).astype(value.const_value.numpy().dtype)
        )

    return spoil


def swapped_outputs(model):
    first, second = model.graph.outputs[:2]
    first.name, second.name = second.name, first.name
    model.graph.outputs[:2] = [second, first]


def other_size(model):
    model.graph.inputs[2].shape = ir.Shape([1, "other"])


def in_the_function(model):
    next(iter(model.functions.values())).graph[0].op_type = "Elu"


CASES = [
    ("--rename y=a", edits.Rename, swapped_outputs),
    ("--rename-dim n=length", edits.RenameDims, other_size),
    ("--set-input z=2", edits.SetInput, other_constant("Sub", 1, np.negative)),
    ("--add-outputs s", edits.AddOutputs, swapped_outputs),
    ("--drop-outputs m", edits.DropOutputs, other_op("Sub", "Add")),
    (
        "--io-type y=float16",
        edits.IoType,
        lambda model: edges.set_input(node_of(model, "Cast"), 0, model.graph.outputs[1]),
    ),
    ("--layout x=nhwc", edits.Layout, other_attribute("Transpose", ir.AttrInt64s("perm", [0, 3, 2, 1]))),
    ("--image-input x:std=0.2/0.3/0.4", edits.ImageInput, other_constant("Mul", 1, np.flip)),
    ("--image-input x:resize", edits.ImageInput, other_attribute("Resize", ir.AttrString("mode", "nearest"))),
    ("--image-input x:letterbox", edits.ImageInput, other_constant("Pad", 2, np.zeros_like)),
    ("--append y:softmax", edits.Append, other_attribute("Softmax", ir.AttrInt64("axis", 1))),
    ("--append y:sigmoid", edits.Append, other_op("Sigmoid", "Softsign")),
    ("--append y:argmax", edits.Append, other_op("ArgMax", "ArgMin")),
    ("--append y:topk=2", edits.Append, other_attribute("TopK", ir.AttrInt64("largest", 0))),
    ("--append y:l2norm", edits.Append, other_op("ReduceL2", "ReduceL1")),
    ("--append y:mean-pool=mask", edits.Append, other_op("Mul", "Add")),
    ("--append y:last-token=mask", edits.Append, other_attribute("ArgMax", ir.AttrInt64("select_last_index", 0))),
    (
        "--append y:nms:layout=rows,classes=1",
        edits.Append,
        other_attribute("NonMaxSuppression", ir.AttrInt64("center_point_box", 0)),
    ),
    ("--replace s:h=my.Act", edits.Replace, in_the_function),
    ("--remove act", edits.Remove, other_op("Tanh", "Sigmoid")),
    ("--set-attribute act:alpha=0.5", edits.SetAttribute, other_op("Sub", "Add")),
    ("--set-weight w=2", edits.SetWeight, other_constant("Conv", 1, np.negative)),
    ("--metadata a=b", edits.Metadata, other_op("Neg", "Abs")),
    ("--strip", edits.Strip, other_op("Neg", "Abs")),
    ("--outputs h,y", interface.Interface, swapped_outputs),
    ("--inputs s", interface.Interface, other_op("Tanh", "Sigmoid")),
    ("--dim n=4", interface.Interface, other_size),
    ("--dynamic [xz]:0=batch", edits.Dynamic, other_op("Tanh", "Sigmoid")),
]


@pytest.mark.parametrize(("line", "kind", "spoil"), CASES, ids=[case[0] for case in CASES])
def test_a_spoilt_edit_is_caught(line, kind, spoil, edit, monkeypatch):
    right = kind.run

    def wrong(self, model, context):
        model.doc_string = "to be stripped"
        outcome = right(self, model, context)
        spoil(model)
        return outcome

    edit(MODEL, *line.split())
    Path("out.onnx").unlink()
    monkeypatch.setattr(kind, "run", wrong)
    error = edit(MODEL, *line.split(), code=1).err
    assert "error: after " in error and "--strict" not in error and not Path("out.onnx").exists()


@pytest.mark.parametrize("flags", [["--dynamic", "x:0=batch"], ["--input-shape", "x:2,4"]])
def test_a_batch_that_is_only_relabelled_is_caught(flags, edit, monkeypatch):
    text = "g (float[1,4] x) => (float[1,4] y) <int64 z = {0}> { y = CumSum(x, z) }"
    monkeypatch.setattr(FreeBatch, "run", lambda self: {"y": 0})
    assert "rows of output 'y' differ" in edit(text, *flags, code=1).err


def test_a_length_that_is_only_relabelled_is_caught(edit, monkeypatch):
    monkeypatch.setattr(FreeLengths, "mend", lambda self, node: None)
    assert "does not run at" in edit(MODEL, "--dynamic", "x:2=height", code=1).err
