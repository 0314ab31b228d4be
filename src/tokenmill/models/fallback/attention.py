"""Paged attention, in the form that transformers' modules call."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import NO_SLOT, Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.models.cache_plan import LayerCache

IMPLEMENTATION = "tokenmill"
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_FEATURE_OF_INPUT = {"s_aux": "attention sinks", "position_bias": "a position bias"}


class HeadShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


@dataclass
class ForwardPass:
    """Each call of the attention function takes the next cache."""

    kernels: Kernels
    caches: list[LayerCache]  # a rehearsal starts without any, and they are made in the shapes that the layers ask for
    batch: Batch
    head_shapes: list[HeadShape] = field(default_factory=list)  # of each call so far

    def run(self, body: nn.Module, embeds: Tensor) -> Any:  # embeds: [num_tokens, hidden_size]
        positions = self.batch.positions[None].long()
        # Without a mask, transformers would wait for the device, to find where the sequences meet.
        mask = torch.ones_like(positions, dtype=torch.bool)
        token = _current_pass.set(self)
        try:
            return body(inputs_embeds=embeds[None], position_ids=positions, attention_mask=mask, use_cache=False)
        finally:
            _current_pass.reset(token)


# Not all models hand keyword arguments down to their attention.
_current_pass: ContextVar[ForwardPass] = ContextVar("forward_pass")


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, num_heads, num_tokens, head_dim]
    key: Tensor,  # [1, num_kv_heads, num_tokens, head_dim]
    value: Tensor,  # [1, num_kv_heads, num_tokens, value_dim]
    attention_mask: Any,  # what _window returned, unless the model has masks of its own
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:  # [1, num_tokens, num_heads, value_dim]
    forward = _current_pass.get()
    batch = forward.batch
    _, num_heads, _, head_dim = query.shape
    _, num_kv_heads, _, value_dim = value.shape
    index = len(forward.head_shapes)
    forward.head_shapes.append(HeadShape(num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim))
    if index == len(forward.caches):  # a rehearsal reaches this layer for the first time
        _refuse_other_attention(module, attention_mask, options)
        if value_dim > head_dim or head_dim % 2:
            raise ConfigError(f"its keys are {head_dim} wide, which is odd or narrower than its values.")
        num_slots = batch.tables.blocks.numel()
        forward.caches.append(value.new_empty(num_slots, 2, num_kv_heads, head_dim))
    if query.is_meta:  # a dry run has only shapes
        return query.new_empty(1, query.shape[2], num_heads, value_dim), None
    cache = forward.caches[index]
    assert isinstance(cache, Tensor)
    settings = AttentionSettings(scale=scaling or head_dim**-0.5, window=attention_mask, cap=softcap)

    if value_dim < head_dim:  # the cache holds keys and values of one width
        value = functional.pad(value, (0, head_dim - value_dim))
    by_token = [part[0].transpose(0, 1) for part in (query, key, value)]
    qkv = torch.cat(by_token, dim=1).to(value.dtype).contiguous()
    queries = forward.kernels.rotate_and_cache(qkv, cache, None, batch, settings)
    out = forward.kernels.attend(queries, cache, batch, settings)[..., :value_dim]
    # The kernels leave padding undefined, and a router must not pick experts from NaN.
    is_padding = batch.slots == NO_SLOT
    out = out.masked_fill(is_padding[:, None, None], 0)
    return out[None], None


def _window(mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Any:
    """Stand in for a mask. Some models tell their attention function of a window in no other way."""
    return mask_function if use_vmap else local_size  # only a model's own additions to a mask need vmap


def _refuse_other_attention(module: nn.Module, mask: Any, options: dict[str, Any]) -> None:
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if not is_causal:
        raise ConfigError("it attends both ways, like an encoder.")
    if not isinstance(mask, int | None):
        raise ConfigError("it makes attention masks of its own.")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            feature = _FEATURE_OF_INPUT.get(name, f"the extra input {name}")
            raise ConfigError(f"its attention takes {feature}.")


def rehearsal_batch(starts: list[int], counts: list[int], max_length: int, device: torch.device) -> Batch:
    """Return a step of one item per row, in blocks of one slot. Only what the twins read is meaningful."""
    blocks = torch.arange(len(counts) * max_length, device=device).view(-1, max_length)
    row_slots = [row[start : start + count] for row, start, count in zip(blocks, starts, counts, strict=True)]
    slots = torch.cat(row_slots)
    ends = blocks.new_tensor(counts).cumsum(0)
    return Batch.bare(blocks, blocks.new_tensor(starts), ends, slots=slots, positions=slots % max_length)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
