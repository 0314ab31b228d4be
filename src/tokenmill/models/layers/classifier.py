"""The head that gives classes, relevance or rewards. It is small, so it computes in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.models.formats import load_dense
from tokenmill.models.loading.loader import Loader
from tokenmill.models.spec import ClassifierSpec

_ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "gelu": functional.gelu}


class ClassifierHead:
    def __init__(self, loader: Loader, spec: ClassifierSpec, hidden_size: int, norm_eps: float) -> None:
        names = spec.names
        self._activate = _ACTIVATIONS[names.activation]
        self._eps = norm_eps
        self._inner = _load_linear(loader, names.inner, hidden_size, hidden_size) if names.inner else None
        self._norm = None
        if names.norm:
            gain = loader.load(f"{names.norm}.weight", hidden_size, dtype=torch.float32)
            self._norm = gain, _load_bias(loader, names.norm, hidden_size)
        self._output = _load_linear(loader, names.output, spec.num_labels, hidden_size)

    def __call__(self, states: Tensor) -> Tensor:  # [num_states, hidden_size] -> [num_states, num_labels]
        x = states.float()
        if self._inner:
            x = self._activate(functional.linear(x, *self._inner))
        if self._norm:
            x = functional.layer_norm(x, x.shape[1:], *self._norm, self._eps)
        return functional.linear(x, *self._output)


def _load_linear(loader: Loader, name: str, num_outputs: int, num_inputs: int) -> tuple[Tensor, Tensor | None]:
    bias = _load_bias(loader, name, num_outputs)
    return loader.keep(lambda: load_dense(loader, name, num_outputs, num_inputs).float()), bias


def _load_bias(loader: Loader, name: str, size: int) -> Tensor | None:
    return loader.load(f"{name}.bias", size, dtype=torch.float32) if loader.has(f"{name}.bias") else None
