"""Gives a checkpoint's tensors, and later an update's, the names that the layers ask for."""

from collections.abc import Callable

from tokenmill.models.loading.stacked_experts import find_stacks, unstack_experts
from tokenmill.models.loading.weights import Tensors
from tokenmill.models.spec import Names


class Renamer:
    """An update may bring a single tensor, so how the tensors are named is learned from the whole checkpoint."""

    def __init__(self, stored: Tensors, names: Names, select: Callable[[Tensors], Tensors]) -> None:
        self._names = names
        self._select = select
        self.aliases: dict[str, str] = {}  # second names that an update may use
        selected = select(stored)
        self.lacks_prefix = f"{names.embeddings}.weight" in selected
        self._stacks = self._with_usual_names(find_stacks(selected))

    def rename(self, tensors: Tensors) -> Tensors:
        """Leave out the tensors that are unused or meant for another loader, and give each expert its own."""
        used = self._with_usual_names(self._select(tensors))
        separate = unstack_experts(used, self._names.interleaves_experts, self._stacks)
        for other, usual in self._names.renamed:
            separate = {name.replace(other, usual): tensor for name, tensor in separate.items()}
        return {self.aliases.get(name, name): tensor for name, tensor in separate.items()}

    def _with_usual_names(self, tensors: Tensors) -> Tensors:
        renamed = {self._usual_name(name): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in renamed.items() if not name.startswith(self._names.unused)}

    def _usual_name(self, name: str) -> str:
        names = self._names
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        name = name.replace(f"language_model.{names.head}.", f"{names.head}.")
        for prefix in names.other_prefixes:
            if name.startswith(f"{prefix}."):
                return names.prefix + name.removeprefix(prefix)
        if self.lacks_prefix and not name.startswith((names.head, f"{names.prefix}.")):
            return f"{names.prefix}.{name}"
        return name
