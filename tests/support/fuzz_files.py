"""Mutates model files, and checks that each gets a clear error or loads as `onnx.load` reads it.

    python tests/support/fuzz_files.py [--count N] [--seed N] [--slim] [--keep FOLDER] [MODEL...]

Half of the mutations edit bytes, and half edit fields, which reaches past the parser. With --slim, each file that
loads also goes through `slim` without verification, half of them to another opset. Exits 1 on a difference, a
traceback or a slow answer.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import onnxkit
from onnxkit.io.save import to_proto

SLOWEST_SECONDS = 10
FIXTURES = Path(__file__).parents[2] / "fixtures"
OPSETS = (None, 9, None, 11, None, 13, None, 23)
NUMBERS = (0, 1, -1, 2, 3, 7, 9, 64, 2**31 - 1, -(2**31), 2**63 - 1)
_NESTED = """<ir_version: 10, opset_import: ["": 17, "local": 1]>
g (float[n, 16] x, bool c) => (float[n, 16] y) <int64[2] shape = {-1, 16}> {
    flat = Reshape(x, shape)
    a = MatMul(flat, w)
    b = local.Leak <slope = 0.5> (a)
    y = If(c) <then_branch = t () => (float[n, 16] p) { p = Neg(b) },
               else_branch = e () => (float[n, 16] q) { q = MatMul(b, v) }>
}
<domain: "local", opset_import: ["": 17]>
Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""


def nested_model():
    """Large tensors in each of the places where the wire reader looks for them."""
    model, data = onnx.parser.parse_model(_NESTED), np.arange(256, dtype=np.float32).reshape(16, 16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(data, "w"))
    model.graph.node[-1].attribute[1].g.initializer.append(onnx.helper.make_tensor("v", 1, data.shape, data))
    held = onnx.helper.make_tensor("held", onnx.TensorProto.DOUBLE, [128], data[:8].ravel())
    model.functions[0].node.append(onnx.helper.make_node("Constant", [], ["held"], value=held))
    return model.SerializeToString()


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        # A length or a key is most often found just before a name.
        start = rng.randrange(len(data) + 1)
        start = max(0, data.find(b"\x0a", start) + rng.randint(-3, 3)) if rng.random() < 0.5 else start
        source, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 1, 2, 8, 2000))
        patch = rng.choice((rng.randbytes(length), data[source : source + length], b"\xff" * length))
        removed = rng.choice((length, length, length, length, 0, 2 * length, len(data)))
        data[start : start + removed] = patch
    return bytes(data)


def messages(message):
    yield message
    for field, value in message.ListFields():
        for item in (value if field.is_repeated else [value]) if field.message_type else ():
            yield from messages(item)


def mutate_fields(data, rng):
    model = onnx.ModelProto.FromString(data)
    parts = list(messages(model))
    nodes = [part for part in parts if isinstance(part, onnx.NodeProto)]
    names = ["", *(name for node in nodes for name in (*node.input, *node.output))]
    ops = [schema.name for schema in onnx.defs.get_all_schemas()]
    for _ in range(rng.choice((1, 1, 2, 3))):
        if not (present := (part := rng.choice(parts)).ListFields()):
            continue
        field, value = rng.choice(present)
        choices = {field.CPPTYPE_STRING: sorted(ops) if field.name == "op_type" else names}.get(field.cpp_type, NUMBERS)
        new = rng.choice(choices)
        if field.type == field.TYPE_BYTES:
            new = rng.choice((b"", b"\xff" * len(value), bytes(len(value))))
        try:
            if not field.is_repeated:
                part.ClearField(field.name) if field.message_type else setattr(part, field.name, new)
            elif (action := rng.random()) < 0.3:
                del value[rng.randrange(len(value))]
            elif action < 0.5 or field.message_type:
                value.append(rng.choice(value))
            else:
                value[rng.randrange(len(value))] = new
        except ValueError:  # the number does not fit the field
            continue
    return model.SerializeToString()


def outcome(path, slim=False, opset=None):
    """What became of the file. A fault is raised."""
    try:
        model = onnxkit.load(path)
    except onnxkit.ModelError as error:
        # What protobuf accepts may be refused for what it holds, but not as corrupt.
        assert "corrupt" not in str(error) or not _parses(path), error
        return "refused"
    # onnx's own parse goes through the same decoder, so that only the reading of the wire is compared.
    wanted = to_proto(onnxkit.load(onnx.load(path, load_external_data=False))).SerializeToString()
    assert to_proto(model).SerializeToString() == wanted, "it differs from what onnx.load reads"
    onnxkit.save(model, copy := path.with_name("copy.onnx"))
    assert onnx.load(copy).SerializeToString() == wanted, "it was saved differently"
    if not slim:
        return "loaded"
    try:
        onnxkit.slim(path, copy, verify=False, opset=opset)
    except (onnxkit.ModelError, onnxkit.OptionError):
        return "refused"
    except onnxkit.VerificationError:
        if _passes_checker(path):
            raise
        return "invalid before and after"
    return "slimmed"


def _parses(path):
    try:
        onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return False
    return True


def _passes_checker(path):
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return False
    return True


def mutant(originals, seed):
    rng = random.Random(seed)
    return rng.choice((mutate_bytes, mutate_fields))(rng.choice(originals), rng)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, help="single-file models (default: those in fixtures/)")
    parser.add_argument("--count", type=int, default=10000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slim", action="store_true")
    parser.add_argument("--keep", type=Path, help="copy the first file with each fault there")
    arguments = parser.parse_args()
    originals = [path.read_bytes() for path in arguments.models or sorted(FIXTURES.rglob("*.onnx"))]
    originals += [nested_model()] * (1 + len(originals) // 4)
    counts, faults = Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.seed, arguments.seed + arguments.count):
            (path := Path(folder, "model.onnx")).write_bytes(mutant(originals, seed))
            started = time.perf_counter()
            try:
                counts[outcome(path, arguments.slim, OPSETS[seed % len(OPSETS)])] += 1
                assert time.perf_counter() - started < SLOWEST_SECONDS, "it was slow"
            except Exception as error:  # noqa: BLE001 (finding these is the point)
                frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
                frame = next((frame for frame in reversed(frames) if "onnxkit" in frame.filename), frames[-1])
                faults[place := f"{Path(frame.filename).name}:{frame.lineno}"] += 1
                if faults[place] == 1:
                    print(f"seed {seed}, {place}: {type(error).__name__}: {str(error)[:200]}", flush=True)
                    if arguments.keep:
                        shutil.copyfile(path, arguments.keep / f"{seed}.onnx")
    print(dict(counts), "faults:", dict(faults))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
