from collections import Counter

from fuzz_files import mutant, nested_model, outcome


def test_a_mutated_file_is_refused_or_read_as_onnx_reads_it(tmp_path):
    originals, counts = [nested_model()], Counter()
    for seed in range(400):
        (path := tmp_path / "model.onnx").write_bytes(mutant(originals, seed))
        counts[outcome(path)] += 1
    assert min(counts["loaded"], counts["refused"]) > 80
