from itertools import combinations

import pytest

from proxy.bench.report import Bars, Columns, Lines, Report
from tests.bench.browser import browse, needs_chromium

LONG = "HuggingFaceTB/SmolLM2-1.7B-Instruct, speculative decoding on vs off"
PLOTS = [
    Bars("Bars", [(LONG, 0.97, 0.5, 1.31), ("x" * 90, 12.3, 11, 14.5), ("nothing", 0, 0, 0)]),
    Lines("Lines", {f"parser {n}, qwen3-coder": {1: n, 10: 0.7, 1000: n**3} for n in range(1, 16)}),
    Columns("Columns", {"toolcall-proxy": [120_000, None, 0, 40_000] * 11, LONG: [90_000] * 44}),
]
LABELS = """() => [...document.querySelectorAll("svg text, .bars span, .legend span")].map(label => {
    const {left, right, top, bottom} = label.getBoundingClientRect();
    const size = parseFloat(getComputedStyle(label).fontSize) * (label.getScreenCTM?.().a ?? 1);
    return {text: label.textContent, size, left, right, top, bottom};
})"""


@needs_chromium
@pytest.mark.parametrize("width", [380, 1280])
def test_a_plots_text_is_legible_at_any_width(tmp_path, width):
    Report("plots", [], [], PLOTS, []).publish(tmp_path / "plots.json", tmp_path / "plots.html")
    with browse(tmp_path / "plots.html", width) as page:
        labels = page.evaluate(LABELS)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert {LONG, "12.3", "1000", "150,000"} <= {label["text"].strip() for label in labels}
    assert min(label["size"] for label in labels) >= 12
    assert all(0 <= label["left"] < label["right"] <= width for label in labels)
    for a, b in combinations(labels, 2):
        beside = a["right"] <= b["left"] or b["right"] <= a["left"]
        assert beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"], (a, b)
