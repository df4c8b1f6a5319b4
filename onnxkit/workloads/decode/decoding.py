"""The decode loop: the encoder, a first step on an empty cache, and then steps on the model's own cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxkit.data.roles import Role, fixed_size, padded, role_of, typed
from onnxkit.engines.session import Feed, Outputs, RunError, Runtime, Session
from onnxkit.graph import edges, traits, walk
from onnxkit.graph.names import cache_key
from onnxkit.graph.tensors import Array
from onnxkit.io.companions import Companions
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.workloads.decode.wiring import ModelChain, context_of, encoding_of, input_for, logits_of


@dataclass(frozen=True)
class Prompt:
    """A batch. How its rows are padded is up to the models that run it."""

    rows: Sequence[Sequence[int]]
    source: Feed = field(default_factory=dict)
    """The encoder's feed."""


def pads_right(decoder: ir.Model) -> bool:
    """GroupQueryAttention is told only how long each row is, and so are the nodes that it is lowered to."""
    if any(node.op_type == "GroupQueryAttention" for node in walk.nodes(decoder.graph)):
        return True
    masks = [value for value in walk.required_inputs(decoder) if role_of(value) is Role.MASK]
    return {op for mask in masks for op in _reading_ops(mask)} - traits.SIZE_OPS == {"ReduceSum"}


def _reading_ops(value: ir.Value) -> Iterator[str]:
    for reader in edges.readers(value):
        yield from _reading_ops(reader.outputs[0]) if reader.op_type == "Cast" else [reader.op_type]


class Generator:
    def __init__(
        self,
        chain: ModelChain,
        models: Mapping[str, Executable],
        sessions: Callable[[str], Session],
        companions: Companions,
    ) -> None:
        self.chain, self.models, self.sessions = chain, models, sessions
        self.context = context_of(models[chain.first].model)
        """The length of the caches, if that is fixed."""
        self.pads_right = not self.context and pads_right(models[chain.first].model)
        self.filler = max(companions.number("pad_token_id") or 0, 0)
        self.empty_cache = EmptyCache(models[chain.first].model, companions)
        self.listener: Callable[[str, Feed], None] = lambda name, feed: None

    def start(self, prompt: Prompt) -> Decoding:
        return Decoding(self, prompt)

    def run(self, name: str, feed: Feed) -> Outputs:
        self.listener(name, feed := self.models[name].adapted(feed))
        try:
            return self.sessions(name).run(feed)
        except RunError as error:
            raise type(error)(f"in {name}: {error}") from error


@contextmanager
def generating(
    chain: ModelChain,
    models: Mapping[str, Executable],
    runtime: Runtime,
    companions: Companions,
    optimize: bool = False,
    as_deployed: bool = False,
) -> Iterator[Generator]:
    with ExitStack() as opened:
        sessions = cache(lambda name: opened.enter_context(models[name].opened(runtime, optimize, as_deployed)))
        yield Generator(chain, models, sessions, companions)


class Decoding:
    """The state of one batch as it is decoded. Its first step is taken at once."""

    logits: list[Array]
    """The logits of the last step, for each row, as [its tokens, vocabulary]."""

    def __init__(self, generator: Generator, prompt: Prompt) -> None:
        self._generator, self._cache = generator, dict[str | None, Array]()
        self._given: dict[Role | None, object] = {Role.KEPT_LOGITS: 0}
        if (name := generator.chain.encoder) is not None:
            self._encode(name, prompt.source)
        tokens, mask = padded(prompt.rows, generator.filler, left=not generator.pads_right)
        self._mask = np.zeros((len(mask), generator.context or 0), bool)
        self._earlier = np.zeros((len(mask), 1), np.int64)
        """How many real tokens each row has had."""
        if generator.context is None:
            self._run(generator.chain.first, tokens, mask)
        else:
            self._prefill(tokens, mask)

    def _prefill(self, tokens: Array, mask: Array) -> None:
        """A chunk at a time. A graph that takes no cache gets only the first, and the rest is taken in steps."""
        chain = self._generator.chain
        model = self._generator.models[chain.first].model
        port = input_for(model, Role.TOKENS)
        chunk = (port and fixed_size(port, 1)) or 1
        end = tokens.shape[1] if input_for(model, Role.CACHE) else min(chunk, tokens.shape[1])
        for start in range(0, end, chunk):
            new, is_real = tokens[:, start : start + chunk], mask[:, start : start + chunk]
            padding = (0, 0), (chunk - new.shape[1], 0)
            self._run(
                chain.first, np.pad(new, padding, constant_values=self._generator.filler), np.pad(is_real, padding)
            )
        for place in range(end, tokens.shape[1]):
            self._run(chain.later, tokens[:, place : place + 1], mask[:, place : place + 1])

    def step(self, tokens: Sequence[int] | Array) -> None:
        """Take a step, with one token for each row."""
        self._run(self._generator.chain.later, np.reshape(tokens, (-1, 1)), np.ones((len(tokens), 1), bool))

    def leave_gap(self, steps: int) -> None:
        """Fill a static cache with padding, but for these steps. It shows a model that counts places, not tokens."""
        gap = int(self._mask.any(0).argmax()) - steps
        if self._generator.context is None or gap <= 0:
            return
        self._mask = np.roll(self._mask, -gap, 1)
        later = self._generator.models[self._generator.chain.later].model
        for key in self._cache.keys() & {cache_key(value.name) for value in later.graph.outputs}:
            data = self._cache[key]
            axes = [axis for axis, size in enumerate(data.shape) if size == self._generator.context]
            # Another axis may be as long, but only that of the positions starts with the zeros of the first feed.
            axis = min(axes, key=lambda axis: np.abs(data.take(range(gap), axis)).max())
            self._cache[key] = np.roll(data, -gap, axis)

    def _encode(self, name: str, feed: Feed) -> None:
        encoder, outputs = self._generator.models[name].model, self._generator.run(name, feed)
        self._remember(outputs)
        if (value := encoding_of(encoder)) is not None:
            self._given[Role.ENCODING] = encoding = outputs[value.name or ""]
            mask_input = input_for(encoder, Role.MASK)
            mask = feed.get(mask_input.name or "") if mask_input else None
            is_usable = mask is not None and mask.shape == encoding.shape[:2]
            self._given[Role.ENCODER_MASK] = mask if is_usable else np.ones(encoding.shape[:2])

    def _run(self, name: str, tokens: Array, mask: Array) -> None:
        model, seen = self._generator.models[name].model, self._mask.shape[1]
        whole_mask, positions = np.concatenate([self._mask, mask], 1), np.maximum(self._earlier + mask.cumsum(1) - 1, 0)
        context = self._generator.context
        self._mask = whole_mask if context is None else whole_mask[:, -context:]
        self._earlier = self._earlier + mask.sum(1, keepdims=True)
        given = self._given | {
            Role.TOKENS: tokens,
            Role.MASK: whole_mask,
            Role.SEGMENTS: 0 * tokens,
            Role.POSITIONS: positions,
            Role.CACHE_POSITIONS: np.arange(seen, whole_mask.shape[1]) if context is None else positions[0],
            Role.HAS_CACHE: bool(seen),
        }
        feed = {}
        for value in walk.required_inputs(model):
            if (role := role_of(value)) is Role.CACHE:
                known = self._cache.get(cache_key(value.name))
                feed[value.name or ""] = self._generator.empty_cache(value, len(tokens)) if known is None else known
            elif role not in given:
                raise RunError(f"nothing gives input {value.name!r} of {name}")
            else:
                feed[value.name or ""] = typed(value, np.array(given[role], ndmin=len(value.shape or ())))
        self._remember(outputs := self._generator.run(name, feed))
        result = logits_of(model)
        logits = outputs[result.name or ""] if result else np.zeros(())
        logits = logits[:, None] if logits.ndim == 2 else logits
        if logits.shape[:-1] not in (mask.shape, (len(mask), 1)):
            raise RunError(f"{name} gives logits of the shape {list(logits.shape)} for tokens of {list(mask.shape)}")
        self.logits = [row[real] if len(row) > 1 else row for row, real in zip(logits, mask, strict=True)]

    def _remember(self, outputs: Outputs) -> None:
        """A merged decoder returns empty stand-ins for the encoder's keys and values, which never change."""
        self._cache |= {
            cache_key(name): data for name, data in outputs.items() if cache_key(name) is not None and data.size
        }


class EmptyCache:
    """Makes what a cache input gets before there is a cache: zeros, for so many tokens."""

    def __init__(self, decoder: ir.Model, companions: Companions) -> None:
        self._decoder, self._companions, self._widths = decoder, companions, dict[str, int]()
        self._presents = {cache_key(value.name): value for value in decoder.graph.outputs}

    def __call__(self, value: ir.Value, batch: int, tokens: int = 0) -> Array:
        fixed = [fixed_size(value, axis) for axis in range(len(value.shape or ()))]
        length_axis = self._length_axis(value, [axis for axis, size in enumerate(fixed) if size is None and axis])
        sizes = []
        for axis, size in enumerate(fixed):
            if size:
                sizes.append(size)
            elif axis == length_axis:
                sizes.append(tokens)
            else:
                sizes.append(self._width(value, axis) if axis else batch)
        return typed(value, np.zeros(sizes))

    def _length_axis(self, past: ir.Value, free: list[int]) -> int | None:
        """Of the free axes, the one that has another name in the present, or else the usual one."""
        present = self._presents.get(cache_key(past.name))
        present_labels = [str(size) for size in (present.shape if present else None) or ()]
        growing = [axis for axis in free if present_labels[axis : axis + 1] != [str((past.shape or ())[axis])]]
        if len(growing) == 1:
            return growing[0]
        return 2 if 2 in free else next(iter(free), None)

    def _width(self, value: ir.Value, axis: int) -> int:
        """A size that has a name and yet is fixed, as the head size has in onnxruntime-genai's files."""
        if (label := f"{(value.shape or ())[axis]} {axis}") not in self._widths:
            keys = ("head_size", "head_dim", "d_kv") if axis > 1 else ("num_key_value_heads", "num_attention_heads")
            made_up = (feed[value.name or ""].shape[axis] for feed in self._made_up_feeds())
            self._widths[label] = self._companions.number(*keys) or next(made_up)
        return self._widths[label]

    def _made_up_feeds(self) -> Iterator[Feed]:
        yield from FeedMaker(self._decoder).candidates(0, {})
