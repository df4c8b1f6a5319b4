"""Builds a decoder with random weights and ten times SmolLM2's size, for the quantiser's time and memory.

    python tools/benchmarks large_decoder SMOLLM2 FOLDER

SMOLLM2 is a folder with that model's config.json and tokenizer. FOLDER is written by onnxruntime-genai's builder.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 21,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "initializer_range": 0.02,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("smollm2", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(arguments.smollm2, **SIZES)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(scratch)
        transformers.AutoTokenizer.from_pretrained(arguments.smollm2).save_pretrained(scratch)
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
        places = ["-i", scratch, "-o", arguments.folder, "-c", Path(scratch, "cache")]
        subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True)


if __name__ == "__main__":
    main()
