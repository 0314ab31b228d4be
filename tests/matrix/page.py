"""Writes the cases into docs/features.md: PYTHONPATH=tests python -m matrix.page"""

import textwrap
from pathlib import Path

from matrix.cases import CASES, EVENTS, EXCEPTED, EXCEPTIONS, FAMILIES, FEATURES, OPTIONS, PAST, SETTINGS, pairs

PAGE = Path(__file__).parents[2] / "docs" / "features.md"
_BEGIN, _END = "<!-- generated from tests/matrix/cases.py -->\n", "<!-- end of generated text -->\n"


def _table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _cells(case):
    marks = ["✓" if setting in case.settings else "" for setting in SETTINGS]
    return [f"`{case.family}`", ", ".join(FAMILIES[case.family]), case.drafter, case.weights or "", *marks]


def _item(title, features):
    return textwrap.fill(f"- **{title}:** {', '.join(features)}.", 120, subsequent_indent="  ")


def updated_page():
    headings = ["Family", "It has", "Drafter", "Quantized weights", *(each[0].upper() + each[1:] for each in SETTINGS)]
    shared = {"A request's options": OPTIONS, "What happens to a request": EVENTS, "What happens to the engine": PAST}
    paragraphs = [
        f"The {len(FEATURES)} features below make {len(pairs(FEATURES))} pairs. All but {len(EXCEPTED)} are tested:",
        _table(["Pair", "Why not"], [(name, reason) for name, _, reason in EXCEPTIONS]),
        "The tests start one engine for each row of this table:",
        _table(headings, map(_cells, CASES)),
        "In every engine, the features below are combined with each other and with those of its row:",
        "\n".join(_item(*each) for each in shared.items()),
    ]
    text = PAGE.read_text()
    return text[: text.index(_BEGIN)] + _BEGIN + "\n\n".join(paragraphs) + "\n" + text[text.index(_END) :]


if __name__ == "__main__":
    PAGE.write_text(updated_page())
