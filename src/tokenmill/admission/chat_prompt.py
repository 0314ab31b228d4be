"""Turns a rendered conversation into a prompt, splicing in any embeddings among its parts."""

from typing import Any

from tokenmill.admission import embeds
from tokenmill.admission.truncation import check_length
from tokenmill.core.config import EngineInfo
from tokenmill.text.chat.messages import SEAM
from tokenmill.text.tokens.tokenizer import Tokenizer


def chat_prompt(pieces: list[Any], tokenizer: Tokenizer, info: EngineInfo) -> dict[str, Any]:
    """Return a prompt dict. Its text is to be tokenized without special tokens, which the template has written."""
    texts = pieces[::2]
    if len(texts) == 1:
        return {"prompt": texts[0]}
    tensors = [None if piece is SEAM else embeds.check_shape(piece, info) for piece in pieces[1::2]]
    num_rows = [len(tensor) for tensor in tensors if tensor is not None]
    whole_text = "".join(texts)
    check_length(info, num_tokens=sum(num_rows), text=whole_text)
    if not num_rows:
        return {"prompt": whole_text, "prompt_token_ids": [token for text in texts for token in tokenizer.encode(text)]}
    return _splice(texts, tensors, tokenizer, info) | {"prompt": whole_text}


def _splice(texts: list[str], tensors: list[Any], tokenizer: Tokenizer, info: EngineInfo) -> dict[str, Any]:
    """Put a tensor between each two texts. Every position gets both an id and a row, and uses one of them."""
    import torch

    rows = []
    token_ids = []
    uses_id = []
    no_rows = torch.zeros(0, info.hidden_size)
    for text, given in zip(texts, [*tensors, None], strict=True):
        tensor = no_rows if given is None else given
        ids = tokenizer.encode(text)
        token_ids += ids + [0] * len(tensor)
        uses_id += [True] * len(ids) + [False] * len(tensor)
        check_length(info, num_tokens=len(token_ids))
        rows += [torch.zeros(len(ids), info.hidden_size), tensor.to("cpu", torch.float32)]
    return {"prompt_embeds": torch.cat(rows), "prompt_token_ids": token_ids, "prompt_is_token_ids": uses_id}
