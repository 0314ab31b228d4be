"""A long text is tokenized in windows, and gives the tokens that transformers gives for the whole."""

import random
from pathlib import Path

import pytest
from support import SMOL
from transformers import AutoTokenizer

from tokenmill import InvalidRequestError
from tokenmill.text.tokens import long_texts
from tokenmill.text.tokens.tokenizer import Tokenizer

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text() * 10
PIECES = ["the ", "a", "  ", "\n", "\n\n", "世界", "🙂", "é", "e\u0301", "1234", "'s", ".", "</s>", "<|im_end|>", "\t"]
TEXTS = {
    "prose": PROSE[:100_000],
    "mixed": "".join(random.Random(0).choices(PIECES, k=40_000)),
    "one letter": "a" * 100_000,
    "spaces": "x" + " " * 100_000 + "y",
    "digits": "".join(random.Random(0).choices("0123456789", k=100_000)),
    "no spaces": "".join(random.Random(0).choices("世界你好水车磨坊", k=70_000)),
}


# Byte-level BPE, WordPiece and Unigram.
@pytest.fixture(scope="module", params=[SMOL, "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
def tokenizer(request):
    return Tokenizer(AutoTokenizer.from_pretrained(request.param))


@pytest.mark.parametrize("name", TEXTS)
def test_windows_give_the_tokens_of_the_whole(tokenizer, name):
    text = TEXTS[name]
    assert len(text) > 2 * long_texts.WINDOW_CHARACTERS
    before, after = tokenizer.added_around
    assert before + tokenizer.encode(text) + after == tokenizer.hf.encode(text, verbose=False)


@pytest.mark.parametrize("name", ["prose", "mixed", "no spaces"])
def test_runs_give_the_text_of_the_whole(tokenizer, name, monkeypatch):
    monkeypatch.setattr(long_texts, "RUN_TOKENS", 7)
    token_ids = tokenizer.encode(TEXTS[name][:5000])
    assert tokenizer.decode_long(token_ids) == tokenizer.hf.backend_tokenizer.decode(token_ids, False)


def test_memory_is_bounded_by_the_window():
    sizes = []

    def encode(text):
        sizes.append(len(text))
        return [len(word) for word in text.split()]

    assert sum(map(len, long_texts.encode_in_runs(encode, "mill wheel " * 200_000))) == 400_000
    assert max(sizes) == long_texts.WINDOW_CHARACTERS
    with pytest.raises(InvalidRequestError, match="stretch of over 1048576 characters"):
        list(long_texts.encode_in_runs(encode, "w" * 3_000_000))
    assert max(sizes) == 1 << 20
