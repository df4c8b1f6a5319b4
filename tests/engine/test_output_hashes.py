from pathlib import Path

import output_hashes


def test_exact_results_change_only_on_purpose():
    """After a deliberate change to a rule, write the file again as tools/output_hashes.py says."""
    expected = Path(__file__).with_name("output_hashes.txt").read_text(encoding="utf-8")
    assert list(output_hashes.lines()) == expected.splitlines()
