"""Writes the typed keywords and the reference page from the table of options: python tools/option_list.py"""

import ast
import inspect
import re
from pathlib import Path

import onnxkit
from onnxkit.options import table

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference" / "options.md"
MODULE = ROOT / "onnxkit" / "options" / "keywords.py"
COMMANDS = list(dict.fromkeys(command for option in table.OPTIONS.values() for command in option.commands))
FAMILIES = ["RUNNING", "COMPARING", "WRITING", "REWRITING", "COMPRESSING"]
"""Sets of commands in the table, each within the one before. Their shared keywords become base classes."""

MODULE_HEAD = '''"""The keywords of each of the library's functions, for type checkers. None stands for the default.

`python tools/option_list.py` writes this file from `table.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict
'''
PAGE_HEAD = """# Options

Each row gives an option's flag, its key in a settings file, its keyword in the library, and the commands that take it.
A key may be written with `-` or `_`. A flag that takes a list or a table may be repeated. In the library, the edits are
classes in `onnxkit.edits`. So are `--opset` and the options that cut the graph and set sizes, for the function `edit`.

`python tools/option_list.py` writes this page.
"""


def keyword_type(name):
    """A list may also be given as one item, or as any iterable."""
    annotation = table.LibraryOptions.__annotations__[name].removesuffix(" | None")
    if table.KEYWORDS[name].kind.is_list:
        item = re.fullmatch(r"Sequence\[(.*)\]", annotation)[1]
        annotation = f"{item} | Iterable[{item}]"
    return f"{annotation} | None"


def typed_dict(name, base, keywords):
    lines = [f"class {name}({base}, total=False):"]
    lines += [f"    {keyword}: {keyword_type(keyword)}" for keyword in keywords] or ["    pass"]
    return "\n".join(lines) + "\n"


def common_keywords(commands):
    return [name for name in table.KEYWORDS if all(name in table.keywords_of(command) for command in commands)]


def keyword_class(name, commands, families):
    """The class inherits from that of the smallest family that holds these commands."""
    holding = [family for family in families if set(commands) <= set(getattr(table, family))]
    if not holding:
        return typed_dict(name, "TypedDict", common_keywords(commands))
    inherited = common_keywords(getattr(table, holding[-1]))
    own = [keyword for keyword in common_keywords(commands) if keyword not in inherited]
    return typed_dict(name, f"_{holding[-1].title()}", own)


def module():
    source = inspect.getsource(table)
    imports = next(node for node in ast.parse(source).body if isinstance(node, ast.If))
    parts = [f"{MODULE_HEAD}\n{ast.get_source_segment(source, imports)}\n"]
    for position, family in enumerate(FAMILIES):
        parts.append(keyword_class(f"_{family.title()}", getattr(table, family), FAMILIES[:position]))
    for command in COMMANDS:
        if command in onnxkit.__all__ and table.keywords_of(command):
            parts.append(keyword_class(f"{command.title()}Keywords", [command], FAMILIES))
    return "\n\n".join(parts)


def flag_cell(option):
    return ", ".join(f"`{flag} {option.metavar}`" if option.metavar else f"`{flag}`" for flag in option.flags)


def keyword_cell(option):
    if option.name not in table.KEYWORDS:
        return ""
    return f"`{option.name}=False`" if option.default is True else f"`{option.name}`"


def setting_cell(option):
    if not option.is_setting:
        return ""
    return f"`{option.key} = false`" if option.default is True else f"`{option.key}`"


def effect_cell(option):
    commands_by_text = {}
    for command in option.commands:
        commands_by_text.setdefault(option.help_for(command), []).append(command)
    if len(commands_by_text) == 1:
        (text,) = commands_by_text
        return sentence(text)
    return " ".join(f"{', '.join(f'`{name}`' for name in names)}: {text}." for text, names in commands_by_text.items())


def sentence(text):
    starts_with_a_name = text.startswith("onnxruntime")
    return f"{text if starts_with_a_name else text[0].upper() + text[1:]}."


def row(option):
    cells = [flag_cell(option), setting_cell(option), keyword_cell(option), ", ".join(option.commands)]
    return f"| {' | '.join(cells)} | {effect_cell(option)} |"


def page():
    lines = [PAGE_HEAD.rstrip()]
    for group in table.GROUPS:
        lines += ["", f"## {group.title.capitalize()}", ""]
        lines += ["| Flag | Setting | Keyword | Commands | Effect |", "|---|---|---|---|---|"]
        lines += [row(option) for option in table.OPTIONS.values() if option.group == group.title]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(page(), encoding="utf-8")
    MODULE.write_text(module(), encoding="utf-8")
