import runpy
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

EXAMPLE = Path(__file__).parents[2] / "examples" / "clip.py"


def test_a_tiny_clip_matches_torch(tmp_path, capsys):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config={**tower, "vocab_size": 64, "max_position_embeddings": 16, "bos_token_id": 62, "eos_token_id": 63},
        vision_config={**tower, "image_size": 16, "patch_size": 8},
        projection_dim=16,
    )
    transformers.set_seed(0)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    words = [str(tmp_path / "clip"), "--output", str(tmp_path / "out"), "--batch-sizes", "1", "3", "--runs", "1"]
    differences = runpy.run_path(str(EXAMPLE))["main"](words)
    assert differences["float"] < 1e-4 < differences["quantised"] < 0.2
    assert capsys.readouterr().out.count("onnx, quantised") == 4
