"""Combines the settings, their overrides and the flags into the keywords of one run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from onnxkit.options import table
from onnxkit.passes.edit import interface
from onnxkit.passes.edit.protocol import ModelEdit

Assignments: TypeAlias = Sequence[tuple[str, Any]]
"""The options of one table or one command line: pairs of name and value, in the order in which the user wrote them."""

_PLACE_OF_INTERFACE = "interface"
"""A name among the assignments that marks where the options of `table.INTERFACE` act, if edits come before them."""

_EDIT_FOR_OPTION: dict[str, Callable[[Any], ModelEdit]] = {
    "outputs": interface.Outputs,
    "inputs": interface.Inputs,
    "input_shapes": interface.InputShapes,
    "dims": interface.Dims,
    "freeze_initializers": lambda _: interface.FreezeInitializers(),
    "opset": interface.Opset,
}
"""How the command `edit` makes an edit of each of `table.EDITS_OF_EDIT`."""


def combined(sources: Iterable[Assignments], command: str) -> dict[str, Any]:
    """The options by name, with all edits under `edits`. A later source wins, but tables merge by key."""
    assignments: Assignments = []
    for source in sources:
        if command != "edit":
            source = _with_place_of_interface(source)
        assignments = [*_surviving(assignments, source), *source]
    keywords: dict[str, Any] = {}
    for name, value in assignments:
        edits = _as_edits(name, value, command)
        if edits is None:
            keywords[name] = added(keywords.get(name), value)
        else:
            keywords.setdefault("edits", []).extend(edits)
    return keywords


def added(earlier: Any, later: Any) -> Any:
    """The value of a flag that is given twice: lists and tables add up, and anything else is replaced."""
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    merged = dict(earlier)
    for key, value in later.items():
        merged[key] = added(earlier.get(key), value) if isinstance(value, dict) else value
    return merged


def parsed_edits(name: str, value: Sequence[str] | bool) -> list[ModelEdit]:
    """The edits that a flag or a setting stands for, from its arguments, or from the value of a switch."""
    from onnxkit import edits

    classes: list[type[ModelEdit]] = [getattr(edits, class_name) for class_name in edits.__all__]
    edit_class = next(candidate for candidate in classes if candidate.name in table.EDITS[name].flags)
    if isinstance(value, bool):
        return [edit_class.parse("")] if value else []
    return [edit_class.parse(text) for text in value]


def _with_place_of_interface(source: Assignments) -> Assignments:
    names = [name for name, _ in source]
    first = next((position for position, name in enumerate(names) if name in table.INTERFACE), 0)
    if not any(name in table.EDITS for name in names[:first]):
        return source
    return [*source[:first], (_PLACE_OF_INTERFACE, None), *source[first:]]


def _surviving(earlier: Assignments, later: Assignments) -> Assignments:
    """The earlier assignments that the later ones neither replace nor exclude."""
    replacements: dict[str, Any] = {}
    for name, value in later:
        replacements[name] = added(replacements.get(name), value)
    surviving = []
    for name, value in earlier:
        if isinstance(value, dict) and isinstance(replacements.get(name), dict):
            surviving.append((name, {key: item for key, item in value.items() if key not in replacements[name]}))
        elif name not in replacements and not _is_excluded(name, value, replacements):
            surviving.append((name, value))
    return surviving


def _is_excluded(name: str, value: Any, others: dict[str, Any]) -> bool:
    option = table.KEYWORDS.get(name)
    if option is None or not option.is_set(value):
        return False
    rivals = [rival for rival in table.KEYWORDS.values() if rival.conflicts_with(option)]
    return any(rival.name in others and rival.is_set(others[rival.name]) for rival in rivals)


def _as_edits(name: str, value: Any, command: str) -> list[ModelEdit] | None:
    """The edits that an option stands for in this command, or None if it is an ordinary option."""
    if name in table.EDITS:
        return list(value)
    if name == _PLACE_OF_INTERFACE:
        return [interface.Interface()]
    if command == "edit" and name in table.EDITS_OF_EDIT:
        return [_EDIT_FOR_OPTION[name](value)] if table.KEYWORDS[name].is_set(value) else []
    return None
