"""Writes docs/rules.md from the rules' docstrings: python tools/rule_list.py"""

import re
from pathlib import Path

import onnxkit.rules
from onnxkit import DEFAULT_RULES

PAGE = Path(__file__).parents[1] / "docs" / "rules.md"
HEAD = """# Rules

These are the built-in rules, in the order in which they are tried. `--skip NAME` leaves one out, and
`onnxkit rules NAME --explain MODEL` says why one does not apply. `python tools/rule_list.py` writes this page.
"""


def families():
    """For each decorated function, the file or folder under onnxkit/rules that defines it."""
    root = Path(onnxkit.rules.__file__).parent
    return {
        name: path.relative_to(root).parts[0].removesuffix(".py")
        for path in sorted(root.rglob("*.py"))
        for name in re.findall(r"^(?:@.*|\))\ndef (\w+)", path.read_text(encoding="utf-8"), re.M)
    }


def cell(doc):
    """Outside backticks, the signs of a formula would be read as Markdown."""
    pieces = " ".join(doc.split()).split("`")
    escaped = (piece if index % 2 else re.sub(r"[*<]", r"\\\g<0>", piece) for index, piece in enumerate(pieces))
    return "`".join(escaped).replace("|", r"\|")


def page():
    homes, lines, last = families(), [HEAD.rstrip()], None
    for rule in DEFAULT_RULES:
        family = homes.get(rule.name, last)
        if family != last:
            lines += ["", f"## {family.replace('_', ' ').capitalize()}", "", "| Rule | What it does |", "|---|---|"]
            last = family
        lines.append(f"| `{rule.name}` | {cell(rule.doc)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
