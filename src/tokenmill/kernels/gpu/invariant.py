"""The Triton kernels in a form in which each of a token's sums has one order, whatever else is in the step.

The operations that are not replaced give each token a program of its own anyway. None gives way to another form.
"""

import functools

import torch

from tokenmill.kernels.attention_work import AttentionWork
from tokenmill.kernels.gpu import delta, invariant_attention, invariant_products, lora
from tokenmill.kernels.gpu.portable import PortableKernels

_ALWAYS_FEW = 1 << 31  # tokens, so that LoRA has the same tiles for any number


class InvariantTritonKernels(PortableKernels):
    name = "batch-invariant Triton"
    is_invariant = True

    gated_linear = staticmethod(invariant_products.gated_linear)
    linear = staticmethod(invariant_products.linear)
    quantized_linear = staticmethod(invariant_products.quantized_linear)
    quantized_mlp = staticmethod(invariant_products.quantized_mlp)
    expert_mlp = staticmethod(invariant_products.expert_mlp)
    expert_linear = staticmethod(invariant_products.expert_linear)
    assign_adapters = staticmethod(functools.partial(lora.assign_adapters, max_few=_ALWAYS_FEW))
    lora_down = staticmethod(functools.partial(lora.lora_down, max_few=_ALWAYS_FEW))
    lora_up = staticmethod(functools.partial(lora.lora_up, max_few=_ALWAYS_FEW))
    attend = staticmethod(invariant_attention.attend)
    attend_latent = staticmethod(invariant_attention.attend_latent)
    delta_net = staticmethod(delta.delta_net_token_by_token)

    @property
    def can_be_captured(self) -> bool:
        return True

    def attention_work(
        self, num_heads: int, cache: torch.Tensor, dtype: torch.dtype, max_short: int = 1
    ) -> AttentionWork:
        return invariant_attention.attention_work(num_heads, cache, dtype, max_short)
