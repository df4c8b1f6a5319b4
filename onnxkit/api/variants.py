"""`quantize FOLDER --variants`: each model of a folder in several types, under the names that transformers.js loads."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxkit.api.calibrated import Calibrated
from onnxkit.api.jobs import Job
from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.compress.statistics.measurements import Measurements
from onnxkit.errors import OptionError, VerificationError, unknown_name
from onnxkit.graph.names import cache_key
from onnxkit.graph.select import split_names
from onnxkit.interop.source import as_source
from onnxkit.io import hub
from onnxkit.io.clashes import require_apart
from onnxkit.io.folder import folder_at
from onnxkit.io.load import PathLike, path_of
from onnxkit.pipeline import Result
from onnxkit.pipeline.destinations import CopiedFolder
from onnxkit.pipeline.result import Packaging
from onnxkit.report.variants import VariantReport, with_variants
from onnxkit.targets.engines import WASM, WEB, WEBGPU
from onnxkit.terminal import progress
from onnxkit.workloads.bundle import Bundle
from onnxkit.workloads.discovery import Workloads

_LEAST_SHARE = 0.5
"""A file is of a kind only if this share of its weights has that kind's bits."""


@dataclass(frozen=True)
class HubVariant:
    dtype: str
    """What transformers.js calls it."""
    suffix: str
    bits: int | None = None
    is_half: bool = False

    def name_of(self, model: str) -> str:
        return f"{model[: -len('.onnx')]}{self.suffix}.onnx"

    def options(self, given: Options, bundle: Bundle) -> Options:
        if self.is_half:
            by_file = {
                name: self._ports(name, bundle, given) | {**given.by_file.get(name, {})} for name in bundle.names
            }
            given = replace(given, fp16=True, by_file=by_file)
        if self.bits is None:
            return replace(given, feeds=given.calibration or given.feeds)
        if self.bits == 4:
            return replace(given, prefer=given.prefer or "size")
        if given.target in (WEB.name, WEBGPU.name) or given.engine == WEBGPU.name:
            given = replace(given, target=WASM.name, engine=None)
        return replace(given, weights=[8])

    def _ports(self, name: str, bundle: Bundle, given: Options) -> dict[str, Any]:
        """transformers.js feeds float32, except for caches whose type the folder's config.json gives."""
        executable = bundle.models[name]
        config, graph = hub.HubConfig.of(executable.path), executable.model.graph
        ports = [value.name or "" for value in (*graph.inputs, *graph.outputs)]
        if config is None or not config.has_half_caches(self.dtype) or not any(map(cache_key, ports)):
            return {"keep_io_types": True}
        return {"keep_fp32": [*given.keep_fp32, *(port for port in ports if cache_key(port) is None)]}


VARIANTS = {
    variant.dtype: variant
    for variant in (
        HubVariant("fp16", "_fp16", is_half=True),
        HubVariant("q8", "_quantized", 8),
        HubVariant("q4", "_q4", 4),
        HubVariant("q4f16", "_q4f16", 4, is_half=True),
    )
}


def quantize_variants(quantizer: Calibrated, model: Any, output: PathLike | None, options: Options) -> Result:
    """Raises VerificationError if a kind misses the budget, after it has written the others."""
    started, source, variants = time.perf_counter(), as_source(model), _wanted(options)
    require_apart([(path_of(source), output)], options.files)
    bundle = _float_models(source, variants)
    assert bundle.folder is not None
    destination = None
    if output is not None:
        destination = CopiedFolder(bundle.folder, Path(output), further_models=bundle.folder.omitted)
        destination.require_writable()

    options = replace(options, variants=())
    job = Job.of(bundle, None, options)
    workloads = quantizer.workloads(job)
    exact = {name: slim_pipeline(replace(job.options_of(name), max_error=None, metric=None)) for name in bundle.names}
    plain = job.start(exact, workloads).finish()
    measured = {name: Measurements() for name in bundle.names}
    models, reports = dict(plain.models), []
    with progress("making variants", len(variants), "variant") as bar:
        for variant in variants:
            bar.set_description_str(f"making {variant.dtype}")
            own_job = Job.of(bundle, None, variant.options(options, bundle))
            result, own_report = _make(variant, quantizer, own_job, workloads, measured)
            models |= {variant.name_of(name): own for name, own in result.models.items()} if result else {}
            reports.append(own_report)
            bar.update()

    packaging = Packaging(bundle.folder, list(models), list(models) if options.external_data else (), None)
    if destination is not None:
        models = destination.write(packaging.contents(models))
    report = replace(with_variants(plain.report, reports), seconds=time.perf_counter() - started)
    if report.verification.status == "failed":
        raise VerificationError(report.verification.reason, report, is_partly_written=destination is not None)
    return Result.of(models, report, packaging)


def on_names(model: Any, options: Options) -> list[str]:
    """A warning, if a result for browsers has the name of a float model."""
    if options.target not in (WEB.name, WEBGPU.name, WASM.name) or (folder := folder_at(model)) is None:
        return []
    for name in folder.names:
        if not hub.is_variant(name) and hub.HubConfig.of(folder.root / name):
            return [
                f'{name} keeps its name, so transformers.js loads it as dtype "fp32", and not as "q8" or "q4"; '
                "--variants writes files for those"
            ]
    return []


def _make(
    variant: HubVariant, quantizer: Calibrated, job: Job, workloads: Workloads, measured: Mapping[str, Measurements]
) -> tuple[Result | None, VariantReport]:
    files = [variant.name_of(name) for name in job.bundle.names]
    maker = quantizer if variant.bits else replace(quantizer, steps=lambda *_: [])
    workloads.unsettle()
    try:
        result = maker.start(job, workloads, measured).finish()
    except VerificationError as error:
        return None, VariantReport(variant.dtype, files, error.report, str(error))
    found = VariantReport(variant.dtype, files, result.report)
    bits = variant.bits or 16
    if (share := found.share_with(bits)) < _LEAST_SHARE:
        how_many = f"only {share:.0%}" if share >= 0.01 else "next to none"
        return None, replace(found, obstacle=f"within the budget, {how_many} of the weights get {bits} bits")
    return result, found


def _wanted(options: Options) -> list[HubVariant]:
    names = dict.fromkeys(split_names(options.variants, ()))
    for name in names:
        if name not in VARIANTS:
            raise unknown_name("variant", name, VARIANTS)
    return [VARIANTS[name] for name in names]


def _float_models(source: Any, variants: list[HubVariant]) -> Bundle:
    """The folder's files in other types are copied, unless they have the name of one that is asked for."""
    if (folder := folder_at(source)) is None:
        raise OptionError("--variants takes a folder, since transformers.js finds each file there by its name")
    if not (names := [name for name in folder.names if not hub.is_variant(name)]):
        raise OptionError(f"{folder.root} holds only models in other types, and --variants needs the float ones")
    omitted = [variant.name_of(name) for variant in variants for name in names]
    return Bundle({name: folder.root / name for name in names}, replace(folder, names=names, omitted=omitted))
