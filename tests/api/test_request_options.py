"""Options that the Python API shares with the server, and what a request's prompts and samples have in common."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reciter import BOS, PAD, byte_tokenizer
from support import greedy, save_tiny, start, tokens_of

from tokenmill import RepetitionDetectionParams, SamplingParams
from tokenmill.core import sharing
from tokenmill.frontend.repetition import RepetitionDetector
from tokenmill.text.tokens.tokenizer import Tokenizer

CONTEXT = 64


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    tokenizer = byte_tokenizer()
    folder = tmp_path_factory.mktemp("bytes")
    save_tiny(folder, "llama", vocab_size=len(tokenizer), eos_token_id=1)
    tokenizer.save_pretrained(folder)
    return start(folder, skip_tokenizer_init=False, max_model_len=CONTEXT)


def ends_in_a_loop(tokens, params):
    sizes = range(max(params.min_pattern_size, 1), params.max_pattern_size + 1)
    return any(tokens[-size * params.min_count :] == tokens[-size:] * params.min_count for size in sizes)


@given(st.lists(st.integers(0, 2), max_size=30), st.integers(0, 3), st.integers(0, 3), st.integers(2, 4))
def test_repetition_is_found_as_by_comparing_the_ends(tokens, min_size, num_more_sizes, min_count):
    params = RepetitionDetectionParams(min_size + num_more_sizes, min_size, min_count)
    detector = RepetitionDetector(params)
    for length, token in enumerate(tokens, start=1):
        assert detector.add(token) == ends_in_a_loop(tokens[:length], params)


def test_an_output_ends_at_its_first_loop(llm):
    detection = RepetitionDetectionParams(max_pattern_size=3, min_count=2)
    [free] = tokens_of(llm.generate("Hi", greedy(30, allowed_token_ids=[5, 6])))
    [result] = llm.generate("Hi", greedy(30, allowed_token_ids=[5, 6], repetition_detection=detection))
    length = next(length for length in range(1, 30) if ends_in_a_loop(free[:length], detection))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == (free[:length], "repetition")


def test_truncation_keeps_the_bos(llm):
    results = [
        *llm.generate("abcdef", greedy(1, truncate_prompt_tokens=4)),
        *llm.generate("abcdef", greedy(1), tokenization_kwargs={"truncate_prompt_tokens": 4}),
        *llm.embed("abcdef", truncate_prompt_tokens=4),
    ]
    assert [llm.get_tokenizer().decode(each.prompt_token_ids) for each in results] == [BOS + "def"] * 3


def test_padding(llm):
    [result] = llm.embed("abc", tokenization_kwargs={"padding": "max_length"})
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == BOS + "abc" + PAD * (CONTEXT - 4)


def test_bad_words_are_tokenized_once_for_all_prompts(llm, monkeypatch):
    texts = []
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, **kw: texts.append(text) or encode(self, text, **kw))
    llm.generate(["a", "b", "c"], greedy(1, bad_words=["rain"]))
    assert texts.count("rain") == 1


def test_samples_send_what_they_share_only_once(llm):
    def message_for(n):
        params = SamplingParams(n=n, logit_bias=dict.fromkeys(range(200), 0.5), stop_token_ids=list(range(100, 250)))
        sequences = llm.frontend.preparer.prepare("id", [5] * 60, params).sequences
        assert sharing.unpack(sharing.pack(sequences)) == sequences
        return msgspec.msgpack.encode(sharing.pack(sequences))

    assert len(message_for(2)) < 1.5 * len(message_for(1))
