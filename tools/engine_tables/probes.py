"""Models of one node: the standard's own cases, those of `written.py`, and copies that differ in one trait."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from written import written_models

import onnxkit
from onnxkit.errors import OptionError
from onnxkit.graph import schemas, traits
from onnxkit.passes.opset import convert_opset
from onnxkit.shapes.facts import Facts
from onnxkit.targets.kinds import Kind, kind_of
from onnxkit.targets.releases import installed

_TYPES = (np.float32, np.float16, np.float64, np.int32, np.int64, np.int8, np.uint8, np.bool_)
_USUAL_OPSET = 13
_LEFT_OUT = ("expanded", "training", "empty", "_zero_dim", "allowzero")
_ON_ANY_RANK = traits.UNARY_OPS | traits.BROADCAST_OPS | {"Clip", "Identity"}


@dataclass(frozen=True, eq=False)
class Probe:
    model: onnx.ModelProto
    feed: dict[str, np.ndarray]

    @property
    def opset(self) -> int:
        return next(entry.version for entry in self.model.opset_import if not entry.domain)

    @cached_property
    def kinds(self) -> tuple[Kind, ...]:
        graph = onnxkit.load(self.model).graph
        facts = Facts(graph)
        return tuple(kind_of(facts, node) for node in graph)

    @cached_property
    def expected(self) -> list[np.ndarray] | None:
        """From onnxruntime's CPU provider, if that runs the probe and always gives the same."""
        if any(node.op_type in traits.RANDOM_OPS for node in self.model.graph.node):
            return None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(self.model.SerializeToString(), options, ["CPUExecutionProvider"])
            return session.run(None, self.feed)
        except Exception:  # noqa: BLE001 (its errors have no common base)
            return None

    @property
    def is_quantized(self) -> bool:
        return len(self.kinds) > 1 and any(kind.op == "QuantizeLinear" for kind in self.kinds)

    def traits_of(self, op: str) -> frozenset[str]:
        return next(kind.traits for kind in self.kinds if kind.op == op)

    def arrays(self) -> dict[str, np.ndarray]:
        stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}
        return self.feed | stored


def base_probes(cache: Path | None) -> dict[str, list[Probe]]:
    """By op, with the most usual first."""
    by_op: defaultdict[str, list[Probe]] = defaultdict(list)
    for model, feed, ops in written_models():
        for op in ops:
            by_op[op].append(Probe(model, feed))
    for probe in sorted(_standard_probes(cache), key=_oddness):
        if (op := probe.kinds[0].op) not in traits.SIZE_OPS:  # at fixed sizes the engine would never see them
            by_op[op].append(probe if probe.opset >= schemas.OLDEST_OPSET else at_opset(probe, _USUAL_OPSET) or probe)
    return dict(sorted(by_op.items()))


def _standard_probes(cache: Path | None) -> list[Probe]:
    """onnx takes most of a minute to compute its cases."""
    stored = cache and cache / f"cases-{onnx.__version__}.pickle"
    if stored and stored.exists():
        return pickle.loads(stored.read_bytes())
    probes = [probe for case in collect_testcases(None) if (probe := _from_case(case))]
    if stored:
        stored.write_bytes(pickle.dumps(probes))
    return probes


def _oddness(probe: Probe) -> tuple[bool, int, int]:
    first = next(iter(probe.feed.values()))
    return first.dtype != np.float32, len(probe.model.graph.node[0].attribute), abs(first.ndim - 4)


def _from_case(case) -> Probe | None:
    """Only the first input stays an input, as in most real models."""
    inputs, outputs = case.data_sets[0]
    graph = case.model.graph
    are_plain = all(
        isinstance(array, (np.ndarray, np.generic)) and array.dtype.kind in "fiub" for array in (*inputs, *outputs)
    )
    if len(graph.node) != 1 or not inputs or not are_plain or any(word in case.name for word in _LEFT_OUT):
        return None
    opsets = {entry.domain: entry.version for entry in case.model.opset_import}
    arrays = {port.name: np.asarray(array) for port, array in zip(graph.input, inputs, strict=True)}
    if graph.node[0].domain or opsets[""] > installed().newest_opset:
        return None
    probe = _assembled(graph.node[0], opsets, arrays, {graph.input[0].name}, graph.output)
    is_borne_out = probe.expected is None or all(
        np.shape(want) == np.shape(got) and np.allclose(np.float64(want), np.float64(got), 1e-2, 1e-3, equal_nan=True)
        for want, got in zip(outputs, probe.expected, strict=True)
    )
    return probe if is_borne_out else None


def _assembled(node, opsets, arrays, live, outputs) -> Probe:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
        if name in live
    ]
    stored = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in live]
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    model = helper.make_model(helper.make_graph([node], "probe", inputs, outputs, stored), opset_imports=imports)
    model.ir_version = max(7, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    return Probe(model, {name: array for name, array in arrays.items() if name in live})


def _changed(probe: Probe, arrays: dict[str, np.ndarray], live=None, node=None) -> Probe | None:
    """The probe with other operands, if its schema allows them."""
    node = node or probe.model.graph.node[0]
    opsets = {entry.domain: entry.version for entry in probe.model.opset_import}
    untyped = [onnx.ValueInfoProto(name=output.name) for output in probe.model.graph.output]
    changed = _assembled(node, opsets, arrays, probe.feed.keys() if live is None else live, untyped)
    try:
        inferred = onnx.shape_inference.infer_shapes(changed.model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return None
    for output, old in zip(inferred.graph.output, probe.model.graph.output, strict=True):
        if not output.type.tensor_type.elem_type:  # onnx knows nothing of the op
            output.type.CopyFrom(old.type)
        if not output.type.tensor_type.HasField("shape"):
            output.type.tensor_type.shape.CopyFrom(old.type.tensor_type.shape)
    del inferred.graph.value_info[:]
    return Probe(inferred, changed.feed)


@cache
def at_opset(probe: Probe, opset: int) -> Probe | None:
    """The same ops at another opset, if they exist there."""
    model = onnxkit.load(probe.model)
    try:
        convert_opset(model, opset)
    except OptionError:
        return None
    converted = Probe(onnxkit.to_proto(model), probe.feed)
    return converted if [kind.op for kind in converted.kinds] == [kind.op for kind in probe.kinds] else None


def with_int32_result(probe: Probe) -> Probe | None:
    """The probe with a Cast after it, if its first output is int64."""
    if probe.model.graph.output[0].type.tensor_type.elem_type != onnx.TensorProto.INT64:
        return None
    model = onnx.ModelProto.FromString(probe.model.SerializeToString())
    result = model.graph.output[0]
    model.graph.node.append(helper.make_node("Cast", [result.name], ["narrowed"], to=onnx.TensorProto.INT32))
    result.name, result.type.tensor_type.elem_type = "narrowed", onnx.TensorProto.INT32
    return Probe(model, probe.feed)


def versions(probe: Probe) -> list[Probe]:
    """The probe at each version of its op, the oldest first."""
    node = probe.model.graph.node[0]
    if node.domain or len(probe.model.graph.node) > 1:
        return [probe]
    firsts: dict[int, int] = {}
    for opset in range(schemas.OLDEST_OPSET, installed().newest_opset + 1):
        if (schema := schemas.schema(node.op_type, opset)) is not None:
            firsts.setdefault(schema.since, opset)
    found = (probe if opset == probe.opset else at_opset(probe, opset) for opset in firsts.values())
    return [each for each in found if each is not None] or [probe]


def variations(base: Probe, others: list[Probe]) -> Iterator[Probe]:
    """Copies of the base, each of which differs in a type, a rank, or in one input being constant or not."""
    graph = base.model.graph
    if (
        len(graph.node) > 1
        or base.kinds[0].op in traits.SIZE_OPS
        or any(attribute.HasField("g") for attribute in graph.node[0].attribute)
    ):
        return
    found = [*_retyped(base), *_with_other_inputs(base, others), *_at_other_ranks(base)]
    yield from filter(None, found)


def _retyped(base: Probe) -> Iterator[Probe | None]:
    node, arrays = base.model.graph.node[0], base.arrays()
    schema = schemas.schema(node.op_type, base.opset)
    if schema is None or node.domain:
        return
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for index, name in enumerate(node.input):
        if name:
            groups[schema.type_variable(index)].append(name)
    for names in groups.values():
        for dtype in _TYPES:
            recast = arrays | {name: _recast(arrays[name], dtype) for name in names}
            if node.op_type != "Cast":
                yield _changed(base, recast)
                continue
            for result in (other for other in _TYPES if other != dtype):
                to = helper.np_dtype_to_tensor_dtype(np.dtype(result))
                yield _changed(base, recast, node=helper.make_node("Cast", node.input, node.output, to=to))


def _recast(array: np.ndarray, dtype: type) -> np.ndarray:
    """Floats become small whole numbers that are not 0, on which every op is defined."""
    if array.dtype.kind == "f" and np.dtype(dtype).kind != "f":
        whole = 1 + np.rint(np.abs(np.nan_to_num(array, posinf=1, neginf=1)) * 2) % 4
        return np.asarray(whole > 2 if dtype is np.bool_ else whole).astype(dtype)
    return array.astype(dtype)


def _with_other_inputs(base: Probe, others: list[Probe]) -> Iterator[Probe | None]:
    """An optional input that the base lacks is varied on the first probe that has it."""
    varied = set()
    for probe in (base, *others):
        if len(probe.model.graph.node) > 1:
            continue
        names = probe.model.graph.node[0].input
        for index, name in enumerate(names):
            if name and index not in varied and name not in probe.feed:
                varied.add(index)
                yield _changed(probe, probe.arrays(), {*probe.feed, name})
                if index == 1:
                    yield _changed(probe, probe.arrays(), {name})


def _at_other_ranks(base: Probe) -> Iterator[Probe | None]:
    if base.kinds[0].op not in _ON_ANY_RANK:
        return
    arrays = base.arrays()
    for shape in ((), (6,), (2, 3), (2, 3, 2), (2, 3, 2, 2), (2, 3, 2, 2, 2), (2, 3, 2, 2, 2, 2)):
        yield _changed(base, {name: np.resize(array, shape) if array.ndim else array for name, array in arrays.items()})
