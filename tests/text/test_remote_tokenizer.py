"""A checkpoint whose tokenizer is a SentencePiece file and code of its own, as InternLM2's is."""

import json

import pytest
import sentencepiece
from support import VOCAB_SIZE, greedy, save_tiny, start

from tokenmill.core.errors import ConfigError

# Like the classes written for transformers 4, it has a constructor and builds no backend in it.
CODE = """
from transformers import PreTrainedTokenizerFast

class MillTokenizer(PreTrainedTokenizerFast):
    vocab_files_names = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, **options):
        super().__init__(vocab_file=vocab_file, **options)
"""
END_OF_TURN = 3  # a spare piece of the file, which the tokenizer's settings rename
SETTINGS = {
    "tokenizer_class": "MillTokenizer",
    "auto_map": {"AutoTokenizer": [None, "tokenization_mill.MillTokenizer"]},
    "bos_token": "<s>",
    "eos_token": "</s>",
    "add_bos_token": True,
    "added_tokens_decoder": {END_OF_TURN: {"content": "<|end|>", "special": True}},
    "chat_template": "{{ bos_token }}{% for message in messages %}{{ message.content }}<|end|>{% endfor %}",
}


def save_tokenizer(folder):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the mill stood by the river", "and the water turned its wheel all day"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB_SIZE,
            user_defined_symbols=["[SPARE]"],
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
        )
    (folder / "tokenization_mill.py").write_text(CODE)
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS))
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def test_remote_tokenizer_needs_trust_and_then_agrees_with_sentencepiece(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    reference = save_tokenizer(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    # For a type that it knows, transformers would fall back on a tokenizer of its own.
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "mill"}))
    questions = []
    monkeypatch.setattr("builtins.input", questions.append)
    with pytest.raises(ConfigError, match="trust_remote_code"):
        start(tmp_path, skip_tokenizer_init=False)
    assert not questions

    llm = start(tmp_path, skip_tokenizer_init=False, trust_remote_code=True)
    text = "the river  turned 世界\n"
    [result] = llm.chat([{"role": "user", "content": text}], greedy(1))
    assert result.prompt_token_ids == [reference.bos_id(), *reference.encode(text), END_OF_TURN]

    engine = llm.llm_engine
    engine.add_request("streamed", text, greedy(12, allowed_token_ids=reference.encode(" the mill wheel")))
    steps = []
    while engine.has_unfinished_requests():
        steps += engine.step()
    assert steps[0].prompt_token_ids == [reference.bos_id(), *reference.encode(text)]
    assert len(steps) > 1
    for step in steps:
        assert step.outputs[0].text == reference.decode(list(step.outputs[0].token_ids))
