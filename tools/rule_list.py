"""Writes rules.md and lowerings.md in docs/reference from the rules' docstrings: python tools/rule_list.py"""

import re
from pathlib import Path

from onnxkit.passes.definitions import DEFINITIONS
from onnxkit.rules import FAMILIES, lowering, rules_in

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
LOWERINGS_HEAD = """# Lowerings

For a node that [a target lacks](engines.md#lowering), these are tried in order. `--skip NAME` leaves one out.
`python tools/rule_list.py` writes this page.
"""
HEAD = """# Rules

These are the built-in rules, in the order in which they are tried. `--skip NAME` leaves one out, and
`onnxkit rules NAME --explain MODEL` says why one does not apply. `python tools/rule_list.py` writes this page.
"""


def cell(doc):
    """Outside backticks, the signs of a formula would be read as Markdown."""
    pieces = " ".join(doc.split()).split("`")
    escaped = (piece if index % 2 else re.sub(r"[*<]", r"\\\g<0>", piece) for index, piece in enumerate(pieces))
    return "`".join(escaped).replace("|", r"\|")


def page_of(head, families, noun):
    lines = [head.rstrip()]
    for family, rules in families.items():
        title = family.replace(".", ": ").replace("_", " ").capitalize()
        lines += ["", f"## {title}", "", f"| {noun} | What it does |", "|---|---|"]
        lines += [f"| `{rule.name}` | {cell(rule.doc)} |" for rule in rules]
    return "\n".join(lines) + "\n"


def page():
    return page_of(HEAD, {family: rules_in(family) for family in FAMILIES}, "Rule")


def lowerings_page():
    families = {family: rules_in(f"lowering.{family}") for family in lowering.FAMILIES}
    return page_of(LOWERINGS_HEAD, families | {"definitions": DEFINITIONS}, "Lowering")


if __name__ == "__main__":
    (REFERENCE / "rules.md").write_text(page(), encoding="utf-8")
    (REFERENCE / "lowerings.md").write_text(lowerings_page(), encoding="utf-8")
