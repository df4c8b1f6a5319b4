"""Measures the latency of models, functions and torch modules on the same feeds."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, Protocol, Unpack

import numpy as np
import onnx_ir as ir

from onnxkit.api.decode_speed import DEFAULT_CONTEXT, DecodeSpeed, decode_speeds, generates, step_profiles
from onnxkit.api.options import Options
from onnxkit.api.profile import Profile, render
from onnxkit.api.sources import executable_of
from onnxkit.data.feeds import FeedSpec, bind
from onnxkit.engines.providers import resolve_provider
from onnxkit.engines.session import Feed, RunError, Runtime, shapes_in
from onnxkit.engines.timing import Timing, time_in_turns
from onnxkit.errors import ModelError, OptionError
from onnxkit.graph import walk
from onnxkit.io.folder import ModelFolder, folder_at
from onnxkit.options.keywords import BenchKeywords
from onnxkit.report import table
from onnxkit.shapes.facts import PLACEHOLDERS
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker, narrowed
from onnxkit.verify.reference import VerificationOptions

FORMAT_VERSION = 1
_MOST_INPUT_BYTES = 2**31
_MOST_PROFILED_RUNS = 15
_CAVEATS = {
    "qnn": "off a Snapdragon qnn runs in an emulator, whose times say nothing of the NPU's",
    "webgpu": "without a GPU webgpu runs on software Vulkan, whose times say nothing of a GPU's",
}


class _Contestant(Protocol):
    provider: str

    def run(self, feed: Feed) -> Any: ...


@dataclass(frozen=True)
class Latency(Timing):
    model: str
    provider: str
    """The provider that really ran, or `torch` or `python`."""
    inputs: dict[str, list[int]]
    batch_size: int | None
    speedup: float | None
    """Its lead over the first model, at the same batch and on the first provider. None if their inputs differ."""


@dataclass(frozen=True)
class Benchmark:
    measurements: list[Latency]
    generation: list[DecodeSpeed] = field(default_factory=list)
    """For folders that generate."""
    profiles: list[Profile] = field(default_factory=list)
    data_warnings: Sequence[str] = ()

    @property
    def warnings(self) -> list[str]:
        unlike = dict.fromkeys(row.model for row in self.measurements if row.speedup is None)
        problem = "does not take the first model's input sizes, so it has no speed-up"
        providers = {row.provider for row in self.measurements} | {row.provider for row in self.generation}
        caveats = [caveat for provider, caveat in _CAVEATS.items() if provider in providers]
        return [*self.data_warnings, *(f"{name} {problem}" for name in unlike), *caveats]

    def __str__(self) -> str:
        parts = []
        if self.measurements:
            parts.append(self._latencies())
        if self.generation:
            parts.append(self._speeds())
        if self.profiles:
            parts.append(render(self.profiles))
        return "\n\n".join(parts)

    def _speeds(self) -> str:
        rows = [
            [
                *(row.model, row.provider.removesuffix("ExecutionProvider"), str(row.batch_size), str(row.context)),
                *(f"{row.first_token_ms:.1f}", f"{row.tokens_per_second:.1f}", f"{row.speedup:.2f}x"),
            ]
            for row in self.generation
        ]
        return table.grid(["model", "provider", "batch", "context", "first token ms", "tokens/s", "speed-up"], rows, 2)

    def _latencies(self) -> str:
        rows = [
            [
                *(row.model, row.provider.removesuffix("ExecutionProvider"), _spell_inputs(row.inputs)),
                *(f"{number:.3f}" for number in (row.median_ms, row.spread_ms, row.min_ms)),
                "-" if row.speedup is None else f"{row.speedup:.2f}x",
            ]
            for row in self.measurements
        ]
        return table.grid(["model", "provider", "inputs", "median ms", "spread ms", "min ms", "speed-up"], rows, 3)

    def to_dict(self) -> dict[str, Any]:
        found = {"format_version": FORMAT_VERSION, **asdict(self), "warnings": self.warnings}
        del found["data_warnings"]
        return found


def bench(models: Any, **options: Unpack[BenchKeywords]) -> Benchmark:
    """The latency of a model, a list of models, or a dict of them by name, with the runtime's optimiser on.

    A torch module or a function may stand among them. It gets the feed of the first ONNX model:
    a module as tensors, and a function as one dict of arrays. A folder that generates is timed at `contexts`.
    With `profile`, the ONNX models run again, and each node is timed.
    """
    contestants, generative = _opened(_named(models))
    settings = Options.of("bench", options)
    conditions, runs = settings.conditions(), settings.runs
    names: list[str | None] = [*dict.fromkeys(map(resolve_provider, settings.providers))]
    wanted = [Runtime(name, threads=settings.threads) for name in names or [None]]
    batches: list[int | None] = [*dict.fromkeys(settings.batch_sizes)]
    if any(size is not None and size < 1 for size in batches):
        raise OptionError(f"a batch size must be 1 or more, not {batches}")
    if (contexts := [*dict.fromkeys(settings.contexts)]) and not generative:
        raise OptionError("--context is for folders whose models generate, and none was given")
    sizes = contexts or [DEFAULT_CONTEXT], [batch or 1 for batch in batches or [1]]
    speeds = decode_speeds(generative, *sizes, wanted, conditions.samples, runs) if generative else []
    profiled = [replace(runtime, is_profiled=True) for runtime in wanted] if settings.profile else []
    steps = step_profiles(generative, *sizes, profiled, conditions.samples)
    if speeds and not contestants:
        return Benchmark([], speeds, steps, conditions.warnings)
    latencies, profiles = _latencies(contestants, conditions, wanted, profiled, batches, runs, settings.warmup)
    return Benchmark(latencies, speeds, steps + profiles, conditions.warnings)


def _opened(named: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, ModelFolder]]:
    """The models, with those of the folders that do not generate, and the folders that do."""
    models, generative = {}, {}
    for name, model in named.items():
        if (folder := folder_at(model)) is None:
            models[name] = model
        elif generates(folder):
            generative[name] = folder
        else:
            models |= {os.path.join(name, file): folder.root / file for file in folder.names}  # noqa: PTH118
    return models, generative


def _latencies(
    contestants: Mapping[str, Any],
    conditions: VerificationOptions,
    wanted: Sequence[Runtime],
    profiled: Sequence[Runtime],
    batches: Sequence[int | None],
    runs: int,
    warmup: int,
) -> tuple[list[Latency], list[Profile]]:
    executables = {name: executable_of(model) for name, model in contestants.items() if not callable(model)}
    specs = (conditions.fitted(next(iter(executables.values()))) if executables else conditions).feeds[:1]
    if not executables and not any(specs):
        raise OptionError("with no ONNX model to make up data for, bench needs a feed of arrays")
    measurements, profiles = list[Latency](), list[Profile]()
    with ExitStack() as stack:
        base = _base_feeds(executables, specs, wanted[0])
        entries: list[tuple[str, _Contestant]] = []
        for name, model in contestants.items():
            if name in executables:
                with _naming(name):
                    sessions = (executables[name].opened(runtime, as_deployed=True) for runtime in wanted)
                    entries += [(name, stack.enter_context(session)) for session in sessions]
            else:
                entries.append((name, _TorchContestant(model) if _is_torch_module(model) else _Function(model)))
        for batch in batches or [None]:
            sized = {name: _at_batch(name, executables[name].model, feed, batch) for name, feed in base.items()}
            common = next(iter(sized.values())) if sized else specs[0]
            fed = [(name, session, sized.get(name, common)) for name, session in entries]
            measurements += _measure(fed, batch, runs, warmup)
            for name, runtime in product(executables, profiled):
                profiles.append(_profile(name, executables[name], runtime, sized[name], batch, runs))
    return measurements, profiles


def _profile(name: str, executable: Executable, runtime: Runtime, feed: Feed, batch: int | None, runs: int) -> Profile:
    with _naming(name), executable.opened(runtime, as_deployed=True) as session:
        for _ in range(min(runs, _MOST_PROFILED_RUNS) + 2):
            session.run(feed)
        return Profile.of(name, session, batch)


def _named(models: Any) -> dict[str, Any]:
    if isinstance(models, Mapping):
        return dict(models)
    named: dict[str, Any] = {}
    for number, model in enumerate(models if isinstance(models, (list, tuple)) else [models], 1):
        is_path = isinstance(model, (str, os.PathLike))
        name = os.fspath(model) if is_path else getattr(model, "__name__", type(model).__name__)
        named[f"{name} ({number})" if name in named else name] = model
    return named


@contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise ModelError(f"{model} does not run: {error}") from error


def _measure(
    entries: Sequence[tuple[str, _Contestant, Feed]], batch: int | None, runs: int, warmup: int
) -> Iterable[Latency]:
    if batch:
        for name, session, feed in entries:
            with _naming(f"{name}, with a batch of {batch},"):
                session.run(feed)
    calls = {str(index): partial(session.run, feed) for index, (_, session, feed) in enumerate(entries)}
    timings = list(time_in_turns(calls, runs=runs, warmup=warmup).values())
    for (name, session, feed), timing in zip(entries, timings, strict=True):
        yield Latency(
            **asdict(timing),
            model=name,
            provider=session.provider,
            inputs=shapes_in(feed),
            batch_size=batch,
            speedup=timings[0].median_ms / timing.median_ms if _same_sizes(entries[0][2], feed) else None,
        )


def _same_sizes(first: Feed, second: Feed) -> bool:
    """Inputs pair up by name, or else in order."""
    pairs = [(first[name], second[name]) for name in first if name in second]
    pairs = pairs or list(zip(first.values(), second.values(), strict=False))
    return all(getattr(one, "size", None) == getattr(other, "size", None) for one, other in pairs)


def _base_feeds(executables: Mapping[str, Executable], specs: Sequence[FeedSpec], runtime: Runtime) -> dict[str, Feed]:
    """Models with the same inputs get the same data, at the sizes that any of them is fixed at."""
    feeds: dict[str, Feed] = {}
    models = [executable.model for executable in executables.values()]
    for name, executable in executables.items():
        inputs = {value.name for value in walk.required_inputs(executable.model)}
        earlier = [feed for feed in feeds.values() if feed.keys() == inputs]
        with _naming(name), executable.opened(runtime, optimize=True) as session:
            try:
                maker = FeedMaker(narrowed(executable.model, models))
                feeds[name] = maker.find(session, earlier[:1] or bind(specs, executable.model)[:1])[0][0]
            except OptionError:  # the names are the same, but not the shapes
                feeds[name] = FeedMaker(executable.model).find(session, bind(specs, executable.model)[:1])[0][0]
    return feeds


def _at_batch(name: str, model: ir.Model, feed: Feed, batch: int | None) -> Feed:
    """Repeat rows along each dynamic first axis, and along any other axis with the same name."""
    if batch is None:
        return feed
    shapes = {value.name: value.shape for value in model.graph.inputs if value.name in feed and value.shape}
    firsts = [shape[0] for shape in shapes.values() if len(shape) > 1] or [shape[0] for shape in shapes.values()]
    dynamic = [size for size in firsts if not isinstance(size, int) or size < 0]
    if not dynamic and batch not in firsts:
        raise OptionError(f"{name} has no dynamic batch axis, so it cannot run a batch of {batch}")
    resized = dict(feed)
    for key, shape in shapes.items():
        for axis, size in enumerate(shape):
            is_named = not isinstance(size, int) and (size.value or "") not in PLACEHOLDERS
            if key and size in dynamic and (axis == 0 or is_named):
                if resized[key].nbytes // max(1, resized[key].shape[axis]) * batch > _MOST_INPUT_BYTES:
                    raise OptionError(f"with a batch of {batch}, input {key!r} would take more than 2 GiB")
                resized[key] = np.take(resized[key], np.arange(batch), axis, mode="wrap")
    return resized


def _spell_inputs(shapes: Mapping[str, list[int]]) -> str:
    distinct = list(dict.fromkeys("x".join(map(str, shape)) or "scalar" for shape in shapes.values()))
    return ", ".join(distinct if len(distinct) <= 3 else [*distinct[:3], "..."])


class _Function:
    provider = "python"

    def __init__(self, function: Callable[[Feed], Any]) -> None:
        self._function = function

    def run(self, feed: Feed) -> Any:
        return self._function(feed)


def _is_torch_module(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


class _TorchContestant:
    """Like a session, it starts from arrays on the host and returns when the device is done."""

    provider = "torch"

    def __init__(self, module: Any) -> None:
        self._torch, self._module = sys.modules["torch"], module
        self._device = next(module.parameters(), self._torch.empty(0)).device
        self._parameters = inspect.signature(module.forward).parameters.keys()

    def run(self, feed: Feed) -> Any:
        torch = self._torch
        tensors = {name: torch.as_tensor(data, device=self._device) for name, data in feed.items()}
        with torch.inference_mode():
            outputs = self._module(**tensors) if tensors.keys() <= self._parameters else self._module(*tensors.values())
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return outputs
