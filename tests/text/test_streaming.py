"""Streamed text equals whole text, however the tokens fall."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers
from transformers import PreTrainedTokenizerFast

from tokenmill.text.tokens.detokenizer import Detokenizer
from tokenmill.text.tokens.stop_strings import StopScanner
from tokenmill.text.tokens.tokenizer import Tokenizer

TEXTS = st.lists(st.sampled_from([" ", "a", "b", " ab", ".", "\n", "é", "世界", "🙂", "👩‍🔬", "<|im_end|>"])).map(
    "".join
)


@pytest.fixture(scope="module")
def byte_level(smol_tokenizer):
    return Tokenizer(smol_tokenizer)


@pytest.fixture(scope="module")
def byte_fallback():
    """Like Llama 2's and Mistral's: it spells unknown characters in bytes, and drops a text's first space."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>"))


def stream(tokenizer, token_ids, skips):
    detokenizer = Detokenizer(
        tokenizer, tokenizer.special_ids if skips else frozenset(), spaces_between_special_tokens=True
    )
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@given(text=TEXTS, skips=st.booleans())
def test_no_character_is_split_and_no_space_is_lost(byte_level, byte_fallback, text, skips):
    for tokenizer in (byte_level, byte_fallback):
        *pieces, rest = stream(tokenizer, tokenizer.encode(text), skips)
        assert "".join(pieces) == (text.replace("<|im_end|>", "") if skips else text)
        assert rest == ""


@given(token_ids=st.lists(st.integers(0, 260) | st.integers(0, 49200), max_size=200), run=st.integers(0, 150))
def test_any_tokens_at_all_decode_as_transformers_decodes_them(byte_level, token_ids, run):
    token_ids = byte_level.encode("🙂")[-1:] * run + token_ids  # bytes that never become a character
    expected = byte_level.hf.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert "".join(stream(byte_level, token_ids, skips=True)) == expected


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4), st.booleans())
def test_text_ends_at_the_stop_string_and_shows_no_part_of_it(pieces, stop, includes):
    scanner, shown, found = StopScanner([stop], includes), "", None
    for piece in pieces:
        text, found = scanner.add(piece)
        shown += text
        if found:
            break
    before, match, _ = "".join(pieces).partition(stop)
    assert shown + scanner.flush() == before + match * includes
    assert found == (match or None)


def test_within_one_token_the_list_decides_between_stop_strings():
    assert StopScanner(["cd", "ab"], include_stop=False).add("abcd") == ("ab", "cd")


def test_a_character_that_is_cut_off_spoils_no_other(byte_fallback):
    assert "".join(stream(byte_fallback, byte_fallback.encode("🙂🙂")[:5], skips=True)) == "🙂\N{REPLACEMENT CHARACTER}"
