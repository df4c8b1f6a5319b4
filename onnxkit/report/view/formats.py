"""Boxes as DOT, SVG or a page."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from itertools import count
from xml.etree import ElementTree

from onnxkit.errors import OptionError
from onnxkit.report import page
from onnxkit.report.markup import Markup, tag
from onnxkit.report.view.boxes import Box, Cluster, clusters_in
from onnxkit.terminal import printable

MOST_BOXES = 3000
"""The time that a layout takes grows faster than the graph."""
COLOURS = {"op": "#e8eefc", "port": "#eeeeee", "added": "#b9efc2", "removed": "#ffc9c4", "altered": "#ffe9a3"}
_LONGEST_LINE = 44
_SVG = "http://www.w3.org/2000/svg"
_STYLE = """body { font-family: sans-serif; background: #fff; color: #222; margin: 16px }
span { padding: 2px 8px; margin-right: 8px }
svg { max-width: max(100%, 1600px); height: auto }"""


def dot(whole: Cluster) -> str:
    ids = _ids(whole)
    edges = (f"{ids[source]} -> {ids[box]}" for box in ids for source in box.sources)
    defaults = (
        'graph [fontname="Helvetica", nodesep=0.25, ranksep=0.3, nslimit=4, mclimit=0.5]',
        'node [shape=box, style="filled,rounded", fontname="Helvetica", fontsize=10, color="#667085"]',
        'edge [color="#667085", arrowsize=0.6]',
    )
    return "\n".join(["digraph model {", *defaults, *_members(whole, ids, count()), *edges, "}", ""])


def _ids(whole: Cluster) -> dict[Box, str]:
    return {box: f"n{index}" for index, box in enumerate(whole.boxes())}


def _members(group: Cluster, ids: Mapping[Box, str], clusters: Iterator[int]) -> Iterator[str]:
    for member in group.members:
        for inner in clusters_in(member):
            yield f'subgraph cluster{next(clusters)} {{ label="{_text(inner.label)}"; labeljust=l; style=dashed'
            yield from (*_members(inner, ids, clusters), "}")
        if isinstance(member, Box):
            label = "\\n".join(map(_text, member.lines))
            yield f'{ids[member]} [label="{label}", fillcolor="{COLOURS[member.kind]}", class="{member.kind}"]'


def _text(line: str) -> str:
    """A line as a label's text, in which Graphviz reads backslashes and entities. A long one loses its middle."""
    line = printable(line if len(line) <= _LONGEST_LINE else f"{line[:12]}…{line[13 - _LONGEST_LINE :]}")
    return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def require_layout() -> None:
    if importlib.util.find_spec("pygraphviz") is None:
        raise OptionError("drawing needs the view extra: pip install 'onnxkit[view]'. A .dot file needs nothing")


def svg(whole: Cluster) -> str:
    """The boxes laid out. Each shows its full names when the pointer rests on it."""
    import pygraphviz

    if len(ids := _ids(whole)) > MOST_BOXES:
        raise OptionError(f"it has {len(ids):,} boxes, and at most {MOST_BOXES:,} are laid out; --around shows a part")
    picture = ElementTree.fromstring(pygraphviz.AGraph(string=dot(whole)).draw(format="svg", prog="dot"))
    titles = {name: "\n".join(map(printable, box.names)) for box, name in ids.items()}
    for title in picture.iter(f"{{{_SVG}}}title"):
        title.text = titles.get(title.text or "", "")
    ElementTree.register_namespace("", _SVG)
    return ElementTree.tostring(picture, "unicode")


def html(whole: Cluster, title: str) -> str:
    kinds = [kind for kind in ("added", "removed", "altered") if any(box.kind == kind for box in whole.boxes())]
    legend = tag("p", *(tag("span", kind, style=f"background:{COLOURS[kind]}") for kind in kinds))
    return page.document(title, Markup(_STYLE), tag("h1", title), legend, Markup(svg(whole)))
