"""Some checkpoints store all of a layer's experts in one tensor. To the layers, each expert has its own."""

import re

from tokenmill.models.loading.checkpoint import StoredTensor

_STACK = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(?:_(bias|blocks|scales))?")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_NUM_DIMS = {"weight": 3, "bias": 2, "blocks": 4, "scales": 3}


def find_stacks(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {name: tensor for name, tensor in stored.items() if name.endswith(tuple(_PROJECTIONS))}


def unstack_experts(
    stored: dict[str, StoredTensor], are_interleaved: bool, earlier_stacks: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Give each expert's projections the names that they would have if they were stored apart.

    An update may bring one stack of a layer without the other, for which the checkpoint's then stands.
    """
    stacks = earlier_stacks | find_stacks(stored)
    separate = {}
    for name, tensor in stored.items():
        match = _STACK.fullmatch(name)
        if match is None or len(tensor.shape) != _NUM_DIMS[match[3] or "weight"]:
            separate[name] = tensor
            continue
        experts, stack, role = match.groups("weight")
        projections = _PROJECTIONS[stack]
        is_transposed = role == "weight" and (are_interleaved or _has_inputs_first(stacks, experts))
        num_rows = tensor.shape[2 if is_transposed else 1] // len(projections)
        for part, projection in enumerate(projections):
            rows = slice(part * num_rows, (part + 1) * num_rows)
            if are_interleaved:
                rows = slice(part, None, len(projections))
            for expert in range(tensor.shape[0]):
                separate[f"{experts}.{expert}.{projection}.{role}"] = tensor.unstack(expert, rows, is_transposed)
    return separate


def _has_inputs_first(stored: dict[str, StoredTensor], experts: str) -> bool:
    """Qwen3-VL is published that way, and saved by transformers the usual way. Only the shapes tell."""
    gate_and_up, down = (stored.get(f"{experts}.{stack}") for stack in _PROJECTIONS)
    return gate_and_up is not None and down is not None and gate_and_up.shape[-1] == 2 * down.shape[-2]
