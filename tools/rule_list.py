"""Writes docs/reference/rules.md from the rules' docstrings: python tools/rule_list.py"""

import re
from pathlib import Path

from onnxkit.rules import FAMILIES, rules_in

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "rules.md"
HEAD = """# Rules

These are the built-in rules, in the order in which they are tried. `--skip NAME` leaves one out, and
`onnxkit rules NAME --explain MODEL` says why one does not apply. `python tools/rule_list.py` writes this page.
"""


def cell(doc):
    """Outside backticks, the signs of a formula would be read as Markdown."""
    pieces = " ".join(doc.split()).split("`")
    escaped = (piece if index % 2 else re.sub(r"[*<]", r"\\\g<0>", piece) for index, piece in enumerate(pieces))
    return "`".join(escaped).replace("|", r"\|")


def page():
    lines = [HEAD.rstrip()]
    for family in FAMILIES:
        title = family.replace(".", ": ").replace("_", " ").capitalize()
        lines += ["", f"## {title}", "", "| Rule | What it does |", "|---|---|"]
        lines += [f"| `{rule.name}` | {cell(rule.doc)} |" for rule in rules_in(family)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
