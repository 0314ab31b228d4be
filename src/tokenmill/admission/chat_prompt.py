"""Turns a conversation into a prompt, splicing in any embeddings among its parts."""

from collections.abc import Sequence
from typing import Any

from tokenmill.admission import embeds
from tokenmill.admission.prompts import check_length
from tokenmill.core.config import EngineInfo
from tokenmill.text.chat import Message, render_chat_pieces
from tokenmill.text.tokenizer import Tokenizer


def chat_prompt(
    tokenizer: Tokenizer,
    info: EngineInfo,
    messages: Sequence[Message],
    template: str | None,
    options: dict[str, Any],
    content_format: str,
) -> dict[str, Any]:
    """Return a prompt dict. Its text is to be tokenized without special tokens, which the template has written."""
    pieces = render_chat_pieces(tokenizer, messages, template, options, content_format)
    texts, tensors = pieces[::2], [embeds.check_shape(tensor, info) for tensor in pieces[1::2]]
    if not tensors:
        return {"prompt": texts[0]}
    check_length(sum(map(len, tensors)), "".join(texts), info)

    import torch

    rows, token_ids, uses_id = [], [], []
    for text, tensor in zip(texts, [*tensors, torch.zeros(0, info.hidden_size)], strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        token_ids += ids + [0] * len(tensor)
        uses_id += [True] * len(ids) + [False] * len(tensor)
        check_length(len(token_ids), "", info)
        rows += [torch.zeros(len(ids), info.hidden_size), tensor.to("cpu", torch.float32)]
    fields = {"prompt_embeds": torch.cat(rows), "prompt_token_ids": token_ids, "prompt_is_token_ids": uses_id}
    return fields | {"prompt": "".join(texts)}
