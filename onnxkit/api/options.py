"""The options of `slim`. Each mirrors the flag of the same name."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxkit.data.reader import Data, DataSource
from onnxkit.data.samples import Samples
from onnxkit.engines.providers import require_libraries, resolve_provider
from onnxkit.engines.session import CPU, REFERENCE, Runtime
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.select import NameList, split_names
from onnxkit.interop.plugins import load_plugins
from onnxkit.io.load import PathLike, path_of
from onnxkit.metrics.choice import Metrics, MetricSpec
from onnxkit.metrics.tolerance import Tolerance
from onnxkit.passes.edit.dynamic.exports import Like, Sources
from onnxkit.passes.edit.encoding import require_utf8
from onnxkit.passes.edit.input_shapes import Size
from onnxkit.passes.edit.interface import Interface
from onnxkit.passes.edit.plan import with_exports
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.rewrite import Rule, RuleSet, Settings
from onnxkit.rules import DEFAULT_RULES
from onnxkit.targets import target_named
from onnxkit.targets.onnxruntime import ATTENTION_UNASKED, ONNX, on_accelerator
from onnxkit.targets.spellings import spelled
from onnxkit.targets.target import Target
from onnxkit.verify.reference import Conditions

if TYPE_CHECKING:
    from onnxkit.compress.half.request import Request


@dataclass(frozen=True, kw_only=True)
class Options:
    outputs: NameList = ()
    inputs: NameList = ()
    input_shapes: Mapping[str, Sequence[Size]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    like: Sources = ()
    freeze_initializers: bool = False
    edits: Iterable[ModelEdit] = ()
    distinct_dims: bool = False
    opset: int | None = None
    target: str = "onnx"
    runtime_version: str | None = None
    spellings: Mapping[str, str] = field(default_factory=dict)
    tune: bool = False
    rules: Rule | Iterable[Rule] = DEFAULT_RULES
    plugins: Sequence[PathLike] = ()
    skip: NameList = ()
    external_data: bool = False
    fp16: bool = False
    bf16: bool = False
    keep_fp32: NameList = ()
    keep_io_types: bool = False
    max_error: float | None = None
    metric: MetricSpec | Metrics | None = None
    verify: bool = True
    feeds: Iterable[DataSource] = ()
    tokenizer: PathLike | None = None
    rtol: float | None = None
    atol: float | None = None
    provider: str | None = None
    threads: int | None = None
    timeout: float | None = None
    strict: bool = False
    verify_edits: bool = False
    custom_op_libraries: Sequence[PathLike] = ()

    def __post_init__(self) -> None:
        for name in (
            "feeds",
            "plugins",
            "outputs",
            "inputs",
            "skip",
            "keep_fp32",
            "custom_op_libraries",
        ):  # an iterator could be read only once
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, (str, os.PathLike, Mapping)) else tuple(given))
        object.__setattr__(self, "edits", (self.edits,) if isinstance(self.edits, ModelEdit) else tuple(self.edits))
        object.__setattr__(self, "like", Like.of(self.like).sources)
        object.__setattr__(self, "rules", RuleSet(self.rules) + load_plugins(self.plugins))
        if (self.strict or self.verify_edits) and not self.verify:
            flag = "--strict" if self.strict else "--verify-edits"
            raise OptionError(f"{flag} needs verification, so it cannot go with --no-verify")
        for name in ("rtol", "atol", "timeout"):
            if (number := getattr(self, name)) is not None and not 0 <= number < math.inf:
                raise OptionError(f"{name} must be a number that is 0 or more, not {number}")
        if self.threads is not None and self.threads < 1:
            raise OptionError(f"threads must be 1 or more, not {self.threads}")
        if self.provider is not None:
            resolve_provider(self.provider)
        if isinstance(self.metric, Iterator):
            object.__setattr__(self, "metric", tuple(self.metric))
        Metrics.of(self.metric)
        for edit in self.all_edits():
            require_utf8(edit)
        if self.shares_cache:
            self._require_fit_for_genai()
        self.settings()
        self.half_request()

    def _require_fit_for_genai(self) -> None:
        if (release := self.fitted_target().release).newest_opset < 23:
            raise OptionError(f"the target {self.target} goes by way of opset 23, which onnxruntime {release} lacks")
        if self.bf16:
            raise OptionError(
                f"the target {self.target} is set up for the CPU, which cannot run --bf16; use --fp16, "
                "or for a GPU give --bf16 to a second run on the result, without the target"
            )

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """From keyword arguments. None stands for the default."""
        known = [item.name for item in fields(cls)]
        for name in given:
            if name not in known:
                raise unknown_name("option", name, known)
        return cls(**{name: value for name, value in given.items() if value is not None})

    def all_edits(self) -> list[ModelEdit]:
        """The options that cut the graph and set sizes are one edit. It comes first, or where a blank one stands."""
        own, edits = (
            Interface(self.freeze_initializers, self.outputs, self.inputs, self.input_shapes, self.dims),
            [*self.edits],
        )
        at = next((at for at, it in enumerate(edits) if isinstance(it, Interface) and it.is_blank), 0)
        given = [it for it in (*edits[:at], own, *edits[at:]) if not (isinstance(it, Interface) and it.is_blank)]
        return with_exports(given, Like.of(self.like))

    def conditions(self) -> Conditions:
        require_libraries(libraries := tuple(str(Path(it).absolute()) for it in self.custom_op_libraries))
        runtime = Runtime(self.provider, self.timeout or Runtime.timeout, libraries, threads=self.threads)
        tolerance = Tolerance(self.rtol, self.atol)
        feeds, metrics = self.data.feeds(), Metrics.of(self.metric)
        return Conditions(
            feeds,
            runtime,
            tolerance,
            self.distinct_dims,
            self.verify_edits,
            self.samples(),
            metrics=metrics,
            warnings=self.data.warnings,
        )

    def samples(self) -> Samples:
        return self.data.samples

    @cached_property
    def data(self) -> Data:
        """What `feeds` names."""
        return Data.of(self.feeds, path_of(self.tokenizer))

    @property
    def shares_cache(self) -> bool:
        return "shared_cache" in target_named(self.target).features

    @property
    def edits_behaviour(self) -> bool:
        return not all(edit.is_cosmetic for edit in self.all_edits())

    @property
    def edits_interface(self) -> bool:
        return bool(self.all_edits())

    @property
    def files(self) -> list[PathLike]:
        """Those that the options name."""
        return [
            *self.plugins,
            *filter(None, [self.tokenizer]),
            *self.custom_op_libraries,
            *Like.of(self.like).files,
            *self.data.files,
            *(it for edit in self.edits for it in edit.files),
        ]

    def half_request(self) -> Request | None:
        if self.fp16 and self.bf16:
            raise OptionError("--fp16 cannot go with --bf16")
        if self.fp16 or self.bf16:
            from onnxkit.compress.half.request import Request

            return Request.of(
                "float16" if self.fp16 else "bfloat16", self.keep_fp32, self.keep_io_types, self.max_error
            )
        if self.keep_fp32 or self.keep_io_types or self.max_error is not None:
            flag = "--keep-fp32" if self.keep_fp32 else "--keep-io-types" if self.keep_io_types else "--max-error"
            raise OptionError(f"{flag} needs --fp16 or --bf16")
        return None

    def settings(self) -> Settings:
        rules = RuleSet(self.rules) - split_names(self.skip, ())
        return Settings(rules, self.fitted_target(), self.distinct_dims)

    def fitted_target(self) -> Target:
        target = target_named(self.target, self.runtime_version)
        is_on_cpu = self.provider is None or resolve_provider(self.provider) in (CPU, REFERENCE)
        if self.fp16 or self.bf16 or not is_on_cpu:  # half precision is for GPUs
            target = on_accelerator(target)
        if target.name == ONNX.name and self.opset is None and "attention" not in self.spellings:
            target = replace(target, features=target.features | {ATTENTION_UNASKED})
        return spelled(target, self.spellings)
