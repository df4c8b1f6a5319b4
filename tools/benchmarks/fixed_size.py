"""Exports small torch modules at a fixed length, height and width, frees those, and asks the module if that is right.

python tools/benchmarks fixed_size FOLDER [--modules mean,windows] [--each]
"""

import argparse
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

import onnxkit


@dataclass(frozen=True)
class Sizes:
    """Each further size has an odd choice, and a multiple of 4 for a module that cannot be exported at that."""

    axes: dict[int, str]
    exported: tuple[int, ...]
    like: list[list[tuple[int, ...]]]
    judged: list[list[tuple[int, ...]]]

    def shape(self, sizes):
        return (1, *sizes, 6) if len(self.axes) == 1 else (1, 6, *sizes)


_SIDES = {2: "height", 3: "width"}
_PICTURES = [[(23, 37), (24, 40)], [(44, 28)]], [[(12, 20)], [(35, 17), (36, 16)], [(32, 32)], [(48, 12)]]
KINDS = {
    "sequence": Sizes({1: "length"}, (16,), [[(29,), (28,)], [(44,)]], [[(20,)], [(23,), (24,)], [(36,)], [(52,)]]),
    "square": Sizes(_SIDES, (16, 16), *_PICTURES),
    "oblong": Sizes(_SIDES, (8, 16), *_PICTURES),
}
OUTCOMES = ["passed, right", "doubted, right", "doubted, wrong", "refused", "passed, wrong"]


def export_all(folder, names):
    from _sized_modules import PICTURES, SEQUENCES, Module

    cases = [(name, "sequence", function) for name, function in SEQUENCES.items()]
    cases += [(name, kind, function) for kind in ("square", "oblong") for name, function in PICTURES.items()]
    takes_odd = {}
    for exporter, chosen in (("TorchScript", cases), ("dynamo", cases[: -len(PICTURES) : 2])):
        for name, kind, function in chosen:
            place = folder / f"{name}-{kind}-{exporter}"
            if (not names or name in names) and not (place / "right.npz").exists():
                place.mkdir(parents=True, exist_ok=True)
                module, sizes = Module(function).eval(), KINDS[kind]
                if name not in takes_odd:
                    takes_odd[name] = can_export(module, sizes.shape(sizes.like[0][0]), place / "1.onnx")
                export_case(module, sizes, 0 if takes_odd[name] else -1, place, exporter == "dynamo")


def export_case(module, sizes, choice, place, dynamo):
    """The folder also gets the module's own results, so that judging needs no torch."""
    import torch

    for index, size in enumerate([sizes.exported, *(choices[choice] for choices in sizes.like)]):
        export(module, sizes.shape(size), place / f"{index}.onnx", dynamo)
    arrays = {}
    for index, choices in enumerate(sizes.judged):
        arrays[f"x{index}"] = x = sample(sizes.shape(choices[choice]))
        arrays[f"y{index}"] = module(torch.from_numpy(x)).detach().numpy()
    np.savez(place / "right.npz", **arrays)


def export(module, shape, path, dynamo):
    import torch

    settings = {"input_names": ["x"], "output_names": ["y"], "opset_version": 18, "external_data": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.randn(shape),), path, dynamo=dynamo, verbose=False, **settings)


def can_export(module, shape, path):
    try:
        export(module, shape, path, dynamo=False)
    except RuntimeError:
        return False
    return True


def sample(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def is_right(model, place):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    arrays = list(np.load(place / "right.npz").values())
    for x, expected in zip(arrays[::2], arrays[1::2], strict=True):
        try:
            (result,) = session.run(None, {"x": x})
        except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
            return False
        if result.shape != expected.shape or not np.allclose(result, expected, rtol=1e-3, atol=1e-4):
            return False
    return True


def outcome(place, further_exports):
    """One of OUTCOMES, and what onnxkit said."""
    sizes = KINDS[place.name.split("-")[1]]
    edits = [onnxkit.edits.Dynamic("x", axis, name) for axis, name in sizes.axes.items()]
    like = {"like": [place / f"{index + 1}.onnx" for index in range(further_exports)]} if further_exports else {}
    try:
        result = onnxkit.edit(place / "0.onnx", edits, **like)
    except onnxkit.OnnxkitError as error:
        return "refused", str(error)
    verification = result.report.verification
    verdict = "passed" if verification.status == "passed" else "doubted"
    truth = "right" if is_right(result.to_proto(), place) else "wrong"
    return f"{verdict}, {truth}", verification.reason or ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--modules", default="", help="only these, separated by commas")
    parser.add_argument("--further", default="0,1,2", help="the numbers of further exports to try")
    parser.add_argument("--each", action="store_true", help="also print each export that is not passed and right")
    parser.add_argument("--no-export", action="store_true", help="judge what the folder holds")
    arguments = parser.parse_args()
    names = set(filter(None, arguments.modules.split(",")))
    if not arguments.no_export:
        export_all(arguments.folder, names)
    places = sorted(path.parent for path in arguments.folder.glob("*/right.npz"))
    places = [place for place in places if not names or place.name.split("-")[0] in names]
    print(f"| Further exports | {' | '.join(OUTCOMES)} |\n|--:|{'--:|' * len(OUTCOMES)}")
    for further_exports in map(int, arguments.further.split(",")):
        counts = Counter()
        for place in places:
            found, reason = outcome(place, further_exports)
            counts[found] += 1
            if arguments.each and found != OUTCOMES[0]:
                print(f"{place.name}: {found}: {reason}", flush=True)
        print(f"| {further_exports} | {' | '.join(str(counts[name]) for name in OUTCOMES)} |", flush=True)


if __name__ == "__main__":
    main()
