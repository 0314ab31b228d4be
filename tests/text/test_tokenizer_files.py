"""A tokenizer loads as its tokenizer.json describes it, whichever class its settings name."""

import json
import shutil

import pytest
import tokenizers
from support import SMOL
from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerFast

from tokenmill.core.config import ModelSource
from tokenmill.core.model_files import fetch
from tokenmill.text.tokens.tokenizer import Tokenizer

TEXT = "The mill's wheel  turned 12 times.\n世界 🙂<|im_end|>"


def save_bert(folder, words):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}).save_pretrained(folder)


# DeepSeek-R1-Distill-Llama names the first. Later releases of transformers repair that one, but not the second.
@pytest.mark.parametrize("class_name", ["LlamaTokenizerFast", "GemmaTokenizerFast"])
def test_a_byte_level_tokenizer_that_names_a_sentencepiece_class_keeps_its_spaces(tmp_path, class_name):
    original = fetch(ModelSource(SMOL))
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(original / name, tmp_path)
    settings = json.loads((original / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": class_name}))
    expected = tokenizers.Tokenizer.from_file(str(original / "tokenizer.json")).encode(TEXT).ids

    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=False)
    assert tokenizer.decode(expected) == TEXT
    assert tokenizer.encode(TEXT) == expected
    assert tokenizer.hf.encode(TEXT) == expected
    assert tokenizer.hf.chat_template == settings["chat_template"]
    assert tokenizer.hf.eos_token == settings["eos_token"]


def test_an_uncased_tokenizer_is_read_only_once(tmp_path, monkeypatch):
    letters = "abcdefghijklmnopqrstuvwxyz"
    save_bert(tmp_path, [*letters, *(f"##{letter}" for letter in letters)])
    hf = AutoTokenizer.from_pretrained(tmp_path)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: hf)
    monkeypatch.setattr(PreTrainedTokenizerFast, "from_pretrained", None)

    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=False)
    assert tokenizer.decode(tokenizer.encode("The  MILL")) == "the mill"


def test_a_tokenizer_whose_own_file_loses_text_keeps_its_class(tmp_path):
    save_bert(tmp_path, ["mill"])
    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=False)
    assert isinstance(tokenizer.hf, BertTokenizer)
    before, after = tokenizer.added_around
    assert tokenizer.decode(before + tokenizer.encode("The MILL") + after) == "[CLS] [UNK] mill [SEP]"


def test_a_vocabulary_that_refuses_unknown_words_loads(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    assert Tokenizer.load(tmp_path, trust_remote_code=False).encode("b a") == [1, 0]
