"""Reads Kimi K2's tiktoken.model into the tokenizers library.

The checkpoint's own class is plain Python, which grammars cannot use. transformers' general reader of such files splits
words by another rule.
"""

import base64
from pathlib import Path
from typing import Any

from tokenmill.core.log import logger
from tokenmill.core.model_files import read_json
from tokenmill.text.tokens.byte_letters import LETTER_OF_BYTE

_OWN_CLASS = "tokenization_kimi.TikTokenTokenizer"
_NUM_RESERVED = 256  # ids after the file's, of which tokenizer_config.json names some
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_PIECE = (
    rf"\p{{Han}}+|(?:{_WORD})(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SETTINGS = ("bos_token", "eos_token", "unk_token", "pad_token", "model_max_length", "chat_template")


def is_kimis(folder: Path) -> bool:
    if not (folder / "tiktoken.model").exists() or not (folder / "tokenizer_config.json").exists():
        return False
    return _OWN_CLASS in str(read_json(folder / "tokenizer_config.json").get("auto_map"))


def load(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import PreTrainedTokenizerFast

    config = read_json(folder / "tokenizer_config.json")
    settings = {key: config[key] for key in _SETTINGS if config.get(key)}
    settings = {key: value["content"] if _is_token(value) else value for key, value in settings.items()}
    if (path := folder / "chat_template.jinja").exists():
        settings["chat_template"] = path.read_text(encoding="utf-8")
    backend = _read_backend(folder / "tiktoken.model", config.get("added_tokens_decoder") or {})
    hf = PreTrainedTokenizerFast(tokenizer_object=backend, name_or_path=str(folder), **settings)
    if trust_remote_code:
        _borrow_chat_code(hf, folder)
    elif "tools_ts_str" in str(hf.chat_template):
        logger.warning("Tools are listed as JSON. trust_remote_code lets this model's code list them as TypeScript.")
    return hf


def _is_token(value: Any) -> bool:
    return isinstance(value, dict) and "content" in value


def _read_backend(path: Path, named_tokens: dict[str, dict[str, Any]]) -> Any:
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

    ranks = {}
    for line in filter(None, path.read_bytes().splitlines()):
        token, rank = line.split()
        ranks[base64.b64decode(token).decode("latin-1").translate(LETTER_OF_BYTE)] = int(rank)
    # The file lists no merges: any two neighbours that spell a token merge, the earliest token first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    backend = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_PIECE), "isolated"), to_letters])
    backend.decoder = decoders.ByteLevel()
    reserved = [
        named_tokens.get(str(index), {"content": f"<|reserved_token_{index}|>"})
        for index in range(len(ranks), len(ranks) + _NUM_RESERVED)
    ]
    backend.add_tokens(
        [AddedToken(each["content"], special=each.get("special", True), normalized=False) for each in reserved]
    )
    return backend


def _borrow_chat_code(hf: Any, folder: Path) -> None:
    """The checkpoint's class prepares the tools for its template."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        own = get_class_from_dynamic_module(_OWN_CLASS, str(folder)).from_pretrained(folder)
    except ImportError as error:  # it needs tiktoken, and older copies need transformers 4
        logger.warning("The chat template gets the tools as they are, since the tokenizer's code fails: %s", error)
        return
    hf.apply_chat_template = own.apply_chat_template
