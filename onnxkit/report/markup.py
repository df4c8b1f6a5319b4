"""Builds HTML in which every string is text, unless it was itself built here."""

from __future__ import annotations

from html import escape

from onnxkit.terminal import printable


class Markup(str):
    """HTML that is safe to embed as it is."""

    pass


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """An element whose children and attributes are escaped. `class_` stands for `class`."""
    inside = "".join(child if isinstance(child, Markup) else escape(printable(child)) for child in children)
    rounded = {
        key.rstrip("_"): f"{value:.1f}" if isinstance(value, float) else value for key, value in attributes.items()
    }
    spelled = "".join(f' {key}="{escape(printable(str(value)))}"' for key, value in rounded.items() if value != "")
    return Markup(f"<{name}{spelled}>{inside}</{name}>")
