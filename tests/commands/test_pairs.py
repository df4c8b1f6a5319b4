import pytest

from onnxkit.pairs import key_and_text, pair, pairs


def test_a_name_may_hold_the_separator():
    assert pair("a=b=c") == ("a=b", "c")
    assert pair("onnx::Add_7:0=batch", ":") == ("onnx::Add_7", "0=batch")


def test_commas_separate_pairs_unless_they_are_part_of_a_name():
    assert pairs("a=1, b=2") == [("a", "1"), ("b", "2")]
    assert pairs("max(a,b)=1") == [("max(a,b)", "1")]


def test_free_text_may_hold_the_separator_or_be_empty():
    assert key_and_text("url=?a=1") == ("url", "?a=1")
    assert key_and_text("url=") == ("url", "")


@pytest.mark.parametrize(("read", "text"), [(pair, "a"), (pair, "=b"), (pairs, "a=1,b="), (key_and_text, "=b")])
def test_a_missing_side_is_refused(read, text):
    with pytest.raises(ValueError, match="expected"):
        read(text)
