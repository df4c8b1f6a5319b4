"""Probes of one op between Q/DQ pairs, as `quantize --target qnn` writes it with 8 bits and with 16."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from probes import Probe

import onnxkit
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.quantize.npu import QuantizeFully
from onnxkit.compress.quantize.npu.compressor import FIRST_WIDE_OPSET
from onnxkit.compress.quantize.npu.ops import INTEGER_OPS
from onnxkit.compress.quantize.plan import WIDE, QuantizationPlan
from onnxkit.compress.quantize.schemes import Scheme, SchemeSpace
from onnxkit.data.reader import Data
from onnxkit.passes.opset import convert_opset
from onnxkit.pipeline import Pipeline
from onnxkit.targets import ONNX
from onnxkit.verify.reference import VerificationOptions


def between_pairs(bases: list[Probe]) -> Iterator[Probe]:
    for base in bases:
        op, *others = (kind.op for kind in base.kinds)
        if others or op not in INTEGER_OPS:
            continue
        try:
            narrow, plan = _quantized(base, Scheme(8, None, "static-minmax"))
            wide, _ = _quantized(base, replace(plan, tensors=dict.fromkeys(plan.tensors, WIDE)))
        except onnxkit.OnnxkitError:  # the op reads no floats, or does not convert to the opset
            continue
        yield from (probe for probe in (narrow, wide) if any(kind.op == op for kind in probe.kinds))


def _quantized(base: Probe, fixed: Scheme | QuantizationPlan) -> tuple[Probe, QuantizationPlan]:
    model = onnxkit.load(base.model)
    convert_opset(model, FIRST_WIDE_OPSET)
    step = QuantizeFully(ONNX, CompressionOptions(Data.of([base.feed], None)), SchemeSpace(), fixed)
    (outcome,) = Pipeline([step], VerificationOptions()).apply(model)
    return Probe(onnxkit.to_proto(model), base.feed), QuantizationPlan.of(outcome.section.data["plan"])
