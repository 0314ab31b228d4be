"""Writes the cases into docs/features.md: PYTHONPATH=tests python -m matrix.page"""

from pathlib import Path

from matrix.cases import BUILDS, CASES, EVENTS, EXCEPTED, EXCEPTIONS, FEATURES, OPTIONS, pairs

PAGE = Path(__file__).parents[2] / "docs" / "features.md"
_BEGIN, _END = "<!-- generated from tests/matrix/cases.py -->\n", "<!-- end of generated text -->\n"


def _table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _cells(case):
    marks = dict.fromkeys(case.builds, "✓") | {"quantized weights": case.weights or ""}
    return [f"`{case.family}`", case.drafter, *(marks.get(feature, "") for feature in BUILDS)]


def updated_page():
    headings = [each[0].upper() + each[1:] for each in ("family", "drafter", *BUILDS)]
    paragraphs = [
        f"The {len(FEATURES)} features below make {len(pairs(FEATURES))} pairs. All but {len(EXCEPTED)} are tested:",
        _table(["Pair", "Why not"], [(name, reason) for name, _, reason in EXCEPTIONS]),
        "The tests start one engine for each row of this table:",
        _table(headings, map(_cells, CASES)),
        f"In every engine, the features below are combined with each other and with those of its row:\n\n"
        f"- **A request's options:** {', '.join(OPTIONS)}.\n- **What happens to a request:** {', '.join(EVENTS)}.",
    ]
    text = PAGE.read_text()
    return text[: text.index(_BEGIN)] + _BEGIN + "\n\n".join(paragraphs) + "\n" + text[text.index(_END) :]


if __name__ == "__main__":
    PAGE.write_text(updated_page())
