"""Kimi K2's tokenizer files, on a small vocabulary, against tiktoken."""

import base64
import json
import random
import re

import pytest
import tiktoken
from support import greedy, save_tiny, start
from tiktoken._educational import bpe_train

from tokenmill import SamplingParams
from tokenmill.core.structured_outputs import StructuredOutputsParams
from tokenmill.text.tokens.tokenizer import Tokenizer

# The rule by which the published tokenizer splits a text.
PATTERN = "|".join([
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+",
])  # fmt: skip
WORDS = [
    "the",
    "Mill",
    "HTTP",
    "'s",
    "'LL",
    " ",
    "  ",
    "\n",
    "\r\n",
    "水车",
    "は",
    "é",
    "e\u0301",
    "12",
    "3",
    "?!",
    "🌊",
]
NUM_RANKS = 400
NAMED = {"[BOS]": 400, "[EOS]": 401, "<|im_end|>": 402, "<think>": 422, "[UNK]": 654, "[PAD]": 655}
TEMPLATE = "{{ tools_ts_str }}{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"
# Like K2.5's class, this one gives its template a variable.
CODE = """
from transformers import PreTrainedTokenizer

class TikTokenTokenizer(PreTrainedTokenizer):
    def get_vocab(self):
        return {}

    def apply_chat_template(self, conversation, **options):
        return super().apply_chat_template(conversation, tools_ts_str="the Mill", **options)
"""


def text_of(seed, length):
    return "".join(random.Random(seed).choices(WORDS, k=length))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    # Its tokens reach across the pattern's borders, so a wrong border changes the ids.
    ranks = bpe_train(text_of(0, 1500), NUM_RANKS, r"(?s).{1,12}", visualise=None)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    config = {
        "added_tokens_decoder": {id: {"content": text, "special": text != "<think>"} for text, id in NAMED.items()},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
    }
    config |= {f"{kind}_token": f"[{kind.upper()}]" for kind in ("bos", "eos", "unk", "pad")}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenization_kimi.py").write_text(CODE)
    return folder, tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=NAMED)


def test_texts_get_tiktokens_ids(saved):
    folder, reference = saved
    tokenizer = Tokenizer.load(folder, trust_remote_code=False)
    for seed in range(300):
        text = f"{text_of(seed, 30)}<think>{text_of(-seed, 5)}[PAD]"
        assert tokenizer.encode(text) == reference.encode(text, allowed_special="all")
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.added_around == ([], [])
    assert (NAMED["<|im_end|>"] in tokenizer.special_ids, NAMED["<think>"] in tokenizer.special_ids) == (True, False)


@pytest.mark.parametrize(("is_trusted", "prompt"), [(False, "水车<|im_end|>"), (True, "the Mill水车<|im_end|>")])
def test_chats_and_grammars(saved, is_trusted, prompt):
    folder, reference = saved
    save_tiny(folder, "llama", vocab_size=656, eos_token_id=NAMED["<|im_end|>"])
    llm = start(folder, skip_tokenizer_init=False, trust_remote_code=is_trusted)
    [result] = llm.chat([{"role": "user", "content": "水车"}], greedy(1))
    assert result.prompt_token_ids == reference.encode(prompt, allowed_special="all")
    params = SamplingParams(seed=0, max_tokens=30, structured_outputs=StructuredOutputsParams(regex="(水车|Mill){2}"))
    assert re.fullmatch("(水车|Mill){2}", llm.generate("the", params)[0].outputs[0].text)
