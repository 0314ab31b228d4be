"""The norms between a layer's blocks, which also add each block's update to the residual stream."""

import torch
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.twins.layers import NormedUpdate
from tokenmill.models.loading.loader import Loader
from tokenmill.models.spec import DecoderSpec

Update = Tensor | NormedUpdate  # what a block adds to the residual stream


class Norm:
    def __init__(self, kernels: Kernels, loader: Loader, name: str, spec: DecoderSpec, size: int | None = None) -> None:
        self._kernels = kernels
        self._eps = spec.norm_eps
        self.weight = load_norm_weight(loader, name, size or spec.hidden_size, spec)
        self.bias = loader.load(f"{name}.bias", spec.hidden_size) if spec.norm == "layer" else None
        if spec.norm == "layer without bias":  # to the kernels, it is the bias that makes a layer norm
            self.bias = torch.zeros_like(self.weight)

    def __call__(self, residual: Tensor, update: Update | None = None) -> Tensor:
        """Add the last block's `update` to `residual` in place, and return the next block's input."""
        if isinstance(update, NormedUpdate):
            return self._kernels.add_normalised(residual, update, self.weight[None], self._eps)[0]
        return self._kernels.add_and_normalise(residual, update, self.weight, self.bias, self._eps)


def add_update(kernels: Kernels, residual: Tensor, update: Update | None, eps: float) -> Tensor:
    """Bring the residual stream up to date in place, for a reader that is not a norm."""
    if isinstance(update, NormedUpdate):
        kernels.add_normalised(residual, update, update.gain[None][:0], eps)
    elif update is not None:
        residual.add_(update)
    return residual


def load_norm_weight(loader: Loader, name: str, size: int, spec: DecoderSpec) -> Tensor:
    if spec.norm == "rms plus one":  # in 16 bits, the sum would lose small weights
        return loader.keep(lambda: loader.load(f"{name}.weight", size).float() + 1)
    return loader.load(f"{name}.weight", size)
