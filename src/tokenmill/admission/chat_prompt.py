"""Turns a rendered conversation into a prompt, splicing in any embeddings among its parts."""

from typing import Any

from tokenmill.admission import embeds
from tokenmill.admission.truncation import check_length
from tokenmill.core.config import EngineInfo
from tokenmill.text.tokenizer import Tokenizer


def chat_prompt(pieces: list[Any], tokenizer: Tokenizer, info: EngineInfo) -> dict[str, Any]:
    """Return a prompt dict. Its text is to be tokenized without special tokens, which the template has written."""
    texts = pieces[::2]
    tensors = [embeds.check_shape(tensor, info) for tensor in pieces[1::2]]
    if not tensors:
        return {"prompt": texts[0]}
    whole_text = "".join(texts)
    check_length(info, num_tokens=sum(map(len, tensors)), text=whole_text)
    return _splice(texts, tensors, tokenizer, info) | {"prompt": whole_text}


def _splice(texts: list[str], tensors: list[Any], tokenizer: Tokenizer, info: EngineInfo) -> dict[str, Any]:
    """Put a tensor between each two texts. Every position gets both an id and a row, and uses one of them."""
    import torch

    rows = []
    token_ids = []
    uses_id = []
    no_rows = torch.zeros(0, info.hidden_size)
    for text, tensor in zip(texts, [*tensors, no_rows], strict=True):
        ids = tokenizer.encode(text)
        token_ids += ids + [0] * len(tensor)
        uses_id += [True] * len(ids) + [False] * len(tensor)
        check_length(info, num_tokens=len(token_ids))
        rows += [torch.zeros(len(ids), info.hidden_size), tensor.to("cpu", torch.float32)]
    return {"prompt_embeds": torch.cat(rows), "prompt_token_ids": token_ids, "prompt_is_token_ids": uses_id}
