"""Seeded random graphs, made of the idioms that exporters write and that rules look for.

Each tensor carries its shape at three settings of the dynamic sizes, so that the ops chosen for it fit.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

OPSETS = (9, 10, 11, 12, 13, 14, 15, 17, 18, 20, 21, 23, 24)
_SETTINGS = {"N": (5, 7, 11), "M": (13, 17, 19)}
_FED_SIZES = (
    {"N": 5, "M": 3},
    {"N": 2, "M": 6},
    {"N": 1, "M": 1},
    {"N": 1, "M": 4},
    {"N": 0, "M": 2},
    {"N": 3, "M": 0},
)
_END = 2**63 - 1
_ONE = (1, 1, 1)


def run(model, feeds):
    """The outputs by name for each feed, or None where the model fails."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads, options.enable_mem_reuse = 4, 1, False
    failures = tuple(
        it
        for it in vars(onnxruntime.capi.onnxruntime_pybind11_state).values()
        if isinstance(it, type) and issubclass(it, Exception)
    )
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except failures:
        return [None] * len(feeds)

    def outputs(feed):
        try:
            return dict(zip((it.name for it in session.get_outputs()), session.run(None, feed), strict=True))
        except failures:
            return None

    return [outputs(feed) for feed in feeds]


@dataclass(frozen=True)
class Tensor:
    """A float tensor. Each size is a triple, and is static if its three numbers are equal."""

    name: str
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)

    def static(self, axis):
        size = self.shape[axis]
        return size[0] if len(set(size)) == 1 else None


def _fixed(size):
    return (size,) * 3


def _each(function, *sizes):
    return tuple(function(*numbers) for numbers in zip(*sizes, strict=True))


def _product(sizes):
    return _each(lambda *numbers: math.prod(numbers), _ONE, *sizes)


class Graph:
    def __init__(self, rng, opset, tensors, prefix="v"):
        self.rng, self.opset, self.tensors, self.prefix = rng, opset, list(tensors), prefix
        self.nodes, self.weights, self.count = [], [], 0
        self.functions = []

    def pick(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))] if options else None

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def fresh(self):
        self.count += 1
        return f"{self.prefix}{self.count}"

    def constant(self, data, dtype=np.int64):
        tensor = numpy_helper.from_array(np.asarray(data, dtype), self.fresh())
        if self.chance(0.2):
            self.nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            self.weights.append(tensor)
        return tensor.name

    def weight(self, *shape, low=-1):
        return self.constant(self.rng.uniform(low, 1.5, shape), np.float32)

    def number(self, *options):
        return self.constant(self.pick(options), np.float32)

    def op(self, op_type, *inputs, outputs=0, **attributes):
        """Keywords become attributes or constant inputs, as the opset has it."""
        schema, inputs = onnx.defs.get_schema(op_type, self.opset), [getattr(it, "name", it) for it in inputs]
        for index, formal in enumerate(schema.inputs):
            if formal.name in attributes:
                data = attributes.pop(formal.name)
                inputs += [""] * (index - len(inputs)) + [
                    self.constant(data, np.float32 if isinstance(data, float) else np.int64)
                ]
        names = [self.fresh() for _ in range(outputs or 1)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names if outputs else names[0]

    def axis(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.chance() else axis

    def size(self, x, axis):
        """One of x's sizes as a vector, measured as exporters do."""
        if x.static(axis) is not None and self.chance(0.7):
            return self.constant([x.static(axis)])
        if self.opset >= 15 and self.chance(0.3):
            return self.op("Shape", x, start=axis, end=axis + 1)
        if self.chance():
            return self.op("Slice", self.op("Shape", x), starts=[axis], ends=[axis + 1])
        return self.op("Unsqueeze", self.op("Gather", self.op("Shape", x), indices=self.axis(axis, x.rank)), axes=[0])

    def grow(self, steps):
        for _ in range(steps):
            x = self.tensors[-1] if self.chance(0.75) else self.pick(self.tensors)
            made = self.pick(IDIOMS)(self, x)
            if made is not None and made.rank <= 5 and _product(made.shape)[0] < 40_000:
                self.tensors.append(made)
        return self.tensors[-1]

    def like(self, x):
        """A tensor that broadcasts into x's shape."""
        fits = (
            it
            for it in self.tensors
            if it.rank <= x.rank and all(a in (b, _ONE) for a, b in zip(it.shape[::-1], x.shape[::-1], strict=False))
        )
        return self.pick(fits) or x


IDIOMS = []


def idiom(weight=1):
    return lambda function: IDIOMS.extend([function] * weight)


@idiom(2)
def _unary(g, x):
    return Tensor(
        g.op(g.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Neg", "Abs", "Identity", "Dropout", "Erf"]), x), x.shape
    )


@idiom(2)
def _binary(g, x):
    return Tensor(g.op(g.pick(["Add", "Sub", "Mul", "Max"]), *[x, g.like(x)][:: g.pick([1, -1])]), x.shape)


@idiom(4)
def _with_constant(g, x):
    op_type, shape = g.pick(["Add", "Sub", "Mul", "Mul", "Div"]), [1] * g.rng.integers(x.rank + 2)
    if shape and len(shape) <= x.rank and g.chance():
        axis = g.rng.integers(len(shape))
        shape[axis] = x.static(axis - len(shape)) or 1
    fill = g.pick([None, None, 1, 2, 0.5] + [0] * (op_type != "Div"))
    constant = g.weight(*shape, low=0.5) if fill is None else g.constant(np.full(shape, fill), np.float32)
    operands = [constant, x] if op_type != "Div" and g.chance(0.3) else [x, constant]
    return Tensor(g.op(op_type, *operands), (_ONE,) * (len(shape) - x.rank) + x.shape)


@idiom()
def _clip(g, x):
    bounds = {
        name: float(g.pick(options))
        for name, options in (("min", [-1, 0, 0.5]), ("max", [0.25, 1, 6]))
        if g.chance(0.8)
    }
    return Tensor(g.op("Clip", x, **bounds), x.shape)


@idiom(4)
def _transpose(g, x):
    perm = g.rng.permutation(x.rank).tolist()
    if x.rank and g.chance(0.2):
        return Tensor(g.op("Transpose", x), x.shape[::-1])
    return Tensor(g.op("Transpose", x, perm=perm), tuple(x.shape[axis] for axis in perm)) if x.rank else None


@idiom(2)
def _there_and_back(g, x):
    perm = g.rng.permutation(x.rank).tolist()
    if not x.rank:
        return None
    g.tensors.append(inner := Tensor(g.op("Transpose", x, perm=perm), tuple(x.shape[axis] for axis in perm)))
    for _ in range(g.rng.integers(3)):
        inner = g.pick(IDIOMS)(g, inner) or inner
    back = np.argsort(perm).tolist()
    return (
        Tensor(g.op("Transpose", inner, perm=back), tuple(inner.shape[axis] for axis in back))
        if inner.rank == x.rank
        else inner
    )


@idiom(5)
def _reshape(g, x):
    parts, axis = [], 0
    while axis < x.rank:
        size = x.static(axis)
        if axis + 1 < x.rank and g.chance(0.3):
            parts.append((_product(x.shape[axis : axis + 2]), g.op("Mul", g.size(x, axis), g.size(x, axis + 1))))
            axis += 1
        elif size and size % 2 == 0 and g.chance(0.4):
            parts += [(_fixed(it), g.constant([it])) for it in [2, size // 2][:: g.pick([1, -1])]]
        else:
            parts.append((x.shape[axis], g.constant([0]) if len(parts) == axis and g.chance(0.2) else g.size(x, axis)))
        axis += 1
    if not parts or g.chance(0.2):
        parts.append((_ONE, g.constant([1])))
    if g.chance(0.15):
        parts.reverse()
    entries = [entry for _, entry in parts]
    if is_inferred := g.chance(0.3):
        entries[g.rng.integers(len(entries))] = g.constant([-1])
    allow = {"allowzero": 1} if g.opset >= 14 and not is_inferred and g.chance(0.3) else {}
    return Tensor(g.op("Reshape", x, g.op("Concat", *entries, axis=0), **allow), tuple(size for size, _ in parts))


@idiom(3)
def _unit_axes(g, x):
    axis = int(g.rng.integers(x.rank + 1))
    if (ones := [it for it in range(x.rank) if x.static(it) == 1]) and g.chance(0.6):
        axis = g.pick(ones)
        return Tensor(g.op("Squeeze", x, axes=[g.axis(axis, x.rank)]), x.shape[:axis] + x.shape[axis + 1 :])
    if x.rank and g.chance(0.3):
        return Tensor(g.op("Flatten", x, axis=axis), (_product(x.shape[:axis]), _product(x.shape[axis:])))
    return Tensor(g.op("Unsqueeze", x, axes=[g.axis(axis, x.rank + 1)]), (*x.shape[:axis], _ONE, *x.shape[axis:]))


def _along(x, axis, size):
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


@idiom(4)
def _slice(g, x):
    if not x.rank:
        return None
    axis, step = int(g.rng.integers(x.rank)), g.pick([1, 1, 1, 2, -1, -2]) if g.opset >= 10 else 1
    start, end = (
        (g.pick([0, 0, 1, 2, -1, -3]), g.pick([_END, _END, 1, 3, -1, 100]))
        if step > 0
        else (g.pick([-1, -2, 2]), g.pick([-_END, 0, -4]))
    )
    if step == 1 and g.opset >= 10 and g.chance(0.2):
        other = g.pick(it for it in g.tensors if it.rank)
        size = _each(min, x.shape[axis], other.shape[0])
        return Tensor(g.op("Slice", x, g.constant([0]), g.size(other, 0), axes=[axis]), _along(x, axis, size))
    name = g.op(
        "Slice", x, starts=[start], ends=[end], axes=[g.axis(axis, x.rank)], **({"steps": [step]} if step != 1 else {})
    )
    size = _each(lambda size: len(range(size)[start:end:step]), x.shape[axis])
    return Tensor(name, _along(x, axis, size)) if min(size) else None


@idiom(3)
def _cut_and_join(g, x):
    if (axis := g.pick(it for it in range(x.rank) if (x.static(it) or 0) > 1)) is None:
        return None
    cut, size, spelled = int(g.rng.integers(1, x.static(axis))), x.static(axis), g.axis(axis, x.rank)
    if g.chance():
        names = g.op("Split", x, axis=spelled, split=[cut, size - cut], outputs=2)
    elif g.opset >= 11 and g.chance():
        sequence = g.op("SplitToSequence", x, split=[cut, size - cut], axis=spelled)
        names = [g.op("SequenceAt", sequence, position=position) for position in (0, -1)]
    else:
        names = [g.op("Slice", x, starts=[start], ends=[end], axes=[axis]) for start, end in ((0, cut), (cut, _END))]
    g.tensors += [
        Tensor(name, _along(x, axis, _fixed(length))) for name, length in zip(names, (cut, size - cut), strict=True)
    ]
    names[0] = g.op("Neg", names[0]) if g.chance(0.3) else names[0]
    return Tensor(g.op("Concat", *names[:: g.pick([1, 1, -1])], axis=g.axis(axis, x.rank)), x.shape)


@idiom(2)
def _concat(g, x):
    if not x.rank:
        return None
    axis = int(g.rng.integers(x.rank))
    other = g.pick(it for it in [x, *g.tensors] if it.rank == x.rank and _along(it, axis, 0) == _along(x, axis, 0))
    return Tensor(
        g.op("Concat", x, other, axis=g.axis(axis, x.rank)),
        _along(x, axis, _each(int.__add__, x.shape[axis], other.shape[axis])),
    )


@idiom(2)
def _gather(g, x):
    if (axis := g.pick(it for it in range(x.rank) if x.static(it))) is None:
        return None
    size = x.static(axis)
    if size <= 3 and g.chance():
        picked = [g.op("Gather", x, indices=index, axis=axis) for index in range(size)]
        return Tensor(g.op("Sum", *picked), x.shape[:axis] + x.shape[axis + 1 :])
    indices = g.pick([list(range(size)), [size - 1], g.rng.integers(size, size=2).tolist()])
    return Tensor(g.op("Gather", x, indices=indices, axis=axis), _along(x, axis, _fixed(len(indices))))


@idiom(2)
def _repeat(g, x):
    if not x.rank:
        return None
    small, target = g.like(x), g.op("Shape", x)
    if g.chance(0.3):
        fill = numpy_helper.from_array(np.array([g.pick([0, 1, 2])], np.float32))
        return Tensor(g.op(g.pick(["Add", "Mul"]), g.op("ConstantOfShape", target, value=fill), small), x.shape)
    if g.chance(0.3):
        counts = g.rng.integers(1, 3, x.rank).tolist()
        return Tensor(
            g.op("Tile", x, repeats=counts),
            tuple(_product([size, _fixed(n)]) for size, n in zip(x.shape, counts, strict=True)),
        )
    if g.opset >= 11 and g.chance():  # how torch writes an expand with -1
        ones = g.constant([1] * x.rank)
        target = g.op("Where", g.op("Equal", target, g.op("Mul", ones, g.constant(-1))), ones, target)
    return Tensor(g.op("Expand", small, target), x.shape)


@idiom(2)
def _reduce(g, x):
    if not x.rank:
        return None
    axis, keep = int(g.rng.integers(x.rank)), g.chance(0.7)
    if g.chance(0.3):
        return Tensor(g.op("Softmax", x, axis=g.axis(axis, x.rank)), x.shape)
    name = g.op(g.pick(["ReduceSum", "ReduceMean", "ReduceMax"]), x, axes=[g.axis(axis, x.rank)], keepdims=int(keep))
    return Tensor(name, _along(x, axis, _ONE) if keep else x.shape[:axis] + x.shape[axis + 1 :])


@idiom(3)
def _dense(g, x):
    if not x.rank or not (depth := x.static(-1)):
        return None
    width = g.pick([1, 2, 4])
    if x.rank == 2 and g.chance():
        flip = g.chance()
        weight = g.weight(*[depth, width][:: -1 if flip else 1])
        name = g.op(
            "Gemm",
            x,
            weight,
            g.weight(*g.pick([(width,), (1, width), ()])),
            transB=int(flip),
            alpha=g.pick([1.0, 0.5]),
            beta=g.pick([1.0, 2.0]),
        )
    else:
        name = g.op("MatMul", x, g.op("Transpose", g.weight(width, depth)) if g.chance(0.3) else g.weight(depth, width))
        name = g.op("Add", name, g.weight(width)) if g.chance() else name
    return Tensor(name, _along(x, x.rank - 1, _fixed(width)))


@idiom(3)
def _convolve(g, x):
    if x.rank not in (3, 4) or not (channels := x.static(1)):
        return None
    spatial, name, sizes = x.rank - 2, x, x.shape[2:]
    if g.chance():
        before, after = g.rng.integers(0, 2, (2, spatial)).tolist()
        name = g.op("Pad", x, pads=[0, 0, *before, 0, 0, *after], **({"mode": "edge"} if g.chance(0.2) else {}))
        sizes = [_each(int.__add__, size, _fixed(a + b)) for size, a, b in zip(sizes, before, after, strict=True)]
    kernel, stride, pad, kind = (
        g.pick([1, 2, 3]),
        g.pick([1, 2]),
        g.pick([0, 0, 1]),
        g.pick(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    )
    settings, groups = (
        {
            "kernel_shape": [kernel] * spatial,
            "strides": [stride] * spatial,
            "pads": [min(pad, kernel - 1)] * 2 * spatial,
        },
        g.pick([1, channels]),
    )
    room = 2 * settings["pads"][0] - kernel
    sizes = [
        _each(
            (lambda n: (n - 1) * stride - room) if kind == "ConvTranspose" else (lambda n: (n + room) // stride + 1),
            size,
        )
        for size in sizes
    ]
    if min(map(min, sizes)) < 1:
        return None
    if "Pool" in kind:
        return Tensor(g.op(kind, name, **settings), (*x.shape[:2], *sizes))
    weight = g.weight(*((2 * groups, channels // groups) if kind == "Conv" else (channels, 2)), *[kernel] * spatial)
    name = g.op(kind, name, weight, *[g.weight(2 * groups)] * g.chance(), group=groups, **settings)
    return Tensor(name, (x.shape[0], _fixed(2 * groups), *sizes))


@idiom(2)
def _batch_norm(g, x):
    if x.rank < 2 or not (channels := x.static(1)):
        return None
    return Tensor(g.op("BatchNormalization", x, *(g.weight(channels, low=0.5) for _ in range(4))), x.shape)


@idiom()
def _layer_norm(g, x):
    if not x.rank or (x.static(-1) or 0) < 2:
        return None
    axes = [x.rank - 1 if g.chance(0.8) else 0]
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes=axes)) if g.chance() else x
    root = g.op("Sqrt", g.op("Add", g.op("ReduceMean", g.op("Pow", centred, g.number(2)), axes=axes), g.number(0.1)))
    return Tensor(g.op("Div", centred, root) if g.chance() else g.op("Mul", centred, g.op("Reciprocal", root)), x.shape)


@idiom(2)
def _attend(g, x):
    if not 2 <= x.rank <= 4 or not x.static(-1):
        return None
    keys = g.op("Transpose", g.op("Tanh", x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = g.op("Mul", g.op("MatMul", g.op("Sigmoid", x), keys), g.number(0.5, 1))
    if g.opset >= 11 and g.chance(0.7):
        steps = g.op("Range", g.constant(0), g.op("Squeeze", g.size(x, x.rank - 2), axes=[0]), g.constant(1))
        seen = g.op(
            g.pick(["Less", "Greater"]),
            steps,
            g.op("Add", g.op("Unsqueeze", steps, axes=[1]), g.constant(g.pick([0, 1]))),
        )
        hidden = g.number(-1e9, np.finfo(np.float32).min)
        scores = (
            g.op("Where", seen, scores, hidden)
            if g.chance()
            else g.op("Add", scores, g.op("Where", seen, g.number(0), g.number(-30, np.finfo(np.float32).min)))
        )
    return Tensor(g.op("MatMul", g.op("Softmax", scores, axis=x.rank - 1), x), x.shape)


@idiom(2)
def _choose(g, x):
    # Both sides are inputs or constants, so that rounding cannot flip the choice.
    source = g.pick(it for it in g.tensors[:2] if it.shape == x.shape)
    if source is None:
        return None
    flag = g.op(g.pick(["Less", "Greater"]), source, g.number(0, 0.5))
    for _ in range(g.rng.integers(3)):
        flag = (
            g.op("Not", flag)
            if g.chance()
            else g.op("Cast", g.op("Cast", flag, to=g.pick([1, 6, 7])), to=TensorProto.BOOL)
        )
    return Tensor(
        g.op("Where", flag, x, g.op("Where", flag, g.like(x), g.number(0, 3)) if g.chance() else g.like(x)), x.shape
    )


@idiom()
def _cast(g, x):
    return Tensor(
        g.op("Cast", g.op("Cast", x, to=g.pick([TensorProto.DOUBLE, TensorProto.FLOAT])), to=TensorProto.FLOAT), x.shape
    )


def _size_formula(g, x):
    name = g.size(x, int(g.rng.integers(x.rank)))
    for _ in range(g.rng.integers(1, 4)):
        op_type = g.pick(["Add", "Sub", "Mul", "Div"] + ["Mod"] * (g.opset >= 10) + ["Min", "Max"] * (g.opset >= 12))
        divides = op_type in ("Div", "Mod")
        name = g.op(op_type, name, g.constant([g.pick([1, 2, 3, -2])]) if divides or g.chance() else g.size(x, 0))
    return name


@idiom(2)
def _use_size(g, x):
    if not x.rank:
        return None
    number = g.op("Cast", g.op("Squeeze", _size_formula(g, x), axes=[0]), to=TensorProto.FLOAT)
    return Tensor(g.op("Add", x, g.op("Sin", number)), x.shape)


def _body(g, x, inputs=(), first_outputs=()):
    inner = Graph(g.rng, g.opset, [*g.tensors, x], g.fresh() + "_")
    inner.functions = g.functions
    inner.grow(g.rng.integers(4))
    result = inner.op("Identity", [it for it in inner.tensors if it.shape == x.shape][-1])
    outputs = [
        helper.make_tensor_value_info(inner.op("Identity", name), TensorProto.BOOL, []) for name in first_outputs
    ]
    return helper.make_graph(
        inner.nodes,
        inner.prefix,
        inputs,
        [*outputs, helper.make_tensor_value_info(result, TensorProto.FLOAT, None)],
        inner.weights,
    )


@idiom(2)
def _branch(g, x):
    if not x.rank or len(g.prefix) > 8:
        return None
    if g.chance():
        condition = g.op(g.pick(["Less", "Greater", "Equal"]), _size_formula(g, x), g.constant([g.pick([-1, 0, 1, 4])]))
        return Tensor(g.op("If", condition, then_branch=_body(g, x), else_branch=_body(g, x)), x.shape)
    counter, going, state = g.fresh(), g.fresh(), g.fresh()
    types = ((counter, TensorProto.INT64, []), (going, TensorProto.BOOL, []), (state, TensorProto.FLOAT, None))
    body = _body(g, Tensor(state, x.shape), [helper.make_tensor_value_info(*it) for it in types], [going])
    return Tensor(g.op("Loop", g.constant(g.pick([0, 1, 2])), g.constant(True, bool), x, body=body), x.shape)


@idiom(2)
def _untaken_branch(g, x):
    """Its sizes are impossible, which shows only once they are folded."""
    if not x.rank or len(g.prefix) > 8 or g.opset < 11:
        return None
    count = g.op("Shape", g.op("Concat", g.weight(50), g.weight(47), axis=0))
    inner = Graph(g.rng, g.opset, [], g.fresh() + "_")
    small, minus = inner.weight(3), inner.op("Neg", count)
    failing = g.pick(
        [
            lambda: inner.op("TopK", small, count, outputs=2)[0],
            lambda: inner.op("ConstantOfShape", minus),
            lambda: inner.op("Reshape", small, count),
            lambda: inner.op("Reshape", small, minus),
            lambda: inner.op("Expand", small, count),
            lambda: inner.op("Tile", small, minus),
            lambda: inner.op("Gather", small, count),
            lambda: inner.op("Add", small, inner.op("ConstantOfShape", count)),
            lambda: inner.op("MatMul", small, inner.op("ConstantOfShape", count)),
            lambda: inner.op("Pad", small, inner.op("Concat", minus, minus, axis=0)),
            lambda: inner.op("Slice", small, minus, count, count),
            lambda: inner.op("CumSum", small, inner.op("Squeeze", count)),
        ]
    )()
    result = inner.op("Add", x, inner.op("ReduceMax", failing, keepdims=0))
    outputs = [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)]
    never = g.op("Greater", g.op("ReduceSum", g.op("Sin", "y"), keepdims=0), g.number(1e6))
    untaken = helper.make_graph(inner.nodes, inner.prefix, [], outputs, inner.weights)
    return Tensor(g.op("If", never, then_branch=untaken, else_branch=_body(g, x)), x.shape)


@idiom(2)
def _rounding_after_scales(g, x):
    """Whole numbers from an input, so that the scaled ones land exactly on the steps of the rounding."""
    source = g.pick(it for it in g.tensors[:2] if it.shape == x.shape)
    if source is None:
        return None
    divisor = g.pick([3, 7, 9, 41, 49])
    name = g.op("Mul", g.op("Floor", g.op("Mul", source, g.number(20))), g.number(divisor))
    name = g.op("Div", g.op("Abs", name), g.number(divisor))
    for _ in range(g.rng.integers(1, 4)):
        if (depth := x.rank and x.static(-1)) and g.chance(0.3):
            name = g.op("MatMul", name, g.constant(np.ones((depth, depth)), np.float32))
        elif g.chance():
            name = g.op(g.pick(["Mul", "Mul", "Add"]), name, g.number(2, 3, 5))
        else:
            name = g.op(g.pick(["Relu", "Abs", "Neg", "Identity"]), name)
    if g.chance(0.3):
        name = _call(g, name, lambda inner, u, o: inner.op("Floor", u), "")
    elif g.chance():
        name = g.op(g.pick(["Floor", "Ceil"]), name)
    else:
        name = g.op("Cast", name, to=TensorProto.INT32) if g.chance() else g.op("Less", name, g.number(6, 30))
        name = g.op("Cast", name, to=TensorProto.FLOAT)
    return Tensor(g.op("Add", x, g.op("Sin", name)), x.shape)


def _call(g, x, build, *optional):
    """Defines a function of `u` and the optional `o`, and calls it once for each of `optional`."""
    inner = Graph(g.rng, g.opset, [], "f")
    result = build(inner, "u", "o")
    nodes = [helper.make_node("Constant", [], [it.name], value=it) for it in inner.weights] + inner.nodes
    imports = [helper.make_opsetid("", g.opset)]
    g.functions.append(helper.make_function("local", op_type := g.fresh(), ["u", "o"], [result], nodes, imports))
    for given in optional:
        g.nodes.append(helper.make_node(op_type, [x, given] if given else [x], [g.fresh()], domain="local"))
        x = g.nodes[-1].output[0]
    return x


@idiom(2)
def _omitted_input(g, x):
    options = []
    if g.opset >= 11:
        options.append((lambda inner, u, o: inner.op("Clip", u, o), lambda: g.number(-0.5, 0)))
    if g.opset >= 13 and x.rank and (size := x.static(0)) and size % 2 == 0:

        def swap_parts(inner, u, o):
            return inner.op("Concat", *inner.op("Split", u, o, outputs=2)[::-1], axis=0)

        options += [(swap_parts, lambda: g.constant([1, size - 1]))] * (g.opset < 18)
    if g.opset >= 13:

        def add_sum(inner, u, o):
            return inner.op("Add", u, inner.op("ReduceSum", inner.op("Tanh", u), o))

        options += [(add_sum, lambda: g.constant([0]))] * bool(x.rank)
    if not options:
        return None
    build, given = g.pick(options)
    return Tensor(_call(g, x.name, build, *["", given()][:: g.pick([1, -1])]), x.shape)


@idiom()
def _resize(g, x):
    if x.rank != 4 or g.opset != 10:
        return None
    scales = [1, 1, g.pick([1.1, 2, 0.6, 1]), g.pick([0.5, 0.6, 1.05, 2])]
    shape = tuple(_each(lambda n, k=k: int(n * np.float32(k)), size) for size, k in zip(x.shape, scales, strict=True))
    return Tensor(g.op("Resize", x, g.constant(scales, np.float32)), shape) if min(map(min, shape)) else None


def generate(seed):
    """A model, and feeds of which it may reject some."""
    rng = np.random.default_rng(seed)
    g = Graph(rng, OPSETS[seed % len(OPSETS)], [])
    declared = {"x": [g.pick(["N", "N", "M", 1, 2, 3, 4, 6]) for _ in range(rng.integers(1, 5))]}
    declared["y"] = [size if g.chance(0.7) else 1 for size in declared["x"]][rng.integers(2) :]
    g.tensors = [
        Tensor(name, tuple(_SETTINGS.get(size) or _fixed(size) for size in sizes)) for name, sizes in declared.items()
    ][::-1]
    last = g.grow(rng.integers(3, 16))
    results = dict.fromkeys([last, *(it for it in g.tensors[2:] if g.chance(0.1))])
    names = {g.op("Identity", it) if g.chance(0.2) else it.name: it.rank for it in results}
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes) for name, sizes in declared.items()]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank) for name, rank in names.items()]
    graph = helper.make_graph(g.nodes, f"seed {seed}", inputs, outputs, g.weights)
    imports = [helper.make_opsetid("", g.opset), *[helper.make_opsetid("local", 1)] * bool(g.functions)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10, functions=g.functions)
    feeds = [
        {
            name: np.asarray(rng.standard_normal([sizes.get(it, it) for it in shape]), np.float32)
            for name, shape in declared.items()
        }
        for sizes in _FED_SIZES
    ]
    return model, feeds
