"""Measures how soon and how fast the models of folders generate."""

from __future__ import annotations

import importlib.util
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeAlias

import numpy as np

from onnxkit.api.profile import Profile
from onnxkit.api.sources import executables_in
from onnxkit.data.samples import Samples
from onnxkit.engines.session import CPU, RunError, Runtime, Session
from onnxkit.errors import ModelError, OptionError
from onnxkit.io.companions import GENAI_CONFIG
from onnxkit.io.folder import ModelFolder
from onnxkit.io.naming import is_utf8
from onnxkit.terminal import progress
from onnxkit.workloads.decode.decoding import Generator, Prompt, generating
from onnxkit.workloads.decode.prompts import Prompter
from onnxkit.workloads.decode.wiring import chains_of

DEFAULT_CONTEXT = 128
_STEPS = 16
_TURNS = 5

Start: TypeAlias = Callable[[Prompt], Callable[[], object]]
"""Gets as far as the first token, and returns what makes each further one."""


@dataclass(frozen=True)
class DecodeSpeed:
    model: str
    provider: str
    """The execution provider that really ran, or `onnxruntime-genai`."""
    batch_size: int
    context: int
    """How many tokens the decoder is given."""
    first_token_ms: float
    tokens_per_second: float
    speedup: float = 1.0
    """In tokens a second, over the first model."""


@dataclass(frozen=True)
class _DecodeContestant:
    name: str
    provider: str
    start: Start
    prompt: Prompt
    longest: int | None
    session: Session | None = None
    """The session for the later steps, unless onnxruntime-genai runs them."""


def generates(folder: ModelFolder) -> bool:
    return bool(chains_of({name: executable.model for name, executable in executables_in(folder).items()}))


def decode_speeds(
    folders: Mapping[str, ModelFolder],
    contexts: Sequence[int],
    batches: Sequence[int],
    runtimes: Sequence[Runtime],
    samples: Samples,
    runs: int,
) -> list[DecodeSpeed]:
    if min(contexts) < 1:
        raise OptionError(f"a context is 1 token or more, not {min(contexts)}")
    with ExitStack() as opened:
        contestants = [
            _contestant(name, folder, runtime, samples, opened)
            for name, folder in folders.items()
            for runtime in runtimes
        ]
        return [
            speed for batch in batches for context in contexts for speed in _race(contestants, batch, context, runs)
        ]


def step_profiles(
    folders: Mapping[str, ModelFolder],
    contexts: Sequence[int],
    batches: Sequence[int],
    runtimes: Sequence[Runtime],
    samples: Samples,
) -> list[Profile]:
    """Profiles of a step on the cache, which outnumbers the first step in the medians. They use onnxkit's loop."""
    profiles = []
    for batch, context, name, runtime in product(batches, contexts, folders, runtimes):
        with ExitStack() as opened:
            contestant = _contestant(name, folders[name], runtime, samples, opened)
            _timed(contestant, _resized(contestant.prompt, batch, context))
            assert contestant.session is not None
            profiles.append(Profile.of(name, contestant.session, batch, context))
    return profiles


def _contestant(
    name: str, folder: ModelFolder, runtime: Runtime, samples: Samples, opened: ExitStack
) -> _DecodeContestant:
    """It runs the chain with the fewest files and the plainest names."""
    models = executables_in(folder)
    chains = chains_of({file: executable.model for file, executable in models.items()})
    chain = min(chains, key=lambda chain: (len(chain.names), len(str(chain))))
    samples = samples.beside(models[chain.first].path)
    prompt, longest = Prompter(chain, models, samples).prompts(1)[0], samples.companions.context_length
    is_for_genai = (folder.root / GENAI_CONFIG).is_file() and chain.encoder is None and runtime.provider in (None, CPU)
    can_open = is_utf8(str(folder.root)) and importlib.util.find_spec("onnxruntime_genai") is not None
    if is_for_genai and can_open and not runtime.is_profiled:
        return _DecodeContestant(name, "onnxruntime-genai", _in_genai(folder, runtime.threads), prompt, longest)
    generator = opened.enter_context(generating(chain, models, runtime, samples.companions, as_deployed=True))
    try:
        session = generator.sessions(chain.later)
        return _DecodeContestant(name, session.provider, _in_a_loop(generator), prompt, longest, session)
    except RunError as error:
        raise ModelError(f"{name} does not run: {error}") from error


def _in_a_loop(generator: Generator) -> Start:
    def start(prompt: Prompt) -> Callable[[], object]:
        decoding = generator.start(prompt)
        return lambda: decoding.step([row[-1].argmax() for row in decoding.logits])

    return start


def _in_genai(folder: ModelFolder, threads: int | None) -> Start:
    import onnxruntime_genai as genai

    try:
        config = genai.Config(str(folder.root))
        if threads:
            config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        model = genai.Model(config)
    except RuntimeError as error:
        raise ModelError(f"onnxruntime-genai cannot load {folder.root}: {error}") from error

    def start(prompt: Prompt) -> Callable[[], object]:
        parameters, length = genai.GeneratorParams(model), len(prompt.rows[0]) + _STEPS + 1
        parameters.set_search_options(
            do_sample=False, min_length=length, max_length=length, batch_size=len(prompt.rows)
        )
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array(prompt.rows, np.int32))
        generator.generate_next_token()
        step: Callable[[], object] = generator.generate_next_token
        return step

    return start


def _race(contestants: Sequence[_DecodeContestant], batch: int, context: int, runs: int) -> list[DecodeSpeed]:
    for contestant in contestants:
        if contestant.longest and context + _STEPS >= contestant.longest:
            room = f"{contestant.name} has room for {contestant.longest} tokens"
            raise OptionError(f"{room}, so not for a context of {context} and {_STEPS + 1} more")
    turns = min(_TURNS, math.ceil(runs / _STEPS) + 1)
    firsts: list[list[float]] = [[] for _ in contestants]
    steps: list[list[float]] = [[] for _ in contestants]
    with progress("timing", turns * len(contestants), "run") as bar:
        for _ in range(turns):
            for index, contestant in enumerate(contestants):
                first, *later = _timed(contestant, _resized(contestant.prompt, batch, context))
                firsts[index].append(first)
                steps[index] += later
                bar.update()
    rates = [batch / float(np.median(seconds)) for seconds in steps]
    return [
        DecodeSpeed(contestant.name, contestant.provider, batch, context, 1000 * min(first), rate, rate / rates[0])
        for contestant, first, rate in zip(contestants, firsts, rates, strict=True)
    ]


def _resized(prompt: Prompt, batch: int, context: int) -> Prompt:
    source = {name: np.take(data, [0] * batch, 0) for name, data in prompt.source.items()}
    return replace(prompt, rows=[np.resize(prompt.rows[0], context).tolist()] * batch, source=source)


def _timed(contestant: _DecodeContestant, prompt: Prompt) -> list[float]:
    times = [time.perf_counter()]
    try:
        step = contestant.start(prompt)
        times.append(time.perf_counter())
        for _ in range(_STEPS):
            step()
            times.append(time.perf_counter())
    except (RunError, RuntimeError) as error:
        raise ModelError(f"{contestant.name} does not generate: {error}") from error
    return [*np.diff(times).tolist()]
