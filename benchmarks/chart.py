"""Draw docs/speed.svg from the first table of docs/performance.md: python benchmarks/chart.py

Each bar starts at vLLM's speed. The scale is logarithmic, so that half the speed is as long a bar as twice the speed.
"""

import math
from dataclasses import dataclass
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
TABLE_START = "| Model | Workload |"
TITLE = "tokenmill's speed as a multiple of vLLM 0.35's on an H200 (log scale)"
FASTER_COLOUR = "#2f7bc8"
SLOWER_COLOUR = "#d9600f"

# In pixels.
MARGIN = 12
HEADER_HEIGHT = 60
ROW_HEIGHT = 20
BAR_HEIGHT = 15
TEXT_BASELINE = 12  # below the top of a row
MODEL_GAP = 12
WORKLOAD_X = 215
PLOT_X = 300
RATIO_WIDTH = 56  # room for the label at the end of a bar
LABEL_GAP = 6
DOUBLING_WIDTH = 150


@dataclass(frozen=True)
class Result:
    model: str
    workload: str
    ratio: float  # tokenmill's speed over vLLM's

    @property
    def bar_width(self) -> int:
        """Negative where tokenmill is slower."""
        return round(DOUBLING_WIDTH * math.log2(self.ratio))


def read_results(page: str) -> dict[str, list[Result]]:
    """Return each model's results, in the order of the table."""
    table = page[page.index(TABLE_START) :].partition("\n\n")[0]
    header, _rule, *lines = table.splitlines()
    columns = split_cells(header)
    results: dict[str, list[Result]] = {}
    for line in lines:
        cells = dict(zip(columns, split_cells(line), strict=True))
        ratio = float(cells["Ratio"].strip("*"))  # losses are in bold
        result = Result(model=cells["Model"], workload=cells["Workload"], ratio=ratio)
        results.setdefault(result.model, []).append(result)
    return results


def split_cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def draw_chart(results_by_model: dict[str, list[Result]]) -> str:
    bar_widths = [result.bar_width for results in results_by_model.values() for result in results]
    axis_x = PLOT_X + RATIO_WIDTH - min(0, *bar_widths)
    width = axis_x + max(0, *bar_widths) + RATIO_WIDTH + MARGIN

    elements = draw_header(axis_x)
    y = HEADER_HEIGHT
    for model, results in results_by_model.items():
        rule_y = y - MODEL_GAP // 2 - 2
        elements.append(f'<path d="M{MARGIN} {rule_y}H{width - MARGIN}" stroke="#ddd"/>')
        elements.append(draw_text(model, MARGIN, y + TEXT_BASELINE, weight="bold"))
        for result in results:
            elements += draw_result(result, axis_x, y)
            y += ROW_HEIGHT
        y += MODEL_GAP
    elements.append(f'<path d="M{axis_x} {HEADER_HEIGHT - MODEL_GAP}V{y - MODEL_GAP}" stroke="black"/>')

    size = f'width="{width}" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    background = f'<rect {size} fill="white"/>'
    return "\n".join([opening, background, *elements, "</svg>\n"])


def draw_header(axis_x: int) -> list[str]:
    legend_y = HEADER_HEIGHT - 16
    return [
        draw_text(TITLE, MARGIN, 22, weight="bold"),
        draw_text("slower than vLLM", axis_x - LABEL_GAP, legend_y, anchor="end", colour=SLOWER_COLOUR),
        draw_text("faster than vLLM", axis_x + LABEL_GAP, legend_y, colour=FASTER_COLOUR),
    ]


def draw_result(result: Result, axis_x: int, y: int) -> list[str]:
    end_x = axis_x + result.bar_width
    text_y = y + TEXT_BASELINE
    ratio = f"{result.ratio:.2f}&#215;"
    if result.ratio < 1:
        colour = SLOWER_COLOUR
        label = draw_text(ratio, end_x - LABEL_GAP, text_y, anchor="end")
    else:
        colour = FASTER_COLOUR
        label = draw_text(ratio, end_x + LABEL_GAP, text_y)
    left_x = min(axis_x, end_x)
    bar = f'<rect x="{left_x}" y="{y}" width="{abs(result.bar_width)}" height="{BAR_HEIGHT}" fill="{colour}"/>'
    return [draw_text(result.workload, WORKLOAD_X, text_y), bar, label]


def draw_text(text: str, x: int, y: int, anchor: str = "start", weight: str = "normal", colour: str = "black") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-weight="{weight}" fill="{colour}">{text}</text>'


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8-sig")
    chart = draw_chart(read_results(page))
    (DOCS / "speed.svg").write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    main()
