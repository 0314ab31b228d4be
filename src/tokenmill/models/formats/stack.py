"""Projections of one shape are read together, as a stack. A plain layer is a stack of one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.kernels.weights import Weight
from tokenmill.models.loading.loader import Loader, Part, whole


@dataclass(frozen=True)
class Stack:
    """The weights of several projections under each other."""

    weight: Weight  # [num_projections * num_rows, num_columns], without an input order of its own
    input_orders: Tensor | None = None  # [num_projections, num_columns]: the input that each column multiplies


@dataclass(frozen=True)
class StoredStack:
    """Projections whose tensors have the same names, dtypes and shapes, so that the first speaks for all."""

    loader: Loader
    names: list[str]

    @property
    def name(self) -> str:
        return self.names[0]

    def has(self, tensor: str) -> bool:
        return self.loader.has(f"{self.name}.{tensor}")

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.loader.shape(f"{self.name}.{tensor}")

    def skip(self, tensor: str) -> None:
        self.loader.skip(*self._names_of(tensor))

    def load(self, tensor: str, *shape: int, part: Part = whole) -> Tensor:  # [num_projections, *part's shape]
        return self.loader.load_stack(self._names_of(tensor), *shape, part=part)

    def read(self, tensor: str, dtype: torch.dtype | None, *shape: int | None, part: Part = whole) -> Tensor:
        return self.loader.read_stack(self._names_of(tensor), dtype, *shape, part=part)

    def _names_of(self, tensor: str) -> list[str]:
        return [f"{name}.{tensor}" for name in self.names]
