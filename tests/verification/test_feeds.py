"""Feeds that are made unaided, and those that the user gives."""

import numpy as np
import pytest
from models import parse

import onnxkit
from onnxkit.data.reader import Data
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference, VerificationOptions

TEXT = """g (int64[B,S] ids, int64[B,S] attention_mask) => (float[B,S,2] y)
    <float[50,2] table = random, int64[1] last = {-1}>
    { e = Gather(table, ids)  f = Cast <to = 1> (attention_mask)  m = Unsqueeze(f, last)  y = Mul(e, m) }"""


def feeds(text, given=()):
    comparison = Reference.of(Executable(onnxkit.load(parse(text))), VerificationOptions(Data.of(given).feeds()))
    assert comparison.obstacle is None
    return comparison.feeds


def test_every_dynamic_size_differs_between_feeds():
    first, second = (feed["ids"].shape for feed in feeds(TEXT)[:2])
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_token_ids_span_the_table():
    ids = np.concatenate([feed["ids"].ravel() for feed in feeds(TEXT)])
    assert 0 <= ids.min() < 10 and 40 <= ids.max() < 50


def test_masks_are_padded_on_either_side():
    rows = [row for feed in feeds(TEXT) for row in feed["attention_mask"]]
    assert {(row[0], row[-1]) for row in rows} == {(1, 1), (0, 1), (1, 0)}


@pytest.mark.parametrize(("total", "name"), [("T", "attention_mask"), ("T", "bias"), ('"P + S"', "bias")])
def test_a_cache_and_the_new_tokens_add_up_to_the_total(total, name):
    found = feeds(f"""g (float[B,2,P,4] past, float[B,2,S,4] new, float[B,{total}] {name}) => (float[B,2,?,4] y)
        <int64[2] axes = {{1, 3}}>
        {{ all = Concat <axis = 2> (past, new)  m = Unsqueeze({name}, axes)  y = Mul(all, m) }}""")
    assert len({feed["past"].shape for feed in found}) > 1
    assert all(feed["past"].shape[2] + feed["new"].shape[2] == feed[name].shape[1] for feed in found[:2])


def test_an_image_gets_the_one_size_that_the_model_takes():
    found = feeds("""g (float[B,1,H,W] x) => (float[B,2] y) <float[49,2] w = random>
        { p = MaxPool <kernel_shape = [32, 32], strides = [32, 32]> (x)  f = Flatten(p)  y = MatMul(f, w) }""")
    assert len(found) >= 2
    assert all((feed["x"].shape[2] // 32) * (feed["x"].shape[3] // 32) == 49 for feed in found)


def test_an_image_that_is_halved_and_doubled_gets_sizes_that_divide():
    found = feeds("""g (float[B,1,H,W] x) => (float[B,2,H,W] y) <float[4] s = {1, 1, 64, 64}>
        { p = MaxPool <kernel_shape = [64, 64], strides = [64, 64]> (x)  u = Resize(p, "", s)
          y = Concat <axis = 1> (x, u) }""")
    assert len({feed["x"].shape[2:] for feed in found}) > 1


def test_sequences_stay_within_a_table_of_positions():
    found = feeds("""g (float[B,S,2] x) => (float[B,S,2] y) <float[5,2] table = random, int64[1] zero = {0}>
        { n = Shape <start = 1, end = 2> (x)  p = Slice(table, zero, n)  y = Add(x, p) }""")
    assert 1 < max(feed["x"].shape[1] for feed in found) <= 5


def test_data_that_gives_nan_is_replaced():
    assert all((feed["x"] > 0).all() for feed in feeds("g (float[N,8] x) => (float[N,8] y) { y = Log(x) }")[:2])


def test_both_branches_of_a_flag_run():
    found = feeds("g (bool c, float[2] x) => (float[2] y) { n = Neg(x)  y = Where(c, x, n) }")
    assert {bool(feed["c"]) for feed in found} == {True, False}


def test_the_forms_of_feed(tmp_path):
    ids = np.array([[1, 2, 3, 4, 5]], np.int32)
    np.savez(tmp_path / "all.npz", ids=ids, attention_mask=np.ones((1, 5)))
    np.save(tmp_path / "ids.npy", ids)
    for given in (tmp_path / "all.npz", f"ids:{tmp_path / 'ids.npy'}", {"ids": ids}):
        feed = feeds(TEXT, given)[0]
        assert (feed["ids"].tolist(), feed["ids"].dtype, feed["attention_mask"].shape) == (ids.tolist(), "i8", (1, 5))
    assert {feed["attention_mask"].shape for feed in feeds(TEXT, "ids:2,77")} == {(2, 77)}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("idz:2,3", "did you mean 'ids'"),
        ("ids:2,3,4", "has the shape"),
        ("ids", "FILE.npz"),
        ("missing.npz", "cannot read the feed"),
        ({"ids": np.array([[0.5]])}, "cannot hold"),
        ({"ids": np.array([[99]])}, "does not run on the given feed"),
    ],
)
@pytest.mark.parametrize("fp16", [False, True])
def test_a_bad_feed_is_named(given, message, fp16):
    with pytest.raises(onnxkit.OptionError, match=message):
        onnxkit.slim(parse(TEXT), feeds=given, fp16=fp16)
