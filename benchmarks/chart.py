"""Draw docs/speed.svg from the first table of docs/performance.md: python benchmarks/chart.py"""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, TOP, ROW = 220, 130, 56, 22  # pixels; UNIT is vLLM's speed


def read_rows() -> list[tuple[str, int, int]]:
    """Return the name, our figure and vLLM's of each row that has both."""
    table = (DOCS / "performance.md").read_text().partition("| Model | Workload |")[2].partition("\n\n")[0]
    rows = [[cell.strip().replace(",", "") for cell in line.split("|")[1:5]] for line in table.splitlines()[2:]]
    return [(f"{model}, {workload}", int(ours), int(theirs)) for model, workload, ours, theirs in rows if theirs]


def draw(rows: list[tuple[str, int, int]]) -> str:
    bottom, width = TOP + ROW * len(rows), LEFT + round(UNIT * max(ours / theirs for _, ours, theirs in rows)) + 130
    parts = [
        f'<rect width="{width}" height="{bottom + 12}" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">Tokens/s on one H200, over the figure recorded for vLLM 0.26</text>',
        f'<text x="{LEFT + UNIT}" y="{TOP - 10}" text-anchor="middle">vLLM</text>',
    ]
    for index, (name, ours, theirs) in enumerate(rows):
        y, length = TOP + index * ROW, round(UNIT * ours / theirs)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="{ROW - 5}" fill="#4c8fd6"/>',
            f'<text x="{LEFT + max(length, UNIT) + 6}" y="{y + 13}">{ours / theirs:.2f}&#215; ({ours:,})</text>',
        ]
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 5}V{bottom}" stroke="black" stroke-dasharray="4 3"/>')
    size = f'width="{width}" height="{bottom + 12}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(read_rows()))
