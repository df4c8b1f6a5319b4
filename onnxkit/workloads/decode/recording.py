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
"""The batch where steps are taken, which cost little more for several rows."""
_MOST_CACHE_BYTES, _MOST_STATIC_BYTES = 1 << 29, 1 << 31


class _RecordedError(Exception):
    """The feed is known, and the outputs are not needed."""


def calibration_inputs(generation: Generation) -> list[NamedFeed]:
    """The feeds of the model that the generation is about. The other models' are recorded at the same time."""
    by_model = generation.calibration_inputs
    if not by_model:
        try:
            for name, feed in _static_feeds(generation) if generation.prompter.context else _feeds(generation):
                by_model.setdefault(name, []).append(NamedFeed("a step of generation", feed))
        except RunError as error:
            raise OptionError(f"the original does not generate from the calibration data: {error}") from error
    return by_model.get(generation.part) or list(generation.recorded[generation.part])


def _feeds(generation: Generation) -> Iterator[tuple[str, Feed]]:
    """For each prompt: the encoder's feed, the first step's, and those of later steps while their caches fit."""
    chain, ends = generation.chain, generation.companions.numbers("eos_token_id")
    kept_steps = _kept_steps(generation)
    encoder_feeds = 1 if chain.encoder else 0
    fed: list[tuple[str, Feed]] = []
    held_bytes: dict[int, int] = {}  # by the array's id, since steps share some
    with generating(chain, generation.models, generation.runtime, generation.companions, optimize=True) as generator:
        for prompt in generation.prompter.for_calibration(_ROWS if kept_steps or chain.encoder else 1):
            fed.clear()
            generator.listener = lambda name, feed: fed.append((name, feed))
            if chain.encoder:  # its decoder's own prompt is a single token
                prompt = continued(generator, prompt, 1 + _STEPS, ends)
            elif kept_steps and sum(held_bytes.values()) < _MOST_CACHE_BYTES:
                continued(generator, prompt, 1 + kept_steps, ends)
            yield from fed[:encoder_feeds]
            yield chain.first, _first_feed(generator, prompt)
            later_steps = fed[encoder_feeds + 1 :]
            for name, feed in later_steps[::-1][:kept_steps]:
                held_bytes |= {id(data): data.nbytes for data in feed.values()}
                if sum(held_bytes.values()) < _MOST_CACHE_BYTES:
                    yield name, feed


def _static_feeds(generation: Generation) -> Iterator[tuple[str, Feed]]:
    """Every chunk and a few steps of each prompt, for as long as their caches fit. Each of those is a whole context."""
    chain, ends = generation.chain, generation.companions.numbers("eos_token_id")
    fed: list[tuple[str, Feed]] = []
    room = _MOST_STATIC_BYTES
    with generating(chain, generation.models, generation.runtime, generation.companions, optimize=True) as generator:
        # Rotary angles grow with the position, and ranges from short prompts would clip them.
        if (longest := generation.prompter.filling_the_context()) is not None:
            latest: dict[str, Feed] = {}
            generator.listener = latest.__setitem__
            continued(generator, longest, 1 + generation.prompter.steps, ())
            yield from latest.items()
        generator.listener = lambda name, feed: fed.append((name, feed))
        for prompt in generation.prompter.for_calibration(1):
            if room <= 0:
                break
            fed.clear()
            start, given = generation.prompter.with_given_steps(prompt)
            if given:
                decoding = generator.start(start)
                for tokens in given[: generation.prompter.steps]:
                    decoding.step(tokens)
            else:
                continued(generator, prompt, 1 + generation.prompter.steps, ends)
            room -= sum({id(data): data.nbytes for _, feed in fed for data in feed.values()}.values())
            yield from fed


def _kept_steps(generation: Generation) -> int:
    """Later steps teach something only where other nodes take them than take the first."""
    chain = generation.chain
    if chain.first != chain.later:
        return _STEPS
    has_branches = any(node.op_type == "If" for node in walk.nodes(generation.models[chain.later].model.graph))
    return _STEPS_OF_A_BRANCH if has_branches else 0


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
