"""Between torch's tensors and numpy's arrays. numpy itself has no bfloat16, so that crosses as its bits."""

from __future__ import annotations

import sys
from typing import Any

import ml_dtypes
import numpy as np

from onnxkit.graph.tensors import Array


def is_tensor(item: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(item, torch.Tensor)


def to_array(tensor: Any) -> Array:
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy())


def to_tensor(array: Array) -> Any:
    """A tensor with a copy of the array, which a module is free to change."""
    import torch

    copy = np.array(array, order="C")
    if copy.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)
