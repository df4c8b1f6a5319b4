"""Records what each model of a chain is fed on the prompts that a pass may learn from."""

from __future__ import annotations

from collections.abc import Iterator

from onnxkit.data.feeds import NamedFeed
from onnxkit.engines.session import Feed, RunError
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.workloads.decode.decoding import Generator, Prompt, generating
from onnxkit.workloads.decode.generation import Generation, continued

_STEPS, _STEPS_OF_A_BRANCH = 24, 2
_ROWS = 4
"""Where steps are taken, which cost little more for several rows."""
_MOST_CACHE_BYTES = 1 << 29


class _RecordedError(Exception):
    """The feed is known, and the outputs are not needed."""


def calibration_inputs(generation: Generation) -> list[NamedFeed]:
    """The feeds of the generation's part."""
    if not (lessons := generation.calibration_inputs):
        try:
            for name, feed in _feeds(generation):
                lessons.setdefault(name, []).append(NamedFeed("a step of generation", feed))
        except RunError as error:
            raise OptionError(f"the original does not generate from the calibration data: {error}") from error
    return lessons.get(generation.part) or [*generation.recorded[generation.part]]


def _feeds(generation: Generation) -> Iterator[tuple[str, Feed]]:
    chain, ends = generation.chain, generation.companions.numbers("eos_token_id")
    has_branches = any(node.op_type == "If" for node in walk.nodes(generation.models[chain.later].model.graph))
    kept_steps = _STEPS if chain.first != chain.later else _STEPS_OF_A_BRANCH * has_branches
    fed, held = list[tuple[str, Feed]](), dict[int, int]()
    with generating(chain, generation.models, generation.runtime, generation.companions, optimize=True) as generator:
        for prompt in generation.prompter.lessons(_ROWS if kept_steps or chain.encoder else 1):
            fed.clear()
            if chain.encoder or (kept_steps and sum(held.values()) < _MOST_CACHE_BYTES):
                generator.listener = lambda name, feed: fed.append((name, feed))
                longer = continued(generator, prompt, 1 + (_STEPS if chain.encoder else kept_steps), ends)
                prompt = longer if chain.encoder else prompt
            yield from fed[: bool(chain.encoder)]
            yield chain.first, _first_feed(generator, prompt)
            for name, feed in fed[1 + bool(chain.encoder) :][::-1][:kept_steps]:
                held |= {id(data): data.nbytes for data in feed.values()}
                yield from [(name, feed)] * (sum(held.values()) < _MOST_CACHE_BYTES)


def _first_feed(generator: Generator, prompt: Prompt) -> Feed:
    def stop(name: str, feed: Feed) -> None:
        if name == generator.chain.first:
            raise _RecordedError(feed)

    generator.listener = stop
    try:
        generator.start(prompt)
    except _RecordedError as recorded:
        feed: Feed = recorded.args[0]
    return feed
