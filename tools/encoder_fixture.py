"""Rebuilds fixtures/encoder.onnx: torch's export of a tiny transformer encoder with seeded random weights.

    python tools/encoder_fixture.py

Needs the `torch` extra. The TorchScript exporter is used because it records no source paths in the model.
"""

import math
import warnings
from pathlib import Path

import torch
from torch import nn

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 128, 128, 32, 4, 2
FIXTURE = Path(__file__).parent.parent / "fixtures" / "encoder.onnx"


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.attention_norm, self.output_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, hidden, bias):
        query, key, value = (self.heads(project(hidden)) for project in (self.query, self.key, self.value))
        scores = query @ key.transpose(-1, -2) / math.sqrt(WIDTH // HEADS) + bias
        context = (scores.softmax(-1) @ value).transpose(1, 2)
        hidden = self.attention_norm(hidden + self.output(context.reshape(*context.shape[:2], WIDTH)))
        return self.output_norm(hidden + self.feed_forward(hidden))

    @staticmethod
    def heads(projected):
        return projected.view(*projected.shape[:2], HEADS, WIDTH // HEADS).transpose(1, 2)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, input_ids, attention_mask):
        hidden = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        bias = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        for layer in self.layers:
            hidden = layer(hidden, bias)
        return hidden


def main():
    torch.manual_seed(0)
    encoder = Encoder().eval()
    with torch.no_grad():
        for weight in encoder.parameters():  # as after training, no norm has exactly ones and zeros
            weight += 0.05 * torch.randn_like(weight)
    ids, inputs, outputs = torch.randint(VOCABULARY, (2, 8)), ["input_ids", "attention_mask"], ["hidden_states"]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            encoder,
            (ids, torch.ones_like(ids)),
            FIXTURE,
            input_names=inputs,
            output_names=outputs,
            dynamic_axes={name: {0: "batch", 1: "sequence"} for name in (*inputs, *outputs)},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    main()
