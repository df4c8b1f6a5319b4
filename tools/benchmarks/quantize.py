"""Size, speed and error of `onnxkit quantize` beside onnxruntime's quantiser, as rows for docs/benchmarks.md.

    python tools/benchmarks quantize CORPUS minilm vit clip_vision resnet llama [--only 4-bit]

Each model is calibrated on its feed 1 and judged on its feed 0. With `:text` after its name, a language model is
calibrated on the sentences below and judged on others, which needs transformers and the model's tokenizer.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization as peer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnxkit
from onnxkit.api.bench import time_in_turns
from onnxkit.passes.quantize.candidates import find_layers
from onnxkit.report.summary import size_on_disk
from onnxkit.runtime.session import open_session

Feed = dict[str, np.ndarray]

TOKENIZERS = {"minilm": "Xenova/all-MiniLM-L6-v2", "llama": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CALIBRATION_TEXT = [
    "The ferry leaves the harbour at six, unless fog keeps it at the pier. Passengers wait in the cafe by the "
    "ticket office, where the owner reads out the forecast every half hour.",
    "To make the sauce, soften two onions in butter, add a spoon of flour, and stir in warm milk a little at a time.",
    "A hash table finds a key in constant time on average, but it must be resized when more than about 70% of its "
    "slots are taken. Why does the cost of resizing not change that average?",
    "Shares fell by 3.2% on Tuesday after the company warned that its new factory would open a year late.",
    "She had not been back to the village since her grandmother died, and the lane seemed narrower than she "
    'remembered. "You took your time," said her brother from the gate.',
    "Glaciers move because ice deforms under its own weight, and because meltwater lets their base slide over rock.",
    "Could you tell me how to reset my password? I no longer have access to the email address on the account.",
    "The visitors led by two goals at half time, but a penalty and a late header from a corner earned the home side "
    "a draw that keeps them fourth in the table.",
]
TEST_TEXT = (
    "Honeybees tell each other where flowers are by dancing on the comb. The angle of the dance gives the direction "
    "relative to the sun, and its length gives the distance. When a colony outgrows its hive, scouts use the same "
    "dance to argue for new sites, and the swarm does not leave until most of them agree. The council will vote next "
    "month on whether to plant wild flowers along 40 kilometres of roadside, which would cost less than mowing. "
    '"We expect the first results by spring," a spokesman said, although local farmers remain doubtful.'
)


def feeds_of(folder: Path, with_text: bool) -> tuple[list[Feed], Feed]:
    """For calibration, and for the test."""
    if not with_text:
        return [dict(np.load(folder / "feed_1.npz"))], dict(np.load(folder / "feed_0.npz"))
    from transformers import AutoTokenizer

    tokenizer, names = AutoTokenizer.from_pretrained(TOKENIZERS[folder.name]), np.load(folder / "feed_0.npz").files
    encoded = (
        tokenizer(text, return_tensors="np", return_token_type_ids=True) for text in (*CALIBRATION_TEXT, TEST_TEXT)
    )
    *calibration, test = ({name: np.array(tokens[name], np.int64) for name in names} for tokens in encoded)
    return calibration, test


def contestants(name: str, source: Path, data: list[Feed]) -> Iterator[tuple[str, Callable[[Path], object]]]:
    yield "onnxkit, budget 0.05", partial(onnxkit.quantize, source, calibration=data, max_error=0.05)
    yield "onnxruntime, dynamic", partial(peer_dynamic, source)
    yield "onnxruntime, dynamic, 7 bits per channel", partial(peer_dynamic, source, per_channel=True, reduce_range=True)
    if name == "resnet":
        yield "onnxruntime, static, 7 bits per channel", partial(peer_static, source, data)
    if name == "llama":
        yield "onnxkit, all 4-bit, blocks of 32", partial(four_bits_throughout, source, data)
        yield "onnxruntime, 4-bit, blocks of 32", partial(peer_four_bits, source)


def four_bits_throughout(source: Path, data: list[Feed], output: Path) -> None:
    layers = {layer.name: "int4/32/float" for layer in find_layers(onnxkit.slim(source, verify=False).model)}
    onnxkit.quantize(source, output, calibration=data, plan={"format_version": 1, "layers": layers})


def prepared(source: Path) -> onnx.ModelProto:
    """The peer gets the slimmed model too, so that only the quantisers differ."""
    model = onnxkit.slim(source, verify=False).to_proto()
    del model.graph.value_info[:]
    return model


def peer_dynamic(source: Path, output: Path, **options: bool) -> None:
    peer.quantize_dynamic(prepared(source), output, **options)


def peer_static(source: Path, data: list[Feed], output: Path) -> None:
    class Reader(peer.CalibrationDataReader):
        feeds = iter(data)

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    options = {"per_channel": True, "reduce_range": True, "activation_type": peer.QuantType.QUInt8}
    peer.quantize_static(prepared(source), output, Reader(), **options)


def peer_four_bits(source: Path, output: Path) -> None:
    quantizer = MatMulNBitsQuantizer(prepared(source), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output), True)


def size_of(path: Path) -> int:
    return size_on_disk(path, onnxkit.load(path))


def timed_once(write: Callable[[Path], object], output: Path) -> str:
    if not (note := output.with_suffix(".time")).exists():
        wall, cpu = time.perf_counter(), time.process_time()
        write(output)
        note.write_text(f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} s)")
    return note.read_text()


def measure(corpus: Path, word: str, only: str, scratch: Path) -> Iterator[list[str]]:
    name, _, text = word.partition(":")
    source, (data, test) = corpus / name / "model.onnx", feeds_of(corpus / name, bool(text))
    original = open_session(source, optimize=True)
    expected = original.run(test)
    runs = 150 if name == "minilm" else 15  # its runs are short, and so noisier
    for index, (label, write) in enumerate(contestants(name, source, data)):
        if only not in label:
            continue
        output = scratch / f"{name}-{text or 'feed'}-{index}.onnx"
        took = timed_once(write, output)
        session = open_session(output, optimize=True)
        actual = session.run(test)
        error = max(np.linalg.norm(actual[key] - want) / np.linalg.norm(want) for key, want in expected.items())
        timings = time_in_turns(
            {"old": partial(original.run, test), "new": partial(session.run, test)}, runs=runs, warmup=1
        )
        speed = timings["old"].min_ms / timings["new"].min_ms
        figures = (
            f"{size_of(output) / size_of(source):.2f}",
            f"{speed:.2f}",
            f"{error:.3f}",
            took,
        )
        yield [f"`{name}`{', text' * bool(text)}", label, *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="+", metavar="MODEL[:text]")
    parser.add_argument("--only", default="", help="the rows whose label holds this")
    parser.add_argument("--keep", type=Path, help="a folder for the models; those that it has are only measured again")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Model | Quantiser | Size | Speed | Error | Time (CPU) |\n|---|---|--:|--:|--:|--:|")
    for word in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            for row in measure(arguments.corpus, word, arguments.only, arguments.keep or Path(scratch)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
