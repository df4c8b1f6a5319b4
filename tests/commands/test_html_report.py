import math
from dataclasses import replace
from pathlib import Path

from models import parse

import onnxkit
from onnxkit.report.section import Curve, Section, Table

HOSTILE = "</title><img src=x onerror=alert(1)>"
MODEL = f"""g (float[n,32] "{HOSTILE}") => (float[n,32] y) <float[32,32] w = random, float[32] bias = random> {{
    copy = Identity("{HOSTILE}") product = MatMul(copy, w) y = Add(product, bias) }}"""
OVERFLOWING = """() => [...document.querySelectorAll('svg g')].filter(box => {
    const [frame, text, whole] = [box.querySelector('rect'), box.querySelector('text'), box.ownerSVGElement]
        .map(part => part.getBoundingClientRect());
    return text.width > frame.width || frame.left < whole.left || frame.right > whole.right;
}).length"""


def test_names_stay_text(cli, write):
    write(text=MODEL), write("second.onnx")
    assert cli("slim model.onnx second.onnx --report report.html").code == 0
    text = Path("report.html").read_text(encoding="utf-8")
    assert "<img" not in text
    assert "&lt;img src=x" in text
    assert text.count("<article>") == 2


def test_the_page_in_a_browser(page, tmp_path):
    curve = Curve("nodes kept", "error", [(0, math.inf), (1, 0.5), (2, 0.01), (8, 0.001)], marked=2)
    section = Section("precision", "half precision", ["a line"], [Table(["node"], [[HOSTILE]])], curve)
    report = replace(onnxkit.slim(parse(MODEL)).report, sections=[section])
    report.save(path := tmp_path / "report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    assert page.locator(".cards strong").all_inner_texts()[::2] == ["3 → 1", "passed"]
    assert page.get_by_role("cell", name=HOSTILE).count() == 2
    bars = page.locator(".chart tr", has_text="Gemm").locator("i")
    assert [bar.bounding_box()["width"] > 100 for bar in bars.all()] == [False, True]
    assert "float32 weights\t4.22 kB\t4.22 kB" in page.inner_text("body")
    assert page.locator("figcaption").all_inner_texts() == list(report.rules)
    fusion = page.locator("figure", has_text="Gemm")
    assert fusion.locator(".side-before .op text").all_text_contents() == ["MatMul", "Add"]
    assert fusion.locator(".side-after .op text").all_text_contents() == ["Gemm"]
    assert page.locator(".curve circle").count() == 3
    assert page.locator(".curve .marked title").text_content() == "2, 0.01"
    for width in (1200, 380):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OVERFLOWING) == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
