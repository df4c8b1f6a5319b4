from pathlib import Path

import onnxkit

FIXTURE = Path(__file__).parents[2] / "fixtures" / "encoder.onnx"


def test_the_fixture_slims_and_verifies():
    report = onnxkit.slim(FIXTURE, strict=True).report
    assert report.verification.status == "passed"
    assert report.after.nodes < 0.75 * report.before.nodes


def test_the_fixture_is_small_and_holds_no_source_path():
    data = FIXTURE.read_bytes()
    assert len(data) < 200_000
    assert b".py" not in data
