import torch


class Doubler(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class build(torch.nn.Embedding):
    def __init__(self):
        super().__init__(9, 4)

    def forward(self, ids):
        return super().forward(ids)

    def encode_text(self, ids):
        return self(ids).mean(1)
