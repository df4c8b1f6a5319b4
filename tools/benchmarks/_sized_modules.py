"""Small torch modules whose exports hold their input's size in some constant, and a few that do not."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 6
"""Of a sequence's features, and of a picture's channels."""


class Module(nn.Module):
    """Calls a function with its input and with some seeded layers."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.linear, self.qkv, self.norm = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)
        self.table, self.token = nn.Embedding(200, WIDTH), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.lstm, self.gru = nn.LSTM(WIDTH, 5, batch_first=True), nn.GRU(WIDTH, 5, batch_first=True)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.causal, self.conv1 = nn.Conv1d(WIDTH, WIDTH, 3, padding=2), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.conv, self.down = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, WIDTH, 3, 2, 1)
        self.wide, self.up = nn.Conv2d(WIDTH, 12, 1), nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2)
        self.patches = nn.Conv2d(WIDTH, WIDTH, 4, 4)
        self.groups, self.instance = nn.GroupNorm(2, WIDTH), nn.InstanceNorm2d(WIDTH, affine=True)

    def forward(self, x):
        return self.function(self, x)


def length(x):
    """As a plain number, which even the tracer does not follow."""
    return int(x.shape[1])


def sides(x):
    return int(x.shape[2]), int(x.shape[3])


def attend(m, x, mask=0):
    q, k, v = m.qkv(x).reshape(1, x.shape[1], 3, 2, 3).permute(2, 0, 3, 1, 4)
    weights = (q @ k.transpose(2, 3) / math.sqrt(3) + mask).softmax(-1)
    return (weights @ v).transpose(1, 2).reshape(x.shape)


def distances(x):
    places = torch.arange(length(x))
    return (places[:, None] - places[None]).abs().float()


def sinusoids(x):
    angles = torch.arange(length(x))[:, None] * torch.tensor([1.0, 0.1, 0.01])
    return torch.cat([angles.sin(), angles.cos()], -1)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def in_windows(m, x):
    height, width = sides(x)
    windows = x.reshape(1, WIDTH, height // 4, 4, width // 4, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 16, WIDTH)
    mixed = (windows @ windows.transpose(1, 2)).softmax(-1) @ m.linear(windows)
    return mixed.reshape(1, height // 4, width // 4, 4, 4, WIDTH).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


def grid(x):
    rows, columns = torch.meshgrid(*(torch.arange(side) for side in sides(x)), indexing="ij")
    return torch.stack([columns, rows]).float()[None]


def centre(x):
    top, left = ((side - 4) // 2 for side in sides(x))
    return x[:, :, top : top + 4, left : left + 4]


def heads(m, x):
    return torch.cat([m.conv(x).reshape(1, WIDTH, -1), m.down(x).reshape(1, WIDTH, -1)], 2)


SEQUENCES = {
    "layers": lambda m, x: m.norm(m.linear(x).relu() + x),
    "conv1d": lambda m, x: m.conv1(x.transpose(1, 2)).transpose(1, 2),
    "attention": attend,
    "torch_attention": lambda m, x: m.attention(x, x, x, need_weights=False)[0],
    "lstm": lambda m, x: m.lstm(x)[0],
    "gru_last": lambda m, x: m.gru(x)[0][:, -1],
    "mean": lambda m, x: m.linear(x).mean(1),
    "first": lambda m, x: m.linear(x)[:, 0],
    "last_by_sign": lambda m, x: m.linear(x)[:, -1],
    "last_by_length": lambda m, x: m.linear(x)[:, length(x) - 1],
    "middle": lambda m, x: m.linear(x)[:, length(x) // 2],
    "fifteenth": lambda m, x: m.linear(x)[:, 15],
    "last_three": lambda m, x: m.linear(x)[:, length(x) - 3 :],
    "first_half": lambda m, x: m.linear(x)[:, : length(x) // 2],
    "first_eight": lambda m, x: m.linear(x)[:, :8],
    "differences": lambda m, x: x[:, 1:] - x[:, : length(x) - 1],
    "differences_by_sign": lambda m, x: x[:, 1:] - x[:, :-1],
    "every_other": lambda m, x: x[:, ::2] + x[:, 1::2],
    "halves": lambda m, x: torch.mul(*x.chunk(2, 1)),
    "split_off_one": lambda m, x: x.split([1, length(x) - 1], 1)[1],
    "global_max_pool": lambda m, x: F.max_pool1d(x.transpose(1, 2), length(x)).flatten(1),
    "global_average_pool": lambda m, x: F.avg_pool1d(x.transpose(1, 2), length(x)).flatten(1),
    "adaptive_pool_to_4": lambda m, x: F.adaptive_avg_pool1d(x.transpose(1, 2), 4),
    "pool_of_2": lambda m, x: F.max_pool1d(x.transpose(1, 2), 2),
    "sum_over_length": lambda m, x: x.sum(1) / length(x),
    "sum_by_reciprocal": lambda m, x: x.sum(1) * (1 / length(x)),
    "sum_over_root": lambda m, x: x.sum(1) / math.sqrt(length(x)),
    "sum_over_sixteen": lambda m, x: x.sum(1) / 16,
    "variance": lambda m, x: x.var(1),
    "norm_over_length": lambda m, x: F.layer_norm(x, (length(x), WIDTH)),
    "running_mean": lambda m, x: x.cumsum(1) / torch.arange(1, length(x) + 1)[:, None],
    "log_length_scale": lambda m, x: m.linear(x) * math.log(length(x)),
    "top_quarter": lambda m, x: x.topk(length(x) // 4, 1)[0],
    "sorted": lambda m, x: x.sort(1)[0],
    "causal_trim": lambda m, x: m.causal(x.transpose(1, 2))[:, :, : length(x)],
    "causal_trim_by_sign": lambda m, x: m.causal(x.transpose(1, 2))[:, :, :-2],
    "pad_to_64": lambda m, x: F.pad(x, (0, 0, 0, 64 - length(x))),
    "pad_to_a_multiple": lambda m, x: F.pad(x, (0, 0, 0, -length(x) % 5)),
    "windows_of_4": lambda m, x: x.reshape(1, length(x) // 4, 4, WIDTH).mean(2),
    "four_windows": lambda m, x: x.reshape(1, 4, length(x) // 4, WIDTH).mean(2),
    "stacked_frames": lambda m, x: x.reshape(1, length(x) // 2, 2 * WIDTH),
    "sliding_windows": lambda m, x: x.unfold(1, 4, 2).mean(-1),
    "rolled": lambda m, x: x.roll(3, 1),
    "flipped": lambda m, x: x.flip(1),
    "reversed_by_index": lambda m, x: x[:, torch.arange(length(x) - 1, -1, -1)],
    "positions": lambda m, x: x + m.table(torch.arange(length(x))),
    "sliced_table": lambda m, x: x + m.table.weight[: length(x)],
    "sinusoids": lambda m, x: x + sinusoids(x),
    "ramp": lambda m, x: x * (torch.arange(length(x)) / length(x))[:, None],
    "causal_mask": lambda m, x: attend(m, x, torch.full((length(x), length(x)), -1e9).triu(1)),
    "distance_bias": lambda m, x: attend(m, x, -distances(x)),
    "band_mask": lambda m, x: attend(m, x, (distances(x) > 2) * -1e9),
    "class_token": lambda m, x: attend(m, torch.cat([m.token, x], 1))[:, 0],
    "repeated_summary": lambda m, x: torch.cat([x, x.mean(1, keepdim=True).repeat(1, length(x), 1)], 2),
    "expanded_summary": lambda m, x: x.amax(1, keepdim=True).expand(1, length(x), WIDTH),
}
"""Each takes [1, length, 6]."""

PICTURES = {
    "conv_net": lambda m, x: m.linear(F.adaptive_avg_pool2d(F.max_pool2d(m.down(m.conv(x).relu()), 2), 1).flatten(1)),
    "excitation": lambda m, x: x * m.linear(x.mean((2, 3))).sigmoid()[:, :, None, None],
    "down_and_up": lambda m, x: m.up(m.down(x)) + x,
    "detector_heads": heads,
    "group_norm": lambda m, x: m.groups(m.conv(x)),
    "instance_norm": lambda m, x: m.instance(m.conv(x)),
    "global_pool": lambda m, x: F.avg_pool2d(m.down(x), [(side + 1) // 2 for side in sides(x)]),
    "adaptive_max_pool": lambda m, x: F.adaptive_max_pool2d(m.conv(x), 1),
    "adaptive_pool_to_2": lambda m, x: F.adaptive_avg_pool2d(m.conv(x), 2),
    "strip_pool": lambda m, x: x + F.adaptive_avg_pool2d(x, (sides(x)[0], 1)),
    "sum_over_area": lambda m, x: x.sum((2, 3)) / math.prod(sides(x)),
    "gram": lambda m, x: x.flatten(2) @ tokens(x) / (WIDTH * math.prod(sides(x))),
    "doubled": lambda m, x: F.interpolate(m.conv(x), scale_factor=2.0, mode="bilinear"),
    "resized_back": lambda m, x: x + F.interpolate(m.down(x), sides(x), mode="bilinear"),
    "mask_at_full_size": lambda m, x: F.interpolate(m.patches(x), sides(x), mode="bilinear"),
    "resized_to_32": lambda m, x: m.conv(F.interpolate(x, (32, 32), mode="bilinear")),
    "pooled_and_spread": lambda m, x: torch.cat([x, F.interpolate(x.mean((2, 3), keepdim=True), sides(x))], 1),
    "pixel_shuffle": lambda m, x: F.pixel_shuffle(m.wide(x), 2),
    "pixel_unshuffle": lambda m, x: F.pixel_unshuffle(x, 2),
    "focus": lambda m, x: torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2]], 1),
    "channel_shuffle": lambda m, x: m.conv(x.reshape(1, 2, 3, *sides(x)).transpose(1, 2).reshape(x.shape)),
    "tokens_and_back": lambda m, x: m.conv(attend(m, tokens(x)).transpose(1, 2).reshape(x.shape)),
    "turned_tokens": lambda m, x: m.linear(tokens(x.transpose(2, 3))).reshape(1, *sides(x)[::-1], WIDTH),
    "patch_tokens": lambda m, x: attend(m, tokens(m.patches(x))).mean(1),
    "windows": in_windows,
    "centre_crop": lambda m, x: centre(m.conv(x)),
    "border_off": lambda m, x: m.conv(x)[:, :, 1 : sides(x)[0] - 1, 1 : sides(x)[1] - 1],
    "reflected": lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1), mode="reflect")),
    "coordinates": lambda m, x: torch.cat([x, grid(x)], 1),
    "scaled_boxes": lambda m, x: tokens(x[:, :2]).sigmoid() * torch.tensor(sides(x)[::-1]),
}
"""Each takes [1, 6, height, width]."""
