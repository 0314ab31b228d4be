"""The operations that models and workers call."""

from collections.abc import Callable

import torch

from tokenmill.kernels.attention_work import AttentionWork
from tokenmill.kernels.twins import (
    attention,
    cache,
    delta,
    experts,
    indexer,
    latent,
    layers,
    linear,
    logit_edits,
    lora,
    quantized,
    rows,
    sampling,
)


class Kernels:
    """Every operation, in plain PyTorch. Each is the twin of a Triton kernel, by which `TritonKernels` overrides it."""

    name = "PyTorch"
    is_invariant = False  # no token's result depends on the rest of its step

    locate_tokens = staticmethod(rows.locate_tokens)
    advance_rows = staticmethod(rows.advance_rows)
    look_up_drafts = staticmethod(rows.look_up_drafts)
    pack_weight = staticmethod(linear.pack_weight)
    gated_linear = staticmethod(linear.gated_linear)
    linear = staticmethod(linear.linear)
    quantized_linear = staticmethod(quantized.quantized_linear)
    quantized_mlp = staticmethod(quantized.quantized_mlp)
    look_up = staticmethod(layers.look_up)
    add_and_normalise = staticmethod(layers.add_and_normalise)
    add_normalised = staticmethod(layers.add_normalised)
    mean_squares = staticmethod(layers.mean_squares)
    normalise_spans = staticmethod(layers.normalise_spans)
    activate = staticmethod(layers.activate)
    gate = staticmethod(layers.gate)
    route = staticmethod(experts.route)
    expert_mlp = staticmethod(experts.expert_mlp)
    expert_linear = staticmethod(experts.expert_linear)
    mix_experts = staticmethod(experts.mix_experts)
    assign_adapters = staticmethod(lora.assign_adapters)
    lora_down = staticmethod(lora.lora_down)
    lora_up = staticmethod(lora.lora_up)
    rotate_and_cache = staticmethod(cache.rotate_and_cache)
    cache_latent = staticmethod(cache.cache_latent)
    cache_index_keys = staticmethod(indexer.cache_index_keys)
    select_keys = staticmethod(indexer.select_keys)
    attend = staticmethod(attention.attend)
    attend_latent = staticmethod(latent.attend_latent)
    locate_states = staticmethod(delta.locate_states)
    delta_net = staticmethod(delta.delta_net)
    edit_logits = staticmethod(logit_edits.edit_logits)
    mask_logits = staticmethod(logit_edits.mask_logits)
    sample = staticmethod(sampling.sample)
    filtered_logits = staticmethod(sampling.filtered_logits)
    rank_and_normalise = staticmethod(sampling.rank_and_normalise)

    def attention_work(
        self, num_heads: int, cache: torch.Tensor, dtype: torch.dtype, max_short: int = 1
    ) -> AttentionWork | None:
        """Return how `attend` wants a step cut up, if it does."""
        return None

    @property
    def can_be_captured(self) -> bool:
        return False  # the twins read device values on the host, which a CUDA graph cannot

    def compile_kernels_of(self, work: Callable[[], None]) -> bool:
        """Run `work`, whose results do not matter, only to compile. Return whether nothing failed to."""
        work()
        return True

    def usable(self) -> list[int]:
        """Return 1 for each module of kernels that has not failed, and 0 for each that has."""
        return []

    def keep_only(self, usable: list[int]) -> None:
        """Give up the modules that have a 0."""

    def stop_giving_way(self) -> None:
        """From now on, a kernel that fails is an error."""
