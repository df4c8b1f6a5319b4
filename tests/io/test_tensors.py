"""The shortcuts that read a part of a weight agree with reading all of it."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxkit.graph import tensors
from onnxkit.graph.data_file import DataFile

SHAPES = [(5000,), (300, 1100), (1100, 300), (40, 30, 3, 3), (1, 70000)]


def stored(folder, array):
    """At an offset that is no multiple of an element's size."""
    (path := folder / "weights").write_bytes(b"odd" + array.tobytes())
    return tensors.FileTensor(DataFile.at(path), 3, ir.DataType.from_numpy(array.dtype), array.shape)


def derivations(tensor, array, rng):
    factors = rng.standard_normal(array.shape[-1]).astype(array.dtype)
    yield tensor, array
    yield tensors.transposed(tensor), array.T
    yield tensors.scaled(tensor, factors), array * factors
    yield tensors.scaled(tensors.scaled(tensor, factors), factors), array * factors * factors
    yield tensors.transposed(tensors.scaled(tensor, factors)), (array * factors).T
    yield tensors.scaled(tensors.transposed(tensor), factors[:1]), array.T * factors[:1]
    yield (
        tensors.scaled(tensor, np.stack([factors] * 2)[:, *[None] * (array.ndim - 1)]),
        np.stack([array * factors] * 2),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", SHAPES)
def test_parts_and_chunks_of_a_derived_weight_are_those_of_the_whole(tmp_path, shape, dtype):
    rng = np.random.default_rng(0)
    array = rng.standard_normal(shape).astype(dtype)
    for tensor, whole in derivations(stored(tmp_path, array), array, rng):
        assert tensors.sample(tensor) == tensors.sample(tensors.from_array(whole))
        assert b"".join(tensors.chunks(tensor)) == whole.tobytes()
        np.testing.assert_array_equal(tensors.first_row(tensor), whole[0])
        np.testing.assert_array_equal(tensors.first_column(tensor), whole.reshape(len(whole), -1)[:, 0])


def test_a_small_weight_is_not_changed_through_an_array_that_was_read_before(tmp_path):
    tensor = stored(tmp_path, np.ones(300, np.float32))
    tensor.numpy()[:] = 7
    assert (tensor.numpy() == 1).all()


def test_each_load_reads_a_small_weight_anew_although_the_file_looks_the_same(tmp_path):
    path = stored(tmp_path, np.ones(300, np.float32)).file.path
    mapped = np.memmap(path, np.float32, "r+", 3)
    for number in (3, 5, 7):
        mapped[:] = number
        assert (tensors.FileTensor(DataFile.at(path), 3, ir.DataType.FLOAT, [300]).numpy() == number).all()
