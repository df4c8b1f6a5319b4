"""Writes docs/rules.md from the rules' docstrings: python tools/rule_list.py"""

import pkgutil
import re
from importlib import import_module
from pathlib import Path

import onnxkit.rules
from onnxkit import DEFAULT_RULES, Rule

PAGE = Path(__file__).parents[1] / "docs" / "rules.md"
HEAD = """# Rules

These are the built-in rules, in the order in which they are tried. `--skip NAME` leaves one out, and
`onnxkit rules NAME --explain MODEL` says why one does not apply. `python tools/rule_list.py` writes this page.
"""


def families():
    """For each rule, the module that defines it. One that re-exports it comes earlier in the walk."""
    found = pkgutil.walk_packages(onnxkit.rules.__path__, "onnxkit.rules.")
    modules = [import_module(info.name) for info in found]
    return {item: module for module in modules for item in vars(module).values() if isinstance(item, Rule)}


def cell(doc):
    """Outside backticks, the signs of a formula would be read as Markdown."""
    pieces = " ".join(doc.split()).split("`")
    escaped = (piece if index % 2 else re.sub(r"[*<]", r"\\\g<0>", piece) for index, piece in enumerate(pieces))
    return "`".join(escaped).replace("|", r"\|")


def page():
    homes, lines, last = families(), [HEAD.rstrip()], None
    for rule in DEFAULT_RULES:
        family = homes[rule].__name__.split(".")[2]
        if family != last:
            lines += ["", f"## {family.replace('_', ' ').capitalize()}", "", "| Rule | What it does |", "|---|---|"]
            last = family
        lines.append(f"| `{rule.name}` | {cell(rule.doc)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
