"""What a worker needs from a model that takes images."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.images import Array, Image
from tokenmill.models.loading.weights import Weights
from tokenmill.models.spec import VisionSpec


class Tower(Protocol):
    def encode(self, images: list[Image]) -> list[Tensor]:  # each [num_tokens, 1 + num_deepstack, hidden_size]
        ...

    def rehearse(self, num_tokens: int) -> None:
        """Compile its kernels, and take as much memory as images with this many tokens in all would."""


@dataclass(frozen=True)
class Sight:
    spec: VisionSpec
    tower: Tower | None  # only the first stage has it
    weights: Weights | None = None  # if they are not among the model's


def usual_name(name: str) -> str:
    """Return a tensor's name without the levels that only some releases of transformers give it."""
    return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")


def on_host(array: Array, for_device: torch.device) -> Tensor:
    """Return a copy that the device can read without the host's waiting."""
    source = np.frombuffer(array.data, array.dtype).reshape(array.shape)
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype), pin_memory=for_device.type == "cuda")
    np.copyto(tensor.numpy(), source)
    return tensor
