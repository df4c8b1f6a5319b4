"""Which files of a folder count as its data."""

from pathlib import Path

import pytest

from onnxkit.data.listing import data_in

PICTURES = ["cat/0.png", "cat/1.png", "dog/0.png"]


@pytest.mark.parametrize(
    ("files", "data"),
    [
        (["labels.npy", *PICTURES], PICTURES),
        (["labels.txt", *PICTURES], PICTURES),
        (["0.npz", *PICTURES], ["0.npz"]),
        (["train.npy", "other/0.npy", "other/1.npy"], ["train.npy"]),
    ],
)
def test_labels_beside_sorted_pictures_are_no_data(files, data):
    for name in files:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()
    assert data_in(Path("data")) == [Path("data", name) for name in data]
