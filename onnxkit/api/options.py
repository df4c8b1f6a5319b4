"""The options of one run, and what the passes and the verification make of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxkit.data.reader import Data
from onnxkit.data.samples import Samples
from onnxkit.engines.providers import require_libraries, resolve_provider
from onnxkit.engines.session import CPU, REFERENCE, Runtime
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.select import split_names
from onnxkit.interop.plugins import load_plugins
from onnxkit.io.load import PathLike, path_of
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.tolerance import Tolerance
from onnxkit.options import table
from onnxkit.options.table import LibraryOptions
from onnxkit.passes.edit.dynamic.exports import Like
from onnxkit.passes.edit.encoding import require_utf8
from onnxkit.passes.edit.float32 import ToFloat32
from onnxkit.passes.edit.interface import Interface
from onnxkit.passes.edit.plan import with_exports
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.rewrite import RuleSet, Settings
from onnxkit.rules import DEFAULT_RULES
from onnxkit.targets import target_named
from onnxkit.targets.limits import UnwantedOps
from onnxkit.targets.onnxruntime import ATTENTION_UNASKED, ONNX, on_accelerator
from onnxkit.targets.spellings import spelled
from onnxkit.targets.target import Target
from onnxkit.verify.reference import VerificationOptions

if TYPE_CHECKING:
    from onnxkit.compress.half.request import Request
    from onnxkit.engines.engine import Engine

_BUDGET_ONLY_FOR_HALF = ("slim", "export")
"""The commands whose only lossy step is half precision."""


@dataclass(frozen=True, kw_only=True)
class Options(LibraryOptions):
    """The values of the rows in `onnxkit.options.table`. A wrong value raises OptionError here, before any work."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.provider is not None:
            resolve_provider(self.provider)
        _ = self.metrics
        for edit in self.all_edits():
            require_utf8(edit)
        if self.shares_cache:
            self._require_fit_for_genai()
        self.settings()
        self.half_request()

    @classmethod
    def of(cls, command: str, keywords: Mapping[str, Any], **further: Any) -> Options:
        """The options from the keywords that the user gave to this command. None stands for the default."""
        known = table.keywords_of(command)
        for name in keywords:
            if name not in known:
                raise _not_taken(command, name, known)
        given = {name: value for name, value in keywords.items() if value is not None}
        return cls(**given, **further).checked_for(command)

    def checked_for(self, command: str) -> Options:
        """These options, once they have passed the checks that depend on the command."""
        if command in _BUDGET_ONLY_FOR_HALF and self.max_error is not None and not (self.fp16 or self.bf16):
            raise OptionError("--max-error needs --fp16 or --bf16")
        if command == "slim" and self.metric is not None and self.max_error is None:
            raise OptionError("--metric says what --max-error bounds, so it needs that flag")
        known = [name for name in (*table.keywords_of(command), "edits") if name != "by_file"]
        for file, keywords in self.by_file.items():
            for name in keywords:
                if name in table.FOR_WHOLE_FOLDER:
                    raise OptionError(f"{name} holds for the whole folder, so it cannot be set for {file} alone")
                if name not in known:
                    raise _not_taken(command, name, known)
        for own in self._options_by_file.values():
            own.checked_for(command)
        return self

    def for_file(self, name: str) -> Options:
        """The options for the model of this name in a folder."""
        return self._options_by_file.get(name, self)

    @property
    def of_all_files(self) -> list[Options]:
        """These options, and those of each model that has its own."""
        return [self, *self._options_by_file.values()]

    @cached_property
    def _options_by_file(self) -> dict[str, Options]:
        by_file = {}
        for file, keywords in self.by_file.items():
            changes = {
                name: table.KEYWORDS[name].default if value is None else value for name, value in keywords.items()
            }
            by_file[file] = replace(self, by_file={}, **changes)
        return by_file

    def _require_fit_for_genai(self) -> None:
        if (release := self.fitted_target().release).newest_opset < 23:
            raise OptionError(f"the target {self.target} goes by way of opset 23, which onnxruntime {release} lacks")
        if self.bf16:
            raise OptionError(
                f"the target {self.target} is set up for the CPU, which cannot run --bf16; use --fp16, "
                "or for a GPU give --bf16 to a second run on the result, without the target"
            )

    def all_edits(self) -> list[ModelEdit]:
        """The options that cut the graph and set sizes are one edit. It comes first, or where a blank one stands."""
        interface = Interface(self.freeze_initializers, self.outputs, self.inputs, self.input_shapes, self.dims)
        edits = list(self.edits)
        place = next((position for position, edit in enumerate(edits) if _is_blank(edit)), 0)
        edits.insert(place, interface)
        if self.fp32:
            edits.insert(0, ToFloat32(self.keep_io_types and not (self.fp16 or self.bf16)))
        return with_exports([edit for edit in edits if not _is_blank(edit)], Like.of(self.like))

    def conditions(self) -> VerificationOptions:
        libraries = tuple(str(Path(library).absolute()) for library in self.custom_op_libraries)
        require_libraries(libraries)
        runtime = Runtime(self.provider, self.timeout or Runtime.timeout, libraries, threads=self.threads)
        tolerance = Tolerance(self.rtol, self.atol)
        feeds, metrics = self.data.feeds(), self.metrics
        return VerificationOptions(
            feeds,
            runtime,
            tolerance,
            self.distinct_dims,
            self.verify_edits,
            self.samples(),
            uses_all_samples=self.max_error is not None or bool(metrics),
            metrics=metrics,
            warnings=self.data.warnings,
        )

    @cached_property
    def metrics(self) -> Metrics:
        return Metrics.of(self.metric).held_to(self.max_error)

    @property
    def budget(self) -> float | None:
        """The common budget, if the user has given any."""
        return self.metrics.common_budget if self.metrics.budget or self.metrics.own_budgets else None

    def samples(self) -> Samples:
        return self.data.samples

    @cached_property
    def data(self) -> Data:
        """What `feeds` names."""
        return Data.of(self.feeds, path_of(self.tokenizer))

    @cached_property
    def calibration_data(self) -> Data:
        """What `calibration` names."""
        return Data.of(self.calibration, path_of(self.tokenizer), holds_out=True)

    @property
    def shares_cache(self) -> bool:
        """Whether the target keeps past and present keys in one buffer, as onnxruntime-genai does."""
        return "shared_cache" in target_named(self.target).features

    @property
    def edits_behaviour(self) -> bool:
        """Whether an edit changes what the model takes or gives."""
        return not all(edit.is_cosmetic for edit in self.all_edits())

    @property
    def edits_interface(self) -> bool:
        return bool(self.all_edits())

    @property
    def files(self) -> list[PathLike]:
        """The files that the options name, and that the run reads."""
        single = [path for path in (self.tokenizer, path_of(self.plan)) if path is not None]
        return [
            *single,
            *self.plugins,
            *self.custom_op_libraries,
            *Like.of(self.like).files,
            *self.data.files,
            *self.calibration_data.files,
            *(file for edit in self.edits for file in edit.files),
            *(file for own in self._options_by_file.values() for file in own.files),
        ]

    def half_request(self) -> Request | None:
        """The conversion to half precision, if one is asked for."""
        if self.fp16 or self.bf16:
            from onnxkit.compress.half.request import Request

            return Request.of("float16" if self.fp16 else "bfloat16", self.keep_fp32, self.keep_io_types, self.budget)
        if self.keep_fp32:
            raise OptionError("--keep-fp32 needs --fp16 or --bf16")
        if self.keep_io_types and not self.fp32:
            raise OptionError("--keep-io-types needs --fp16, --bf16 or --fp32")
        return None

    def settings(self) -> Settings:
        """What the rewrite driver needs."""
        rules, skipped = self.available_rules, split_names(self.skip, ())
        lowerings = _lowerings_among([name for name in skipped if name not in rules])
        rules -= [name for name in skipped if name not in lowerings]
        return Settings(rules, self.fitted_target(), self.distinct_dims, skipped=lowerings)

    @cached_property
    def chosen_engine(self) -> Engine | None:
        if self.engine is None:
            return None
        from onnxkit.engines.catalog import engine_for

        return engine_for(self.engine, self.engine_timeout)

    def _target_name(self) -> str:
        """An engine implies its target, unless the user names another."""
        engine = self.chosen_engine
        return engine.target if engine is not None and self.target == ONNX.name else self.target

    @cached_property
    def available_rules(self) -> RuleSet:
        """The rules with those of the plugins, before any is skipped."""
        rules = DEFAULT_RULES if self.rules is None else RuleSet(self.rules)
        return rules + load_plugins(self.plugins)

    def fitted_target(self) -> Target:
        """The named target, adapted to the provider, the precision and the spellings."""
        target = target_named(self._target_name(), self.runtime_version)
        if self.lower:
            target = target.limited_by(UnwantedOps.named(split_names(self.lower, ())))
        is_on_cpu = self.provider is None or resolve_provider(self.provider) in (CPU, REFERENCE)
        if self.fp16 or self.bf16 or not is_on_cpu:  # half precision is for GPUs
            target = on_accelerator(target)
        if target.name == ONNX.name and self.opset is None and "attention" not in self.spellings:
            target = replace(target, features=target.features | {ATTENTION_UNASKED})
        return spelled(target, self.spellings)


def _lowerings_among(names: Sequence[str]) -> frozenset[str]:
    if not names:
        return frozenset()
    from onnxkit.passes.lowering import BUILT_IN_LOWERINGS

    return frozenset(name for name in names if name in BUILT_IN_LOWERINGS)


def _is_blank(edit: ModelEdit) -> bool:
    return isinstance(edit, Interface) and edit.is_blank


def _not_taken(command: str, name: str, known: Sequence[str]) -> OptionError:
    option = table.KEYWORDS.get(name)
    if option is not None and command not in option.commands:
        return OptionError(f"{command} has no option {name!r}: {option.label} is for {', '.join(option.commands)}")
    if option is not None and option.flags:
        return OptionError(f"{option.label} is a flag of the command {command}, but no keyword of the function")
    return unknown_name("option", name, known)
