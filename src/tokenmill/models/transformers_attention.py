"""Paged attention, in the form that transformers' modules call."""

from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.attention_settings import AttentionSettings
from tokenmill.kernels.batch import NO_SLOT, Batch, RowTables
from tokenmill.kernels.interface import Kernels

IMPLEMENTATION = "tokenmill"
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_FEATURES = {"s_aux": "attention sinks", "position_bias": "a position bias"}


@dataclass
class Pass:
    """One forward pass. Each call of the attention function takes the next cache."""

    kernels: Kernels
    caches: list[Tensor]  # a rehearsal leaves them out, and they are made in the shapes that the layers ask for
    batch: Batch
    heads: list[tuple[int, int, int]] = field(default_factory=list)  # of each call: num_heads, num_kv_heads, head_dim

    def run(self, body: nn.Module, embeds: Tensor) -> Any:  # embeds: [num_tokens, hidden_size]
        positions = self.batch.positions[None].long()
        token = _current.set(self)
        try:
            # Without a mask, transformers would wait for the device, to find where the sequences meet.
            mask = torch.ones_like(positions, dtype=torch.bool)
            return body(inputs_embeds=embeds[None], position_ids=positions, attention_mask=mask, use_cache=False)
        finally:
            _current.reset(token)


_current: ContextVar[Pass] = ContextVar("pass")  # not all models hand keyword arguments down to their attention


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
    step, (_, num_heads, _, head_dim), value_dim = _current.get(), query.shape, value.shape[3]
    index, batch = len(step.heads), step.batch
    step.heads.append((num_heads, key.shape[1], head_dim))
    if index == len(step.caches):
        _refuse_other_attention(module, attention_mask, options)
        if value_dim > head_dim or head_dim % 2:
            raise ConfigError(f"its keys are {head_dim} wide, which is odd or narrower than its values.")
        step.caches.append(value.new_empty(batch.tables.blocks.numel(), 2, key.shape[1], head_dim))
    settings, cache = AttentionSettings(scaling or head_dim**-0.5, attention_mask, softcap), step.caches[index]

    parts = query, key, value if value_dim == head_dim else functional.pad(value, (0, head_dim - value_dim))
    qkv = torch.cat([part[0].transpose(0, 1) for part in parts], dim=1).to(value.dtype).contiguous()
    queries = step.kernels.rotate_and_cache(qkv, cache, None, batch, settings)
    out = step.kernels.attend(queries, cache, batch, settings)[..., :value_dim]
    # Padding is left undefined, and a router must not pick experts from NaN.
    return out.masked_fill((batch.slots == NO_SLOT)[:, None, None], 0)[None], None


def _window(mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Any:
    """Stand in for a mask. Some models tell their attention function of a window in no other way."""
    return mask_function if use_vmap else local_size  # only a model's own additions to a mask need vmap


def _refuse_other_attention(module: nn.Module, mask: Any, options: dict[str, Any]) -> None:
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if not is_causal:
        raise ConfigError("it attends both ways, like an encoder.")
    if not isinstance(mask, int | None):
        raise ConfigError("it makes attention masks of its own.")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            raise ConfigError(f"its attention takes {_FEATURES.get(name, f'the extra input {name}')}.")


def rehearsal_batch(starts: list[int], counts: list[int], max_length: int, device: torch.device) -> Batch:
    """Return a step of one item per row, in blocks of one slot. Only what the twins read is meaningful."""
    rows, ends = torch.arange(len(counts), device=device), torch.tensor(counts, device=device).cumsum(0)
    blocks = torch.arange(len(counts) * max_length, device=device).view(-1, max_length)
    spans = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
    slots, unused = torch.cat([row[span] for row, span in zip(blocks, spans, strict=True)]), rows[:0]
    tables = {each.name: unused for each in fields(RowTables)} | {"blocks": blocks, "length": rows.new_tensor(starts)}
    values: dict[str, Any] = {each.name: unused for each in fields(Batch)}
    values.update(tables=RowTables(**tables), block_size=1, rows=rows, ends=ends, trims=False, memo={})
    values.update(slots=slots, positions=slots % max_length)
    return Batch(**values)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
