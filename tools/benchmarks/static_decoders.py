"""Drives static decoders with the manual's loop, and sets them beside their originals, which run without a cache.

    python tools/benchmarks static_decoders ORIGINAL STATIC TEXT [--qnn]

STATIC is the result of `slim` or `quantize` with `--bound context=N`. TEXT has a passage on each line; a speech model
gets made-up sound instead. Both models generate freely from the first half of some passages. For the KL divergence the
result is led through each whole passage, or along the original's answer. The judge runs none of onnxkit.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from _engines import ask
from _task import Feed
from harm import spelled
from tokenizers import Tokenizer

_GENERATED, _FREE_RUNS, _LONGEST = 24, 4, 96
_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


def zeros_for(session: onnxruntime.InferenceSession) -> Feed:
    """A dynamic size is a batch of 1, or an empty cache."""
    return {
        port.name: np.zeros(
            [size if isinstance(size, int) else int(axis == 0) for axis, size in enumerate(port.shape)],
            _DTYPES[port.type],
        )
        for port in session.get_inputs()
    }


def call(session: onnxruntime.InferenceSession, known: Feed) -> Feed:
    results = session.run(None, {port.name: known[port.name] for port in session.get_inputs()})
    return {port.name: result for port, result in zip(session.get_outputs(), results, strict=True)}


class Model:
    def __init__(self, folder: Path) -> None:
        path = folder / "encoder_model.onnx"
        self.encoder = onnxruntime.InferenceSession(path) if path.exists() else None
        self.given: Feed = {}

    def start(self, source: Feed) -> None:
        if self.encoder is not None:
            length = self.encoder.get_inputs()[0].shape[1]
            if "input_ids" in source and isinstance(length, int):
                source = {name: np.pad(data, [(0, 0), (0, length - data.shape[1])]) for name, data in source.items()}
            self.given = {
                "encoder_hidden_states": call(self.encoder, source)["last_hidden_state"],
                "encoder_attention_mask": source.get("attention_mask"),
            }

    def after(self, tokens: list[int]) -> np.ndarray:
        """The logits that follow all the tokens since the start."""
        raise NotImplementedError

    def generate(self, source: Feed, prompt: list[int]) -> list[int]:
        self.start(source)
        tokens = list(prompt)
        for _ in range(_GENERATED):
            tokens.append(int(self.after(tokens).argmax()))
        return tokens


class Original(Model):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.decoder = onnxruntime.InferenceSession(folder / ("decoder_model.onnx" if self.encoder else "model.onnx"))

    def at_each(self, tokens: list[int]) -> np.ndarray:
        ids = np.array([tokens])
        step = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        return call(self.decoder, zeros_for(self.decoder) | self.given | step)["logits"][0]

    def after(self, tokens: list[int]) -> np.ndarray:
        return self.at_each(tokens)[-1]


class Static(Model):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.prefill, self.decode = (
            onnxruntime.InferenceSession(folder / f"{it}.onnx") for it in ("prefill", "decode")
        )
        self.chunk = zeros_for(self.prefill)["input_ids"].shape[1]

    def start(self, source: Feed) -> None:
        super().start(source)
        self.state, self.count = zeros_for(self.decode) | self.given, 0
        self.mask = self.state["attention_mask"][:, 1:]

    def after(self, tokens: list[int]) -> np.ndarray:
        while new := tokens[self.count : self.count + self.chunk]:
            session, width = (self.prefill, self.chunk) if len(new) > 1 or not self.count else (self.decode, 1)
            padding = [0] * (width - len(new))
            mask = np.hstack([self.mask, [padding + [1] * len(new)]])
            positions = [[*padding, *range(self.count, self.count + len(new))]]
            step = {"input_ids": [padding + new], "attention_mask": mask, "position_ids": positions}
            results = call(session, self.state | step)
            self.state |= {name.replace("present", "past_key_values"): data for name, data in results.items()}
            self.mask, self.count = mask[:, width:], self.count + len(new)
        return self.state["logits"][0, 0]


def cases(original: Original, folder: Path, text: Path) -> list[tuple[Feed, list[int]]]:
    """The encoder's feed, and the decoder's tokens."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
        tokenizer = tokenizer.compile()
    passages = [tokenizer.encode(line).ids[:_LONGEST] for line in text.read_text().splitlines()]
    if original.encoder is None:
        return [({}, passage) for passage in passages]
    config = json.loads((folder / "config.json").read_text())
    start = [config["decoder_start_token_id"]]
    if "input_ids" in zeros_for(original.encoder):
        sources = [{"input_ids": np.array([ids]), "attention_mask": np.array([ids]) * 0 + 1} for ids in passages]
    else:
        shape, rng = (1, config["num_mel_bins"], 2 * config["max_source_positions"]), np.random.default_rng(0)
        sources = [{"input_features": rng.standard_normal(shape, np.float32) / 2} for _ in range(_FREE_RUNS)]
    return [(source, original.generate(source, start)) for source in sources]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for place in ("original", "static", "text"):
        parser.add_argument(place, type=Path)
    parser.add_argument("--qnn", action="store_true", help="also compile both graphs there")
    arguments = parser.parse_args()
    original, static = Original(arguments.original), Static(arguments.static)
    tried, divergences = cases(original, arguments.original, arguments.text), []

    for source, tokens in tried:
        original.start(source)
        static.start(source)
        want = log_softmax(original.at_each(tokens))
        got = log_softmax(np.array([static.after(tokens[:end]) for end in range(1, len(tokens) + 1)]))
        divergences.extend((np.exp(want) * (want - got)).sum(-1))
    prompts = [(source, tokens[: len(tokens) // 2]) for source, tokens in tried[:_FREE_RUNS]]
    same = sum(original.generate(*prompt) == static.generate(*prompt) for prompt in prompts)
    size = sum(path.stat().st_size for path in arguments.static.glob("*.onnx*"))
    print(
        f"{size / 1e6:.2f} MB, KL {np.mean(divergences):.2g}, the same tokens in {same} of {len(prompts)}", flush=True
    )

    if arguments.qnn:
        for name, session in (("prefill", static.prefill), ("decode", static.decode)):
            print(name, spelled(ask("qnn", arguments.static / f"{name}.onnx", zeros_for(session), None, 3600)))


if __name__ == "__main__":
    main()
