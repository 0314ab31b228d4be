"""The programs of the pages on images, retrieval and training, run as they stand with their real checkpoints."""

import re
from pathlib import Path

from models.test_encoders import needs_network

DOCS = Path(__file__).parents[2] / "docs"


def run_recipe(page):
    [code] = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    names = {}
    try:
        exec(code, names)
    finally:
        names.clear()  # which stops its engines


@needs_network
def test_a_question_about_an_image(capsys):
    run_recipe("images.md")
    assert re.search(r"\bred\b", capsys.readouterr().out.lower())


@needs_network
def test_a_training_loop(capsys):
    run_recipe("training.md")
    first, second = capsys.readouterr().out.splitlines()
    assert "step-0" in second
    assert "step-0" not in first


@needs_network
def test_retrieval_with_reranking(capsys):
    run_recipe("retrieval.md")
    assert capsys.readouterr().out == "Water from the river drives the mill's wheel.\n"
