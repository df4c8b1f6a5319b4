"""The keywords of each of the library's functions, for type checkers. None stands for the default.

`python tools/option_list.py` writes this file from `table.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from onnxkit.data.reader import DataSource
    from onnxkit.engines.engine import Engine
    from onnxkit.interop.torch.dynamic_axes import DynamicAxes
    from onnxkit.io.load import ModelSource, PathLike
    from onnxkit.metrics.choice import BudgetSpec, Metrics, MetricSpec
    from onnxkit.passes.edit.input_shapes import Size
    from onnxkit.passes.edit.protocol import ModelEdit
    from onnxkit.rewrite import Rule


class _Running(TypedDict, total=False):
    feeds: DataSource | Iterable[DataSource] | None
    tokenizer: PathLike | None
    threads: int | None


class _Comparing(_Running, total=False):
    distinct_dims: bool | None
    provider: str | None
    timeout: float | None
    custom_op_libraries: PathLike | Iterable[PathLike] | None
    rtol: float | None
    atol: float | None


class _Writing(_Comparing, total=False):
    external_data: bool | None
    verify: bool | None
    verify_edits: bool | None
    strict: bool | None


class _Rewriting(_Writing, total=False):
    outputs: str | Iterable[str] | None
    inputs: str | Iterable[str] | None
    input_shapes: Mapping[str, Sequence[Size]] | None
    dims: Mapping[str, int] | None
    like: ModelSource | Iterable[ModelSource] | None
    freeze_initializers: bool | None
    edits: ModelEdit | Iterable[ModelEdit] | None
    opset: int | None
    target: str | None
    engine: str | Engine | None
    engine_timeout: float | None
    lower: str | Iterable[str] | None
    promote_types: bool | None
    runtime_version: str | None
    spellings: Mapping[str, str] | None
    rules: Rule | Iterable[Rule] | None
    skip: str | Iterable[str] | None
    plugins: PathLike | Iterable[PathLike] | None
    fp16: bool | None
    bf16: bool | None
    fp32: bool | None
    keep_fp32: str | Iterable[str] | None
    keep_io_types: bool | None
    max_error: BudgetSpec | None
    metric: MetricSpec | Metrics | None


class _Compressing(_Rewriting, total=False):
    by_file: Mapping[str, Mapping[str, Any]] | None
    calibration: DataSource | Iterable[DataSource] | None
    exclude: str | Iterable[str] | None
    plan: PathLike | Mapping[str, Any] | None
    save_plan: PathLike | None


class SlimKeywords(_Rewriting, total=False):
    by_file: Mapping[str, Mapping[str, Any]] | None
    tune: bool | None


class QuantizeKeywords(_Compressing, total=False):
    prefer: str | None
    weights: str | int | Iterable[str | int] | None
    activations: str | int | Iterable[str | int] | None
    block_sizes: str | int | Iterable[str | int] | None
    scheme: str | None
    variants: str | Iterable[str] | None
    prune: bool | None


class PruneKeywords(_Compressing, total=False):
    flops: float | None


class ExportKeywords(_Rewriting, total=False):
    method: str | None
    dynamic_axes: DynamicAxes | None
    input_names: str | Iterable[str] | None
    output_names: str | Iterable[str] | None


class EditKeywords(_Writing, total=False):
    by_file: Mapping[str, Mapping[str, Any]] | None
    like: ModelSource | Iterable[ModelSource] | None


class MergeKeywords(_Writing, total=False):
    connect: Mapping[str, str] | Iterable[tuple[str, str]] | None


class SplitKeywords(_Writing, total=False):
    at: str | Iterable[str] | None
    max_size: int | str | None


class ViewKeywords(TypedDict, total=False):
    around: str | None
    steps: int | None
    fold: bool | None


class DebugKeywords(_Running, total=False):
    engine: str | Engine | None
    engine_timeout: float | None
    provider: str | None
    timeout: float | None
    custom_op_libraries: PathLike | Iterable[PathLike] | None
    rtol: float | None
    atol: float | None
    layers: bool | None
    remedy: bool | None


class CompareKeywords(_Comparing, total=False):
    max_error: BudgetSpec | None
    metric: MetricSpec | Metrics | None
    layers: bool | None


class InspectKeywords(TypedDict, total=False):
    input_shapes: Mapping[str, Sequence[Size]] | None
    dims: Mapping[str, int] | None
    like: ModelSource | Iterable[ModelSource] | None
    target: str | None
    engine: str | Engine | None
    engine_timeout: float | None


class BenchKeywords(_Running, total=False):
    batch_sizes: int | Iterable[int] | None
    contexts: int | Iterable[int] | None
    providers: str | Iterable[str] | None
    runs: int | None
    warmup: int | None
    profile: bool | None
