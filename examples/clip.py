"""Export CLIP's two towers, slim and quantise them, and set them beside torch.

    python examples/clip.py openai/clip-vit-base-patch32 --images cat.jpg dog.jpg --labels "a cat" "a dog"
    python examples/clip.py path/to/folder
    python examples/clip.py random        ViT-B/32 with random weights, which needs no download

Needs onnxkit[cpu,torch] and transformers, and pillow for --images. Without images it uses noise, and without
labels random tokens; that shows the sizes and speeds, but only real data calibrates well.
"""

import argparse
from pathlib import Path

import torch
import transformers

import onnxkit


class Towers(torch.nn.Module):
    """Each method gives embeddings of unit length."""

    def __init__(self, clip):
        super().__init__()
        self.clip = clip

    def image(self, pixels):
        pooled = self.clip.vision_model(pixel_values=pixels).pooler_output
        return torch.nn.functional.normalize(self.clip.visual_projection(pooled), dim=-1)

    def text(self, ids):
        pooled = self.clip.text_model(input_ids=ids).pooler_output
        return torch.nn.functional.normalize(self.clip.text_projection(pooled), dim=-1)


def load(name):
    torch.manual_seed(0)
    if name == "random":
        return transformers.CLIPModel(transformers.CLIPConfig()).eval()
    return transformers.CLIPModel.from_pretrained(name, dtype=torch.float32).eval()


def pixels_of(name, config, images):
    if not images:
        return torch.randn(4, config.num_channels, config.image_size, config.image_size)
    pictures = [transformers.image_utils.load_image(str(path)) for path in images]
    return transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt").pixel_values


def ids_of(name, config, labels):
    if labels:
        return transformers.AutoTokenizer.from_pretrained(name)(labels, padding=True, return_tensors="pt").input_ids
    ids = torch.randint(config.vocab_size - 2, (4, min(12, config.max_position_embeddings)))
    ids[:, -1] = config.eos_token_id
    return ids


def convert(tower, name, data, axes, folder, max_error):
    """The files of the tower, in float and quantised."""
    exact, small = folder / f"{tower.__name__}.onnx", folder / f"{tower.__name__}.quant.onnx"
    exported = onnxkit.export(tower, data, exact, dynamic_axes={name: axes}, output_names=["embedding"]).report
    quantised = onnxkit.quantize(exact, small, calibration={name: data.numpy()}, max_error=max_error).report
    print(
        f"{tower.__name__} tower: {exported.before.nodes} nodes slimmed to {exported.after.nodes}; "
        f"{exported.after.size_bytes / 1e6:.1f} MB quantised to {quantised.after.size_bytes / 1e6:.1f} MB"
    )
    return exact, small


class Tower(torch.nn.Module):
    """One method as a module, which is what `bench` times."""

    def __init__(self, method):
        super().__init__()
        self.forward = method


@torch.no_grad()
def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name, a folder, or `random`")
    parser.add_argument("--images", nargs="+", type=Path)
    parser.add_argument("--labels", nargs="+")
    parser.add_argument("--output", type=Path, default=Path("clip-onnx"), help="the folder to write to")
    parser.add_argument("--max-error", type=float, default=0.05)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--runs", type=int, default=10)
    given = parser.parse_args(words)

    clip = load(given.model)
    towers = Towers(clip)
    pixels = pixels_of(given.model, clip.config.vision_config, given.images)
    ids = ids_of(given.model, clip.config.text_config, given.labels)
    given.output.mkdir(parents=True, exist_ok=True)
    images = convert(towers.image, "pixels", pixels, ["batch"], given.output, given.max_error)
    texts = convert(towers.text, "ids", ids, ["batch", "length"], given.output, given.max_error)

    expected = clip(input_ids=ids, pixel_values=pixels).logits_per_image.softmax(-1)
    print(f"\nprobabilities from torch, by image and label:\n{expected.numpy().round(4)}")
    differences = {}
    for kind, image, text in zip(("float", "quantised"), images, texts, strict=True):
        similarity = onnxkit.Runner(image)(pixels) @ onnxkit.Runner(text)(ids).T
        probabilities = (clip.logit_scale.exp() * similarity).softmax(-1)
        differences[kind] = (probabilities - expected).abs().max().item()
        print(
            f"\nfrom ONNX, {kind}, which differ by at most {differences[kind]:.1e}:\n{probabilities.numpy().round(4)}"
        )

    for tower, (exact, small), feed in ((towers.image, images, {"pixels": pixels}), (towers.text, texts, {"ids": ids})):
        models = {"torch": Tower(tower), "onnx": exact, "onnx, quantised": small}
        arrays = {name: data.numpy() for name, data in feed.items()}
        timings = onnxkit.bench(models, batch_sizes=given.batch_sizes, feeds=arrays, runs=given.runs, warmup=1)
        print(f"\n{tower.__name__} tower\n{timings}")
    return differences


if __name__ == "__main__":
    main()
