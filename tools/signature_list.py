"""Writes docs/reference/signatures.md from the public functions and edits: python tools/signature_list.py"""

import inspect
from pathlib import Path

from rule_list import cell

import onnxkit

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "signatures.md"
HEAD = """# Signatures

[Options](options.md) lists the keywords that `**options` stands for, and `help()` gives a whole docstring.
`python tools/signature_list.py` writes this page.
"""


class Spelled(str):
    """A default that a signature shows as this text."""

    __repr__ = str.__str__


def plain(parameter):
    """The parameter without its annotation, and with a default that a user could type."""
    default = parameter.default
    if default is onnxkit.DEFAULT_RULES:
        default = Spelled("DEFAULT_RULES")
    elif repr(default) == "<factory>":
        default = Spelled("...")
    return parameter.replace(annotation=parameter.empty, default=default)


def call(name, target):
    parameters = map(plain, inspect.signature(target).parameters.values())
    return f"`{name}{inspect.Signature(list(parameters))}`"


def page():
    lines = [HEAD, "## Functions", "", "| In `onnxkit` | Summary |", "|---|---|"]
    for name in onnxkit.__all__:
        function = getattr(onnxkit, name)
        if inspect.isfunction(function):
            summary = inspect.getdoc(function).partition("\n\n")[0]
            lines.append(f"| {call(name, function)} | {cell(summary)} |")
    lines += ["", "## Edits", "", "These classes are in `onnxkit.edits`, and [Edits](edits.md) describes them.", ""]
    lines += [f"- {call(name, getattr(onnxkit.edits, name))}" for name in onnxkit.edits.__all__]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
